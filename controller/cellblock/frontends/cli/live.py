"""A call in a terminal: redrawn while it runs, and printed for good when it ends."""

import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any, Self

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.segment import Segment, SegmentLines
from rich.text import Text

from cellblock.frontends.cli import streams, terminal
from cellblock.frontends.cli.calls import notices
from cellblock.frontends.cli.image_saver import ImageSaver
from cellblock.frontends.cli.terminal import MAX_LINE_CHARS, clipped, left_out, literal
from cellblock.models.calls import CellState, Chunk, Display, Progress, Result

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
WHOLE_WORDS: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
STATES = {
    "pending": ("○", "dim"),
    "running": ("", "cyan"),
    "complete": ("✓", "green"),
    "error": ("✗", "red"),
    "skipped": ("-", "dim"),
    "timeout": ("✗", "yellow"),
    "cancelled": ("✗", "yellow"),
    "died": ("✗", "red"),
}


class Reused:
    """Renders again only when the width, or what `key` gives, has changed."""

    def __init__(self, build: Callable[[], RenderableType], key: Callable[[], object]) -> None:
        self._build, self._key = build, key
        self._made_for: object = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if (wanted := (options.max_width, self._key())) != self._made_for:
            self._lines = console.render_lines(self._build(), options, pad=False)
            self._made_for = wanted
        yield SegmentLines(self._lines, new_lines=True)


class Tail:
    """The last lines of a text that comes in pieces."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit, self._ended = limit, 0
        self._lines = [""]  # The last is the one that has not ended.

    def add(self, text: str) -> None:
        """Take the next piece, which may begin and end in mid-line."""
        lines = [*self._lines[:-1], *(self._lines[-1] + text).rsplit("\n", self._limit + 1)]
        self._lines = [line[: MAX_LINE_CHARS + 1] for line in lines[-self._limit - 1 :]]
        self._ended += text.count("\n")
        self.size += len(text)

    def render(self, advice: str) -> RenderableType:
        """The lines that are kept, under a count of the earlier ones that ends in `advice`."""
        *lines, unended = self._lines
        lines = [*lines, *filter(None, [unended])][-self._limit :]
        hidden = self._ended + bool(unended) - len(lines)
        hint = [left_out(hidden, "earlier line").append(advice)] if hidden else []
        return Group(*hint, *(literal(clipped(line)) for line in lines))


class Block:
    """A cell and its output. Without `code` there is only a status line, as after a prompt."""

    def __init__(
        self,
        limit: int,
        expand: bool,
        code: str | None = None,
        title: str | None = None,
        language: str = "python",
        advice: str = " (--expand shows all)",
    ) -> None:
        self.title, self.status = streams.one_line(title or ""), "pending"
        self.displays: list[Display] = []
        self._limit, self._advice = None if expand else limit, advice
        self._lines, self._tail = limit, Tail(limit)
        self._whole = SpooledTemporaryFile(1 << 20) if expand else None  # noqa: SIM115
        self._began = self._duration = 0.0
        self._output = Reused(lambda: self._tail.render(advice), lambda: self._tail.size)
        self._code = None
        if code is not None:
            self._code = Reused(lambda: terminal.source(code, language, self._limit), lambda: None)

    def take(self, event: Progress) -> None:
        """Apply an event of this cell: its state, some text, or a display."""
        match event:
            case CellState():
                self._began, self._duration = time.monotonic(), event.duration
                self.status = event.status
            case Chunk():
                self.write(event.text)
            case Display():
                self.displays.append(event)

    def write(self, text: str) -> None:
        """Add to the cell's text."""
        self._tail.add(text)
        if self._whole:
            self._whole.write(text.encode())

    def rewrite(self, text: str) -> None:
        """Replace all of the cell's text."""
        self._tail = Tail(self._lines)
        if self._whole:
            self._whole.seek(0)
            self._whole.truncate()
        self.write(text)

    def live(self) -> RenderableType:
        """What is shown while the call runs."""
        if self._code:
            return Group(self._panel(self._code), self._output)
        return Group(self._output, self._state())

    def print(self, console: Console, saver: ImageSaver) -> None:
        """Print the block for good, and save its images. This can be done only once."""
        if self._code:
            console.print(self._panel(self._code))
        if self._whole:
            with self._whole:
                self._whole.seek(0)
                last = b"\n"
                while block := self._whole.read(1 << 16):
                    streams.write(streams.STDOUT, last := block)
                streams.write(streams.STDOUT, b"" if last.endswith(b"\n") else b"\n")
        else:
            console.print(self._tail.render(self._advice))
        console.print(Group(*self._extras(saver)), crop=False)

    def _extras(self, saver: ImageSaver) -> Iterator[RenderableType]:
        events = [each.status_event for each in self.displays if each.status_event is not None]
        yield from map(terminal.status_event, events[: self._limit])
        if self._limit and len(events) > self._limit:
            yield left_out(len(events) - self._limit, "more event").append(self._advice)
        for display in self.displays:
            if display.image:
                yield Unbroken(saver.save(display.image), "magenta")
            elif display.status_event is None:
                yield terminal.json_tree(display.json_output, self._limit)

    def _panel(self, code: RenderableType) -> Panel:
        return Panel(
            code,
            title=Text(self.title, "bold") if self.title else None,
            title_align="left",
            subtitle=self._state(),
            subtitle_align="right",
            border_style=STATES[self.status][1],
        )

    def _state(self) -> Text:
        (mark, style), seconds = STATES[self.status], self._duration
        if self.status == "running":
            seconds = time.monotonic() - self._began
            mark = SPINNER[int(seconds * 10) % len(SPINNER)]
        took = f" {seconds:.1f} s" if seconds >= 1 else f" {seconds * 1000:.0f} ms"
        return Text(f"{mark} {self.status}{took if seconds else ''}", style)


class Unbroken:
    """Text that only the terminal wraps, so that a path or an id in it can be copied whole."""

    def __init__(self, text: str, style: str) -> None:
        self._text, self._style = literal(text).plain, style

    def __rich_console__(self, console: Console, _: ConsoleOptions) -> RenderResult:
        yield Segment(self._text, console.get_style(self._style))
        yield Segment.line()


class CallView:
    """A context manager that draws a call's blocks as they change, and prints them on exit."""

    def __init__(self, blocks: list[Block], saver: ImageSaver) -> None:
        self.result: Result | None = None
        self._blocks, self._saver, self._current = blocks, saver, 0
        for number, block in enumerate(blocks if len(blocks) > 1 else (), 1):
            block.title = f"[{number}/{len(blocks)}] {block.title}".strip()
        self._console = terminal.console()
        self._live = Live(self, console=self._console, transient=True, refresh_per_second=10)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # The terminal may have been closed, which is why we are ending.
            self._live.stop()
            if self.result:
                self._settle(self.result)
            for block in self._blocks:
                block.status = "cancelled" if block.status == "running" else block.status
                if block.status != "pending":
                    block.print(self._console, self._saver)
            for notice in notices(self.result) if self.result else ():
                lines = textwrap.wrap(notice, self._console.width, **WHOLE_WORDS)
                self._console.print(Unbroken("\n".join(lines), "yellow"), crop=False)

    async def take(self, event: Progress) -> None:
        """Hand an event to its cell's block, which becomes the one that is drawn."""
        self._current = event.cell
        self._blocks[event.cell].take(event)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Only what fits the screen can be drawn over, so this ends with the running cell."""
        room = max(console.height - 1, 1)
        near = self._blocks[max(self._current - room // 3, 0) : self._current + 1]
        drawn = Group(*(block.live() for block in near))
        lines = console.render_lines(drawn, options.reset_height(), pad=False)
        yield SegmentLines(lines[-room:], new_lines=True)

    def _settle(self, result: Result) -> None:
        """The result knows what `clear_output` and updated displays have left. A stream cannot."""
        left: list[Any] = [*result.images, *result.json_outputs]
        for block, cell in reversed([*zip(self._blocks, result.cells, strict=True)]):
            if block.status == "error":
                block.status = result.status
            for index, display in reversed([*enumerate(block.displays)]):
                if (value := display.image or display.json_output) in left:
                    left.remove(value)
                elif display.status_event is None:
                    del block.displays[index]
            if not result.truncation:
                trees = {f"{terminal.compact(each.json_output)}\n" for each in block.displays}
                lines = cell.text.splitlines(keepends=True)
                block.rewrite("".join(line for line in lines if line not in trees - {"null\n"}))

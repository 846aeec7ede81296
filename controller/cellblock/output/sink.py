"""Turns the outputs of a call's cells into the bounded parts of its result."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import to_json

from cellblock.artifacts.store import Store
from cellblock.kernel.execution import Cleared, Output, Printed, Raised, Shown, Trouble
from cellblock.models.calls import Chunk, Truncation
from cellblock.models.notices import Notice
from cellblock.output.events import EventBuffer
from cellblock.output.excerpt import Excerpt, bounded
from cellblock.output.media import Media, Origin
from cellblock.output.mime import display_text, is_only_a_name
from cellblock.output.spool import Mark, Spool
from cellblock.sanitiser import Sanitiser, sanitise
from cellblock.settings import Settings

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")
MAX_UPDATABLE = 1000
BINARY_NOTICE = Notice(
    "binary_output",
    "Binary data is left out of the output. To see an image, display it in Python: "
    "IPython.display.Image(path). To hand over a file, save it in $ARTIFACTS.",
)


@dataclass
class Span:
    """Where a cell's or a display's text is in the spool."""

    start: int
    end: int


class Sink:
    """Takes the outputs of one call: for each cell `begin_cell`, `take` and `end_cell`.

    Then either `finish` or `discard` must be called, since it may hold drafts in the store.
    """

    def __init__(self, store: Store, settings: Settings, events: EventBuffer | None = None) -> None:
        self.notices: list[Notice] = []
        self._limit, self._artifact_limit = settings.max_output_bytes, settings.max_artifact_bytes
        self._events = events
        self._spool = Spool(store, self._limit, self._artifact_limit)
        self._media = Media(store, settings.max_media_bytes, self._artifact_limit)
        self._streams = {name: (Sanitiser(), Excerpt(self._limit)) for name in STREAMS}
        self._cells: list[Span] = []
        self._displays: dict[str, list[Span]] = {}
        self._value: str | None = None

    @property
    def is_full(self) -> bool:
        """Whether it can store no more, so that the cell has to be stopped."""
        return self._spool.is_full or self._media.is_full

    def begin_cell(self, heading: str | None = None) -> None:
        """What comes from here on belongs to the next cell."""
        if heading:
            self._write_block(sanitise(heading).replace("\n", " "))
        self._cell_mark = self._spool.mark
        self._stream_marks = {name: text.size for name, (_, text) in self._streams.items()}
        self._cells.append(Span(self._cell_mark.size, self._cell_mark.size))
        self._clear_is_due = False
        self._value = None

    async def end_cell(self) -> None:
        """Take in the cell's last line, though it has no newline."""
        await self._flush_lines()
        self._cells[-1].end = self._spool.excerpt.size

    async def take(self, output: Output) -> None:
        """Add one output. This waits while a caller who streams is behind."""
        if self._clear_is_due and isinstance(output, Printed | Shown | Raised):
            self._clear()
        match output:
            case Printed(stream, text):
                await self._print(stream, self._streams[stream][0].feed(text))
            case Shown():
                await self._show(output)
            case Raised():
                await self._flush_lines()
                await self._publish("error", traceback_text(output))
            case Cleared(wait=True):
                self._clear_is_due = True
            case Cleared():
                self._clear()
            case Trouble(notice) if notice not in self.notices:
                self.notices.append(notice)

    def cell_text(self, index: int) -> str:
        """The part of the result's text that is this cell's."""
        return self._spool.excerpt.text(self._cells[index].start, self._cells[index].end)

    def finish(self) -> dict[str, Any]:
        """The result's fields that come from output. Its notices are then in `notices`."""
        truncation, artifact = self._spool.finish()
        if truncation:
            self.notices.append(self._cut_notice(truncation))
        if any(sanitiser.saw_binary for sanitiser, _ in self._streams.values()):
            self.notices.append(BINARY_NOTICE)
        self.notices += self._media.finish()
        return {
            "text": self._spool.excerpt.text(),
            "stdout": self._streams["stdout"][1].text(),
            "stderr": self._streams["stderr"][1].text(),
            "value": self._value,
            "images": self._media.values("image"),
            "json_outputs": self._media.values("json_output"),
            "status_events": self._media.values("status_event"),
            "artifacts": ([artifact] if artifact else []) + self._media.artifacts,
            "truncation": truncation,
        }

    def discard(self) -> None:
        """Let go of whatever `finish` has not stored."""
        self._spool.discard()
        self._media.discard()

    async def _print(self, stream: Stream, data: bytes) -> None:
        if data:
            self._spool.write(data)
            self._streams[stream][1].write(data)
            if self._events:
                await self._emit(stream, data.decode())

    async def _flush_lines(self) -> None:
        for stream, (sanitiser, _) in self._streams.items():
            await self._print(stream, sanitiser.flush())

    async def _show(self, shown: Shown) -> None:
        is_update = shown.kind == "update_display_data"
        if is_update:
            self._media.forget(display_id=shown.display_id)
        if shown.kind == "execute_result" and isinstance(
            plain := shown.data.get("text/plain"), str
        ):
            self._value = bounded(plain, self._limit)
        lines = [display_text(shown.data)]
        for place in self._media.add(Origin(len(self._cells) - 1, shown.display_id), shown.data):
            if isinstance(place, str):
                lines.append(place)
                continue
            if place.json_output is not None and (not lines[0] or is_only_a_name(lines[0])):
                lines[0] = to_json(place.json_output).decode()
            if self._events:
                await self._events.put(place)
        text = sanitise("\n".join(filter(None, lines)))
        if is_update and self._update(shown.display_id, text):
            await self._emit("display", _as_block(text))
        elif text:
            await self._flush_lines()
            span = await self._publish("display", text)
            if shown.display_id and len(self._displays) < MAX_UPDATABLE:
                self._displays.setdefault(shown.display_id, []).append(span)

    async def _publish(self, stream: Literal["display", "error"], text: str) -> Span:
        gap = "\n" * self._spool.is_mid_line
        span = self._write_block(text)
        await self._emit(stream, gap + _as_block(text))
        return span

    def _write_block(self, text: str) -> Span:
        if self._spool.is_mid_line:
            self._spool.write(b"\n")
        start = self._spool.excerpt.size
        self._spool.write(_as_block(text).encode())
        return Span(start, self._spool.excerpt.size)

    def _update(self, display_id: str | None, text: str) -> bool:
        """False if the display is not in this call's text, or is beyond reach in the artifact."""
        data = _as_block(text).encode()
        spans = self._displays.get(display_id or "", [])
        for span in spans:
            start, end = span.start, span.end
            if not self._spool.replace(start, end, data):
                del self._displays[display_id or ""]
                return False
            shift = len(data) - (end - start)
            for other in (*self._cells, *(s for each in self._displays.values() for s in each)):
                if other.start >= end and other is not span:
                    other.start += shift
                if other.end >= end:
                    other.end += shift
            cell_start = self._cells[-1].start
            self._cell_mark = Mark(cell_start, self._spool.excerpt.kept.count(b"\n", 0, cell_start))
        return bool(spans)

    def _clear(self) -> None:
        """As in a notebook, this clears the running cell alone."""
        self._clear_is_due = False
        self._spool.rewind(self._cell_mark)
        self._media.forget(cell=len(self._cells) - 1)
        for name, (sanitiser, excerpt) in self._streams.items():
            sanitiser.flush()
            excerpt.rewind(self._stream_marks[name])
        self._displays = {
            display_id: kept
            for display_id, spans in self._displays.items()
            if (kept := [span for span in spans if span.end <= self._cell_mark.size])
        }

    async def _emit(
        self, stream: Literal["stdout", "stderr", "display", "error"], text: str
    ) -> None:
        if self._events and text:
            await self._events.put(Chunk(cell=len(self._cells) - 1, stream=stream, text=text))

    def _cut_notice(self, cut: Truncation) -> Notice:
        tail_lines = cut.output_lines - cut.head_lines
        shown = f"lines 1-{cut.head_lines} and {cut.total_lines - tail_lines + 1}-{cut.total_lines}"
        if cut.output_lines == cut.total_lines:
            shown = "the start and the end"
        rest = f"Full output: artifact://{cut.artifact}"
        if not cut.artifact:
            rest = f"The rest was not saved: {self._spool.failure}."
        return Notice(
            "output_cut",
            f"Showing {shown} of {cut.total_lines} lines "
            f"({cut.output_bytes} of {cut.total_bytes} bytes). {rest}",
            total_lines=cut.total_lines,
            total_bytes=cut.total_bytes,
            artifact=cut.artifact,
            failure=self._spool.failure,
        )


def traceback_text(error: Raised) -> str:
    """The traceback, or the error's name and message if it has none."""
    return sanitise("\n".join(error.traceback) or f"{error.name}: {error.value}")


def _as_block(text: str) -> str:
    return text if not text or text.endswith("\n") else text + "\n"

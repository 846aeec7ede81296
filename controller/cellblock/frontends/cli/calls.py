"""Makes a call and shows it: live in a terminal, as plain streams, or as JSON."""

import asyncio
import os
from typing import Any

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.client import Client, own_session_name
from cellblock.frontends.cli.image_saver import ImageSaver
from cellblock.frontends.cli.invocation import Invocation
from cellblock.frontends.cli.streams import STDERR, STDOUT
from cellblock.models.calls import MAX_CODE_CHARS, Chunk, Progress, Result
from cellblock.models.jobs import JobReport
from cellblock.models.notices import Notice
from cellblock.models.operations import BASH, EXECUTE, START_CELLS, START_COMMAND, Operation

RUN_LINES = 10


def gather(code: list[str], files: list[str], titles: list[str]) -> list[dict[str, Any]]:
    """A cell for each file, and then one for each argument."""
    if [*files, *code].count("-") > 1:
        raise InvalidRequest("Standard input can be read only once, so give `-` only once.")
    cells = [
        {"code": streams.read(path, MAX_CODE_CHARS), "title": streams.one_line(path)[-200:]}
        for path in files
    ]
    cells += [{"code": streams.read("-", MAX_CODE_CHARS) if c == "-" else c} for c in code]
    if not cells and not os.isatty(streams.STDIN) and (piped := streams.read("-", MAX_CODE_CHARS)):
        cells.append({"code": piped})
    if not cells:
        raise InvalidRequest("There is nothing to run. Give CODE, --file or standard input.")
    if len(titles) > len(cells):
        raise InvalidRequest(f"There are more titles ({len(titles)}) than cells ({len(cells)}).")
    for cell, title in zip(cells, titles, strict=False):
        cell["title"] = title
    return cells


async def call(
    cli: Invocation,
    client: Client,
    cells: list[dict[str, Any]],
    *,
    bash: bool,
    expand: bool,
    images: str | None,
    session: str | None,
    **where: Any,
) -> Result:
    operation: Operation[Any, Result] = BASH if bash else EXECUTE
    what: dict[str, Any] = {"command": _one_command(cells)} if bash else {"cells": cells}
    saver = ImageSaver(client.settings, images)
    # Even a call that keeps nothing has a name, by which a signal can interrupt it.
    name = own_session_name() if session is None else session
    request = operation.request.of(session=name, keep=session is not None, **what, **where)
    if cli.as_json:
        result = await client.follow(operation, request, _ignore)
        cli.show(result)
        streams.note("\n".join(map(saver.save, result.images if images else ())))
    elif os.isatty(STDOUT):
        from cellblock.frontends.cli.live import Block, CallView

        language = "bash" if bash else "python"
        blocks = [Block(RUN_LINES, expand, language=language, **cell) for cell in cells]
        with CallView(blocks, saver) as view:
            result = view.result = await client.follow(operation, request, view.take)
    else:
        plain = Plain()
        result = await client.follow(operation, request, plain.take)
        plain.finish([*map(saver.save, result.images), *notices(result)])
    return result


def start(cli: Invocation, cells: list[dict[str, Any]], *, bash: bool, **where: Any) -> JobReport:
    """As `call`, in the background. A command belongs to no session."""
    if not bash:
        return cli.ask(START_CELLS, cells=cells, **where)
    del where["session"], where["reset"]
    return cli.ask(START_COMMAND, command=_one_command(cells), **where)


def _one_command(cells: list[dict[str, Any]]) -> Any:
    if len(cells) > 1:
        raise InvalidRequest("--bash takes one command. Put it in quotes.")
    return cells[0]["code"]


async def _ignore(_: Progress) -> None:
    pass


class Plain:
    """All of the output as it comes, each stream to its own descriptor."""

    def __init__(self) -> None:
        self._is_mid_line = False

    async def take(self, event: Progress) -> None:
        """Write a chunk of text. A reader that is slow holds the cell up, and not the loop."""
        if isinstance(event, Chunk):
            descriptor = STDERR if event.stream in ("stderr", "error") else STDOUT
            self._is_mid_line = not event.text.endswith("\n")
            # A slow reader must not hold up the loop, which keeps the deadline and hears signals.
            await asyncio.to_thread(streams.write, descriptor, event.text.encode())

    def finish(self, lines: list[str]) -> None:
        """Write the closing notes to stderr, starting on a line of their own."""
        if lines:
            streams.note("\n" * self._is_mid_line + "\n".join(lines))


def notices(result: Result) -> list[str]:
    """A command shows another part of the output than the result's text has."""
    return [_whole_output(each) if each.code == "output_cut" else each for each in result.notices]


def _whole_output(cut: Notice) -> str:
    size = "The output has {total_lines} lines ({total_bytes} bytes)."
    rest = "Full output: artifact://{artifact}"
    if not cut.fields["artifact"]:
        rest = "It was not saved: {failure}."
    return f"{size} {rest}".format(**cut.fields)

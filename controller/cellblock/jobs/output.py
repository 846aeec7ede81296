"""Reads a job's output by cursor, and words the report on it."""

import os
from typing import BinaryIO, NamedTuple

from cellblock.artifacts.pages import is_inside_character
from cellblock.jobs.record import JobRecord
from cellblock.models.jobs import JobReport
from cellblock.models.notices import Notice
from cellblock.sanitiser import sanitise

LONGEST_CHARACTER = 4  # In bytes of UTF-8.


class Page(NamedTuple):
    """Part of a job's output, and the cursors between which it lies."""

    text: str
    start: int
    end: int


def page(file: BinaryIO, size: int, start: int, max_bytes: int, is_final: bool) -> Page:
    """From `start` on, to a line's end if more follows, and never to the middle of a character."""
    max_bytes = max(max_bytes, LONGEST_CHARACTER)  # Or a reader might never get past one.
    data = os.pread(file.fileno(), min(max_bytes, size - start), start)
    if start + len(data) < size and b"\n" in data:
        data = data[: data.rindex(b"\n") + 1]
    elif start + len(data) < size or not is_final:
        data = _whole_characters(data)
    return Page(sanitise(data.decode(errors="replace")), start, start + len(data))


def latest(file: BinaryIO, size: int, start: int, max_bytes: int, is_final: bool) -> Page:
    """As `page`, but where that would not reach the end, the last lines and not the first."""
    if size - start > max_bytes:
        data = os.pread(file.fileno(), max_bytes, size - max_bytes)
        skip = data.find(b"\n", 0, -1) + 1
        while is_inside_character(data, skip):
            skip += 1
        start = size - max_bytes + skip
    return page(file, size, start, max_bytes, is_final)


def report(record: JobRecord, shown: Page, notices: list[Notice]) -> JobReport:
    """`notices` are those of this answer alone."""
    notices = [*notices, *record.notices]
    if record.status == "running":
        state = f"Job {record.id} is running."
    else:
        state = f"Job {record.id} has ended, with exit code {record.exit_code}."
    if record.artifact and (shown.start or shown.end < record.size):
        state += f" All of its output: artifact://{record.artifact}"
    lines = [shown.text.removesuffix("\n"), ""] if shown.text else []
    return JobReport(
        **dict(record.info()),
        text="\n".join([*lines, state, *notices]) + "\n",
        output=shown.text,
        cursor=shown.end,
        has_more=shown.end < record.size,
        artifacts=record.artifacts,
        notices=notices,
    )


def _whole_characters(data: bytes) -> bytes:
    """Without a last character that is not all there."""
    for back in range(1, min(LONGEST_CHARACTER, len(data) + 1)):
        first = data[-back]
        if first >= 0xC0:
            needs = 2 if first < 0xE0 else 3 if first < 0xF0 else 4
            return data[:-back] if needs > back else data
        if first < 0x80:
            break
    return data

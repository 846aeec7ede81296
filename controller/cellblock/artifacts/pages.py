"""Reads an artifact by lines, or searches it, in bounded time for each page and in flat memory."""

import os
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import BinaryIO

from cellblock.errors import InvalidRequest
from cellblock.models.artifacts import ArtifactPage, ArtifactRead
from cellblock.sanitiser import sanitise

BLOCK = 1 << 20
SEARCH_CONTEXT = 200

LineIndex = list[tuple[int, int]]  # For about every BLOCK: an offset, and the newlines before it.


def is_inside_character(data: bytes | bytearray, position: int) -> bool:
    """Whether cutting UTF-8 here would split a character."""
    return position < len(data) and data[position] & 0xC0 == 0x80


@dataclass
class Pages:
    """An open artifact, with its size, count of lines and index from its facts."""

    file: BinaryIO
    size: int
    lines: int
    index: LineIndex
    page_bytes: int

    def page(self, request: ArtifactRead) -> ArtifactPage:
        """The lines or the search hits asked for. A place past the end raises `InvalidRequest`."""
        if request.offset > max(self.lines, 1):
            raise InvalidRequest(
                f"offset {request.offset} is past the end: the artifact has {self.lines} lines."
            )
        start = self._start_of(request.offset) + request.column - 1
        if start > self.size or self._line_at(start) != request.offset:
            raise InvalidRequest(
                f"column {request.column} is past the end of line {request.offset}."
            )
        if request.search:
            return self._search(request.search.encode(), start, request.limit)
        return self._lines(start, request)

    def _lines(self, start: int, request: ArtifactRead) -> ArtifactPage:
        data = self._read(start, self.page_bytes + 1)
        whole = data[: self.page_bytes].split(b"\n", request.limit)[:-1]
        end = sum(map(len, whole)) + len(whole)
        column = 1
        if len(whole) < request.limit and len(data) <= self.page_bytes:
            end = len(data)  # The last line has no newline.
        elif not whole:
            end = self.page_bytes
            while end > self.page_bytes - 3 and is_inside_character(data, end):
                end -= 1
            column = request.column + end
        return ArtifactPage(
            text=_shown(data[:end]),
            total_lines=self.lines,
            next_offset=request.offset + len(whole) if start + end < self.size else None,
            next_column=column,
        )

    def _search(self, needle: bytes, start: int, limit: int) -> ArtifactPage:
        hits: list[str] = []
        room, next_offset = self.page_bytes, None
        while (found := self._find(needle, start)) is not None:
            line = self._line_at(found)
            before = self._read(max(0, found - SEARCH_CONTEXT), min(found, SEARCH_CONTEXT))
            after = self._read(found, len(needle) + SEARCH_CONTEXT)
            text = before.rpartition(b"\n")[2] + after.partition(b"\n")[0]
            room -= len(text) + 20
            if hits and (room < 0 or len(hits) == limit):
                next_offset = line
                break
            hits.append(f"{line}: {_shown(text).strip(chr(0xFFFD))}\n")
            start = self._start_of(line + 1)
        return ArtifactPage(text="".join(hits), total_lines=self.lines, next_offset=next_offset)

    def _find(self, needle: bytes, start: int) -> int | None:
        for offset in range(start, self.size, BLOCK):
            if (found := self._read(offset, BLOCK + len(needle)).find(needle)) >= 0:
                return offset + found
        return None

    def _start_of(self, line: int) -> int:
        if line == 1:
            return 0
        offset, passed = self.index[bisect_left(self.index, line - 1, key=lambda e: e[1]) - 1]
        while block := self._read(offset, BLOCK // 16):
            if passed + (count := block.count(b"\n")) >= line - 1:
                return offset + len(block) - len(block.split(b"\n", line - 1 - passed)[-1])
            offset, passed = offset + len(block), passed + count
        return self.size

    def _line_at(self, position: int) -> int:
        offset, passed = self.index[bisect_right(self.index, position, key=lambda e: e[0]) - 1]
        return 1 + passed + self._read(offset, position - offset).count(b"\n")

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.fileno(), max(0, min(size, self.size - offset)), offset)


def _shown(data: bytes) -> str:
    """A file from $ARTIFACTS is stored as it was, and may hold anything."""
    return sanitise(data.decode(errors="replace"))

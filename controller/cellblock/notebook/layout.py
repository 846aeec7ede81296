"""A notebook's JSON as its editor laid it out, cut so that each cell's bytes can be kept as is."""

import codecs
import json
import math
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from json.encoder import encode_basestring
from typing import Any, NamedTuple

import orjson

MAX_NESTING = 200

Piece = bytes | memoryview

_LENIENT = json.JSONDecoder(parse_int=lambda text: int(text) if len(text) < 100 else float(text))
_LIST_OF_CELLS = re.compile(rb'"cells"\s*:\s*(?=\[)')
_SPACE = re.compile(rb"[ \t\r\n]*")
_COMMA = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")
_PUNCTUATION = re.compile(r"[\s,:]*")


@dataclass(frozen=True, slots=True)
class Verbatim:
    """A value as the file spells it, with its own escapes, spaces and every digit."""

    text: str


class Style(NamedTuple):
    """How a file spaces its JSON. In a file of one line, `newline` and `indent` are empty."""

    newline: str
    indent: str
    colon: str

    def margin(self, depth: int) -> str:
        """What begins a line that is nested this deep, with the line break before it."""
        return self.newline + self.indent * depth

    def comma(self, depth: int) -> str:
        """What stands between two items that are nested this deep."""
        return "," + (self.margin(depth) if self.newline else self.colon.partition(":")[2])

    def dump(self, value: Any, depth: int) -> bytes:
        """`value` as JSON, for a place that is `depth` brackets deep."""
        # A lone surrogate has no UTF-8, and its backslash escape is also JSON's.
        return self._render(value, depth).encode(errors="backslashreplace")

    def _render(self, value: Any, depth: int) -> str:
        if isinstance(value, str):
            return encode_basestring(value)
        if isinstance(value, Verbatim):
            return value.text
        if isinstance(value, float) and not math.isfinite(value):
            return f'"{json.dumps(value)}"'  # A bare NaN is no JSON, and editors refuse the file.
        if not (value and isinstance(value, dict | list)):
            return json.dumps(value)
        render = partial(self._render, depth=depth + 1)
        if isinstance(value, dict):
            opening, closing = "{}"
            items = [encode_basestring(key) + self.colon + render(value[key]) for key in value]
        else:
            opening, closing = "[]"
            items = list(map(encode_basestring if _is_lines(value) else render, value))
        inside = self.comma(depth + 1).join(items)
        return f"{opening}{self.margin(depth + 1)}{inside}{self.margin(depth)}{closing}"


JUPYTER = Style("\n", " ", ": ")


class Layout:
    """A file in pieces: what comes before its cells, each cell, the gaps between, and the rest.

    `pieces` gives the file back byte for byte, but for the cells that were changed.
    """

    def __init__(self, data: bytes, start: int, end_of_cell: Callable[[int], int]) -> None:
        """`start` is the bracket that opens the list of cells."""
        self.cells: list[Piece] = []
        self._gaps: list[bytes] = []
        self._head = data[:start]
        self.style = _style_of(self._head)
        self._opening = _space_at(data, start + 1)
        at = start + 1 + len(self._opening)
        while data.startswith(b"{", at):
            first, at = at, end_of_cell(at)
            self.cells.append(memoryview(data)[first:at])
            if comma := _COMMA.match(data, at):
                self._gaps.append(comma[0])
                at = comma.end()
            else:
                break
        self._closing = _space_at(data, at)
        at += len(self._closing)
        if not data.startswith(b"]", at) or len(self._gaps) != max(len(self.cells) - 1, 0):
            raise ValueError("not a list of objects")
        self._tail = data[at + 1 :]
        if not self.cells:
            self._opening, self._closing = (self.style.margin(n).encode() for n in (2, 1))

    def around(self, value: bytes) -> bytes:
        """The file, with `value` in the place of its list of cells."""
        return self._head + value + self._tail

    def insert(self, index: int, cell: Piece) -> None:
        """Put a cell before the one at `index`, with a gap in the file's own style."""
        if self.cells:
            self._gaps.insert(index, self.style.comma(2).encode())
        self.cells.insert(index, cell)

    def delete(self, index: int) -> None:
        """Remove a cell, and one of the gaps beside it."""
        del self.cells[index]
        if self._gaps:
            del self._gaps[min(index, len(self._gaps) - 1)]

    def pieces(self) -> list[Piece]:
        """The whole file, to be written in this order."""
        if not self.cells:
            return [self.around(b"[]")]
        pieces: list[Piece] = [self._head + b"["]
        for gap, cell in zip([self._opening, *self._gaps], self.cells, strict=True):
            pieces += gap, cell
        return [*pieces, self._closing + b"]" + self._tail]


def split_by_indent(data: bytes) -> tuple[Layout, Any]:
    """The layout and the top-level fields. Raises ValueError unless `data` is valid and indented.

    No string in JSON holds a raw line break, so the indent says where a cell should end. Parsing
    each piece proves it, and costs far less memory and time than parsing the whole.
    """
    if not (key := _LIST_OF_CELLS.search(data)):
        raise ValueError("no list of cells")
    _, newline, indent = _space_at(data, key.end() + 1).rpartition(b"\n")
    if not newline:
        raise ValueError("not indented")
    layout = Layout(data, key.end(), partial(_end_by_indent, data, newline + indent + b"}"))
    for piece in layout.cells:
        cell = load(piece)
        if len(piece) > 2 * (MAX_NESTING - 2):  # Each level takes two brackets.
            check_nesting(cell, above=2)
    # A mark in the list's place shows that it is the notebook's own "cells", not a nested one.
    mark = secrets.randbits(60)
    fields = load(layout.around(b"[%d]" % mark))
    if not (isinstance(fields, dict) and fields.get("cells") == [mark]):
        raise ValueError("not the notebook's own cells")
    check_nesting(fields)
    return layout, fields | {"cells": []}


def split_by_parsing(data: bytes) -> Layout:
    """For any valid JSON object whose `cells` is a list of objects, however it is spaced."""
    text = data.decode("latin-1")  # One character for each byte, so that offsets are the same.
    start = {key: start for key, start, _ in _spans(text)}["cells"]
    return Layout(data, start, lambda at: _LENIENT.raw_decode(text, at)[1])


def load(data: Piece) -> Any:
    """Values for reading. To write some of them back, use `members`."""
    data = memoryview(data)
    if bytes(data[:3]) == codecs.BOM_UTF8:
        data = data[3:]
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # It refuses NaN and lone surrogates, which Python writes.
        return _LENIENT.decode(str(data, "utf-8"))


def members(data: Piece) -> dict[str, Any]:
    """The members of a JSON object, each as a `Verbatim`."""
    text = str(data, "utf-8")
    return {key: Verbatim(text[start:end]) for key, start, end in _spans(text)}


def check_nesting(value: Any, above: int = 0) -> None:
    """Raises RecursionError, as the parser does when it gives up first."""
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(above, MAX_NESTING):
        level = [
            child
            for node in level
            if not _is_lines(node)
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise RecursionError


def _is_lines(node: Any) -> bool:
    """Most of a notebook is lists of strings, which need no look at each item."""
    return type(node) is list and {*map(type, node)} == {str}


def _style_of(head: bytes) -> Style:
    """Read from the text around the key `"cells"`, with which `head` ends."""
    before_colon = head[: head.rindex(b'"')]
    before_key = before_colon[: before_colon.rindex(b'"')]
    space = before_key[len(before_key.rstrip()) :].decode()
    colon = ": " if head.endswith(b" ") else ":"
    line_end, newline, indent = space.rpartition("\n")
    if not newline:
        return Style("", "", colon)
    return Style("\r\n" if line_end.endswith("\r") else "\n", indent, colon)


def _space_at(data: bytes, at: int) -> bytes:
    space = _SPACE.match(data, at)
    assert space  # The pattern matches nothing, too.
    return space[0]


def _end_by_indent(data: bytes, closing: bytes, at: int) -> int:
    if data.startswith(b"{}", at):
        return at + 2
    first = at
    while True:
        # A search for a single byte crosses an image many times faster than one for several.
        at = data.index(b"}", at)
        found = data.find(closing, max(at + 1 - len(closing), first), at + 4096)
        if found >= 0:
            return found + len(closing)
        at += 4096


def _spans(text: str) -> Iterator[tuple[str, int, int]]:
    """Each key of a valid JSON object, and where its value starts and ends."""

    def next_token(at: int) -> int:
        skipped = _PUNCTUATION.match(text, at)
        assert skipped  # The pattern matches nothing, too.
        return skipped.end()

    at = next_token(text.index("{") + 1)
    while text[at] != "}":
        key, at = _LENIENT.raw_decode(text, at)
        start = next_token(at)
        end = _LENIENT.raw_decode(text, start)[1]
        yield key, start, end
        at = next_token(end)

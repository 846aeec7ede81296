"""A notebook's JSON in Jupyter's layout, where each cell's bytes can be found, and kept as is."""

import json
import secrets
from functools import partial
from json.encoder import encode_basestring
from typing import Any, NamedTuple

import orjson

MAX_NESTING = 200

Piece = bytes | memoryview


class _Number:
    """A number as it was spelled. A float would round it, and an int refuses a very long one."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


_LENIENT = json.JSONDecoder(parse_int=lambda text: int(text) if len(text) < 100 else float(text))
_EXACT = json.JSONDecoder(parse_int=_Number, parse_float=_Number)


class Split(NamedTuple):
    """The bytes before the list of cells, of each cell, and after it; and the other fields."""

    head: bytes
    cells: list[Piece]
    tail: bytes
    fields: dict[str, Any]


def newline_of(data: bytes) -> str:
    return "\r\n" if b"{\r\n" in data[:6] else "\n"


def split(data: bytes) -> Split:
    """Raises ValueError unless `data` is valid JSON, in Jupyter's layout, with a list of cells.

    No string in JSON holds a raw line break, so the indent says where a cell should end. Parsing
    each piece proves it, and costs far less memory and time than parsing the whole.
    """
    newline = newline_of(data).encode()
    opening = newline + b' "cells": '
    start = data.index(opening + b"[") + len(opening)
    at = start + 1
    cells: list[Piece] = []
    while data.startswith(before := b"," * bool(cells) + newline + b"  {", at):
        first = at + len(before) - 1
        at = _cell_end(data, first)
        cells.append(memoryview(data)[first:at])
        cell = load(cells[-1])
        if at - first > 2 * (MAX_NESTING - 2):  # Each level takes two brackets.
            check_nesting(cell, above=2)
    closing = newline + b" ]" if cells else b"]"
    head, tail = data[:start], data[at + len(closing) :]
    # A mark in the list's place shows that it is the notebook's own "cells", not a nested one.
    mark = secrets.randbits(60)
    fields = load(b"%b[%d]%b" % (head, mark, tail))
    if not (
        head.startswith(b"{") and data.startswith(closing, at) and fields.get("cells") == [mark]
    ):
        raise ValueError("not Jupyter's layout")
    check_nesting(fields)
    return Split(head, cells, tail, fields | {"cells": []})


def join(parts: Split) -> list[Piece]:
    newline = newline_of(parts.head).encode()
    pieces: list[Piece] = [parts.head + b"["]
    for index, cell in enumerate(parts.cells):
        pieces += b"," * bool(index) + newline + b"  ", cell
    return [*pieces, (newline + b" ]" if parts.cells else b"]") + parts.tail]


def load(data: Piece) -> Any:
    """Values for reading."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # It refuses NaN and lone surrogates, which Python writes.
        return _LENIENT.decode(str(data, "utf-8"))


def load_exactly(data: Piece) -> Any:
    """Values for `dump`, which gives them back with every digit."""
    return _EXACT.decode(str(data, "utf-8"))


def dump(value: Any, margin: str) -> bytes:
    """`margin` is the line break and the indent of the value's own line."""
    # A lone surrogate has no UTF-8, and its backslash escape is also JSON's.
    return _render(value, margin).encode(errors="backslashreplace")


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


def _cell_end(data: bytes, at: int) -> int:
    if data.startswith(b"{}", at):
        return at + 2
    while True:
        # A search for a single byte crosses an image many times faster than one for several.
        at = data.index(b"}", at)
        if (found := data.find(b"\n  }", at - 3, at + 4096)) >= 0:
            return found + 4
        at += 4096


def _render(value: Any, margin: str) -> str:
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, _Number):
        return value.text
    inner = margin + " "
    if value and isinstance(value, dict):
        items = [f"{encode_basestring(key)}: {_render(item, inner)}" for key, item in value.items()]
        return f"{{{inner}{(',' + inner).join(items)}{margin}}}"
    if value and isinstance(value, list):
        render = encode_basestring if _is_lines(value) else partial(_render, margin=inner)
        items = list(map(render, value))
        return f"[{inner}{(',' + inner).join(items)}{margin}]"
    return json.dumps(value)

"""A notebook's JSON as text, so that what an edit does not touch is never written anew."""

import json
import re
from collections.abc import Iterator
from json.encoder import encode_basestring
from typing import Any, NamedTuple

MAX_NESTING = 200

_SPACE = re.compile(r"[ \t\r\n]*")


class _Number:
    """A number as it was spelled. A float would round it, and an int refuses a very long one."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


_PLAIN = json.JSONDecoder(parse_int=lambda text: int(text) if len(text) < 100 else float(text))
_EXACT = json.JSONDecoder(parse_int=_Number, parse_float=_Number)


class Split(NamedTuple):
    """A document's values, and its text before, inside and after the list of cells."""

    fields: dict[str, Any]
    head: str
    cells: list[str]
    tail: str


def split(text: str) -> Split:
    """Raises `JSONDecodeError`, or `RecursionError` past `MAX_NESTING`."""
    cursor = _Cursor(text)
    fields: dict[str, Any] = {}
    cells: list[str] = []
    start = end = 0
    for _ in cursor.items("{", "}"):
        if not cursor.sees('"'):
            raise cursor.expected("a name in double quotes")
        name = cursor.value()
        cursor.take(":")
        if name == "cells" and cursor.sees("["):
            start, cells, fields[name] = cursor.at, [], []
            for cell_start in cursor.items("[", "]"):
                fields[name].append(cursor.value())
                cells.append(text[cell_start : cursor.at])
            end = cursor.at
        else:
            fields[name] = cursor.value()
    if cursor.skip_space() < len(text):
        raise cursor.expected("the end of the file")
    check_nesting(fields)
    return Split(fields, text[:start], cells, text[end:])


def check_nesting(value: Any, above: int = 0) -> None:
    level = [value]
    for _ in range(above, MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if type(child) is not str and isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise RecursionError


def load_exactly(text: str) -> Any:
    """Values that only `render` can use, and that it gives back with every digit."""
    return _EXACT.decode(text)


def render(value: Any, margin: str) -> str:
    """JSON in Jupyter's layout. `margin` is the line break and indent of the value's own line."""
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, _Number):
        return value.text
    inner = margin + " "
    if value and isinstance(value, dict):
        items = [f"{encode_basestring(key)}: {render(item, inner)}" for key, item in value.items()]
        return f"{{{inner}{(',' + inner).join(items)}{margin}}}"
    if value and isinstance(value, list):
        items = [render(item, inner) for item in value]
        return f"[{inner}{(',' + inner).join(items)}{margin}]"
    return json.dumps(value)


class _Cursor:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def skip_space(self) -> int:
        if space := _SPACE.match(self.text, self.at):
            self.at = space.end()
        return self.at

    def sees(self, token: str) -> bool:
        return self.text.startswith(token, self.skip_space())

    def take(self, token: str) -> None:
        if not self.sees(token):
            raise self.expected(repr(token))
        self.at += 1

    def value(self) -> Any:
        value, self.at = _PLAIN.raw_decode(self.text, self.skip_space())
        return value

    def items(self, opening: str, closing: str) -> Iterator[int]:
        """Stop at the start of each item, for the caller to read it."""
        self.take(opening)
        if not self.sees(closing):
            yield self.at
            while self.sees(","):
                self.at += 1
                yield self.skip_space()
        self.take(closing)

    def expected(self, what: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(f"Expecting {what}", self.text, self.at)

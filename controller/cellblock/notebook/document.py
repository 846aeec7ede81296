"""A notebook in memory. Only a cell that changes is written anew; the rest keep their bytes."""

import codecs
import hashlib
import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from cellblock.errors import Conflict, InvalidRequest, NotFound, TooLarge
from cellblock.notebook import layout

EMPTY = {
    "cells": [],
    "metadata": {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    },
    "nbformat": 4,
    "nbformat_minor": 5,
}


class Notebook:
    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self._data = data
        self._parts = _parse(path, data)
        self._newline = layout.newline_of(self._parts.head)

    @classmethod
    def empty(cls, path: str) -> "Notebook":
        return cls(path, layout.dump(EMPTY, "\n") + b"\n")

    def __len__(self) -> int:
        return len(self._parts.cells)

    @cached_property
    def revision(self) -> str:
        """Of the bytes that were loaded."""
        return revision_of([self._data])

    def cell(self, index: int) -> dict[str, Any]:
        """A copy to read, parsed anew each time. Its fields may hold anything."""
        cell: dict[str, Any] = layout.load(self._parts.cells[index])
        return cell

    def find(self, index: int | None, cell_id: str | None) -> int:
        """The index of the one cell that an index, an id or both name."""
        if cell_id is None:
            return self.checked_index(index, last=len(self) - 1)
        found = [at for at in range(len(self)) if self.cell(at).get("id") == cell_id]
        if not found:
            raise NotFound(f"{self.path} has no cell with the id {cell_id!r}. Read it for the ids.")
        if index is None and len(found) > 1:
            raise Conflict(
                f"Cells {found[0]} and {found[1]} of {self.path} both have the id {cell_id!r}. "
                "Give cell_index."
            )
        if index is not None and index not in found:
            raise Conflict(
                f"The cell {cell_id!r} of {self.path} is at index {found[0]}, not {index}. "
                "Read the notebook again."
            )
        return found[0] if index is None else index

    def checked_index(self, index: int | None, last: int) -> int:
        valid = f"the valid range is 0-{last}" if last >= 0 else "it has no cells"
        if index is None:
            raise InvalidRequest(f"Give cell_index or cell_id for {self.path}; {valid}.")
        if not 0 <= index <= last:
            raise InvalidRequest(f"Cell index {index} is out of range for {self.path}; {valid}.")
        return index

    def insert(self, index: int, cell_type: str, source: str) -> None:
        cell: dict[str, Any] = {"cell_type": cell_type, "metadata": {}, "source": lines(source)}
        if cell_type == "code":
            cell |= {"execution_count": None, "outputs": []}
        minor = self._parts.fields.get("nbformat_minor")
        if isinstance(minor, int | float) and minor >= 5:
            cell["id"] = secrets.token_hex(8)
        cell = dict(sorted(cell.items()))  # Jupyter's order, so that its next save moves nothing.
        self._parts.cells.insert(index, layout.dump(cell, self._newline + "  "))

    def update(self, index: int, **fields: Any) -> None:
        """Set fields of a cell, such as `source`, `outputs` or `execution_count`."""
        try:
            layout.check_nesting(fields, above=2)
        except RecursionError:
            raise _too_deep(f"The change to {self.path}") from None
        cell = layout.load_exactly(self._parts.cells[index]) | fields
        self._parts.cells[index] = layout.dump(cell, self._newline + "  ")

    def delete(self, index: int) -> None:
        del self._parts.cells[index]

    def pieces(self) -> list[layout.Piece]:
        """The file as it should now be."""
        return layout.join(self._parts)


def revision_of(pieces: Iterable[layout.Piece]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]


def lines(text: str) -> list[str]:
    """Split at newlines alone: `str.splitlines` also splits at form feeds and U+2028."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])


def joined(text: object) -> str:
    """The format allows one string or a list of them."""
    if isinstance(text, list):
        return "".join(line for line in text if isinstance(line, str))
    return text if isinstance(text, str) else ""


def _parse(path: str, data: bytes) -> layout.Split:
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        with suppress(ValueError):
            parts = layout.split(data)
            _check_shape(path, parts.fields)
            return parts
        fields = layout.load(data)
        layout.check_nesting(fields)
        _check_shape(path, fields)
        return _laid_out(layout.load_exactly(data), like=data)
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8. Save it as UTF-8"
    except json.JSONDecodeError as error:
        cause = f"{error}. Repair it in a text editor" if data else "it is empty. Delete it"
    except RecursionError:
        raise _too_deep(path) from None
    raise InvalidRequest(f"Invalid JSON in the notebook {path}: {cause}.")


def _laid_out(fields: dict[str, Any], like: bytes) -> layout.Split:
    ending = like[like.rindex(b"}") + 1 :]
    return layout.split(layout.dump(fields, layout.newline_of(like)) + ending)


def _too_deep(what: str) -> TooLarge:
    return TooLarge(f"{what} nests JSON deeper than the limit of {layout.MAX_NESTING} levels.")


def _check_shape(path: str, fields: object) -> None:
    if not isinstance(fields, dict):
        raise InvalidRequest(f"{path} is not a notebook: it is not an object with 'cells'.")
    version = fields.get("nbformat", 3 if "worksheets" in fields else 4)
    if not isinstance(version, int | float):
        raise InvalidRequest(f"{path} is not a notebook: 'nbformat' is not a number.")
    if version != 4:
        raise InvalidRequest(
            f"{path} is in notebook format {version}, and only 4 is supported. "
            "Convert it with: jupyter nbconvert --to notebook --nbformat 4"
        )
    cells = fields.get("cells")
    if not isinstance(cells, list):
        fault = "is not a list" if "cells" in fields else "is missing"
        raise InvalidRequest(f"{path} is not a notebook: 'cells' {fault}.")
    for index, cell in enumerate(cells):
        if not isinstance(cell, dict):
            raise InvalidRequest(f"{path} is not a notebook: cell {index} is not an object.")

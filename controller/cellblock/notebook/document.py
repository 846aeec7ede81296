"""A notebook in memory. Only a cell that changes is written anew; the rest keep their bytes."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO

from cellblock.errors import Conflict, InvalidRequest, NotFound, TooLarge
from cellblock.notebook import jsontext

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
    """`cells` and `metadata` are for reading. Changes go through the methods."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self._data = data
        fields, self._head, self._texts, self._tail = _parse(path, data)
        self.cells = _checked_cells(path, fields)
        metadata, minor = fields.get("metadata"), fields.get("nbformat_minor")
        self.metadata: dict[str, Any] = metadata if isinstance(metadata, dict) else {}
        self._has_ids = isinstance(minor, int) and minor >= 5
        self._newline = "\r\n" if self._head.startswith("{\r\n") else "\n"
        self._new_metadata: dict[str, Any] = {}

    @classmethod
    def empty(cls, path: str) -> "Notebook":
        return cls(path, (jsontext.render(EMPTY, "\n") + "\n").encode())

    @cached_property
    def revision(self) -> str:
        """Of the bytes that were loaded."""
        return revision_of(self._data)

    def find(self, index: int | None, cell_id: str | None) -> int:
        """The index of the one cell that an index, an id or both name."""
        if cell_id is None:
            return self.checked_index(index, last=len(self.cells) - 1)
        found = [at for at, cell in enumerate(self.cells) if cell.get("id") == cell_id]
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

    def source(self, index: int) -> str:
        return joined(self.cells[index].get("source"))

    def insert(self, index: int, cell_type: str, source: str) -> None:
        cell: dict[str, Any] = {"cell_type": cell_type, "metadata": {}, "source": lines(source)}
        if cell_type == "code":
            cell |= {"execution_count": None, "outputs": []}
        if self._has_ids:
            cell["id"] = secrets.token_hex(8)
        cell = dict(sorted(cell.items()))  # Jupyter's order, so that its next save moves nothing.
        self.cells.insert(index, cell)
        self._texts.insert(index, self._rendered(cell))

    def set_source(self, index: int, source: str) -> None:
        self.update(index, source=lines(source))

    def update(self, index: int, **fields: Any) -> None:
        """Set fields of a cell, such as `source`, `outputs` or `execution_count`."""
        try:
            jsontext.check_nesting(fields, above=2)
        except RecursionError:
            raise _too_deep(f"Cell {index} of {self.path}") from None
        self._texts[index] = self._rendered(jsontext.load_exactly(self._texts[index]) | fields)
        self.cells[index] |= fields

    def update_metadata(self, **fields: Any) -> None:
        """Set fields of the notebook's metadata, such as `language_info`."""
        changed = {name: new for name, new in fields.items() if self.metadata.get(name) != new}
        self._new_metadata |= changed
        self.metadata |= changed

    def delete(self, index: int) -> None:
        del self.cells[index], self._texts[index]

    def write(self, file: BinaryIO) -> str:
        """Write the notebook as it is now, and return the revision of that."""
        digest = hashlib.sha256()
        for piece in self._pieces() if self._can_splice() else [self._laid_out()]:
            # A lone surrogate has no UTF-8, and its backslash escape is also JSON's.
            data = piece.encode(errors="backslashreplace")
            digest.update(data)
            file.write(data)
        return digest.hexdigest()[:16]

    def _rendered(self, cell: dict[str, Any]) -> str:
        return jsontext.render(cell, self._newline + "  ")

    def _can_splice(self) -> bool:
        return self._head.startswith(f'{{{self._newline} "') and not self._new_metadata

    def _pieces(self) -> Iterator[str]:
        yield self._head + "["
        for index, text in enumerate(self._texts):
            yield f"{',' if index else ''}{self._newline}  "
            yield text
        yield f"{self._newline} ]" if self._texts else "]"
        yield self._tail

    def _laid_out(self) -> str:
        fields = jsontext.load_exactly("".join(self._pieces()))
        if self._new_metadata:
            old = fields.get("metadata")
            fields["metadata"] = (old if isinstance(old, dict) else {}) | self._new_metadata
        return jsontext.render(fields, self._newline) + self._tail[len(self._tail.rstrip()) :]


def revision_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def lines(text: str) -> list[str]:
    """Split at newlines alone: `str.splitlines` also splits at form feeds and U+2028."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])


def joined(text: object) -> str:
    """The format allows one string or a list of them."""
    if isinstance(text, list):
        return "".join(line for line in text if isinstance(line, str))
    return text if isinstance(text, str) else ""


def _parse(path: str, data: bytes) -> jsontext.Split:
    try:
        return jsontext.split(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8. Save it as UTF-8"
    except json.JSONDecodeError as error:
        cause = f"{error}. Repair it in a text editor" if data else "it is empty. Create it anew"
    except RecursionError:
        raise _too_deep(path) from None
    raise InvalidRequest(f"Invalid JSON in the notebook {path}: {cause}.")


def _too_deep(what: str) -> TooLarge:
    return TooLarge(f"{what} nests JSON deeper than the limit of {jsontext.MAX_NESTING} levels.")


def _checked_cells(path: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
    version = fields.get("nbformat", 3 if "worksheets" in fields else 4)
    if version != 4:
        raise InvalidRequest(
            f"{path} is in notebook format {version!r:.20}, and only 4 is supported. "
            "Convert it with: jupyter nbconvert --to notebook --nbformat 4"
        )
    cells = fields.get("cells")
    if not isinstance(cells, list):
        fault = "is not a list" if "cells" in fields else "is missing"
        raise InvalidRequest(f"{path} is not a notebook: 'cells' {fault}.")
    for index, cell in enumerate(cells):
        if not isinstance(cell, dict):
            raise InvalidRequest(f"{path} is not a notebook: cell {index} is not an object.")
    return cells

"""A notebook in memory. Only a cell that changes is written anew; the rest keep their bytes."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from cellblock.errors import Conflict, InvalidRequest, NotFound, TooLarge
from cellblock.notebook import layout

NOT_RUN: dict[str, Any] = {"execution_count": None, "outputs": []}
EMPTY = {
    "cells": [],
    "metadata": {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    },
    "nbformat": 4,
    "nbformat_minor": 5,
}

# Some editors give a kernel's name and no language. Any other name is some Python environment's.
_OTHER_KERNELS = re.compile(r"(julia|scala|bash|octave|matlab|sagemath)([-_][\d.]+)?")


class Notebook:
    """The cells of an `.ipynb` file. Raises `InvalidRequest` or `TooLarge` if it is not one."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self._data = data
        self._layout, self._fields = _parse(path, data)

    @classmethod
    def empty(cls, path: str) -> "Notebook":
        """One with no cells, laid out as Jupyter would save it."""
        return cls(path, layout.JUPYTER.dump(EMPTY, depth=0) + b"\n")

    def __len__(self) -> int:
        return len(self._layout.cells)

    @cached_property
    def revision(self) -> str:
        """Of the bytes that were loaded."""
        return revision_of([self._data])

    @property
    def other_language(self) -> str | None:
        """The language that the notebook declares, unless that is Python."""
        metadata = self._fields.get("metadata")
        kernel = field(metadata, "kernelspec", "name")
        declarations = (
            field(metadata, "application/vnd.databricks.v1+notebook", "language"),
            field(metadata, "kernelspec", "language"),
            "R" if kernel == "ir" else None,
            kernel if _OTHER_KERNELS.fullmatch(str(kernel)) else None,
            field(metadata, "language_info", "name"),
            field(metadata, "kaggle", "language"),
        )
        for language in declarations:
            # VS Code writes "plaintext" until a kernel has been chosen.
            if isinstance(language, str) and language not in ("", "plaintext"):
                return None if re.match("i?python|pyspark", language.lower()) else language
        return None

    def cell(self, index: int) -> dict[str, Any]:
        """A copy to read, parsed anew each time. Its fields may hold anything."""
        cell: dict[str, Any] = layout.load(self._layout.cells[index])
        return cell

    def find(self, index: int | None, cell_id: str | None) -> int:
        """The index of the one cell that an index, an id or both name."""
        if cell_id is None:
            return self.checked_index(index, last=len(self) - 1)
        found = [at for at in range(len(self)) if id_of(self.cell(at)) == cell_id]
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
        """Returns `index` if it is from 0 to `last`. Otherwise raises `InvalidRequest`."""
        valid = f"the valid range is 0-{last}" if last >= 0 else "it has no cells"
        if index is None:
            raise InvalidRequest(f"Give cell_index or cell_id for {self.path}; {valid}.")
        if not 0 <= index <= last:
            raise InvalidRequest(f"Cell index {index} is out of range for {self.path}; {valid}.")
        return index

    def insert(self, index: int, cell_type: str, source: str, **fields: Any) -> None:
        """Add a cell. `fields` take the place of its defaults, such as empty `metadata`."""
        cell: dict[str, Any] = {"cell_type": cell_type, "metadata": {}, "source": lines(source)}
        if cell_type == "code":
            cell |= NOT_RUN
        minor = self._fields.get("nbformat_minor")
        if isinstance(minor, int | float) and minor >= 5:
            cell["id"] = secrets.token_hex(8)
        self._layout.insert(index, self._dump(_in_jupyter_order(cell | fields)))

    def update(self, index: int, **fields: Any) -> None:
        """Set fields of a cell, such as `source` or `outputs`. Its others keep their bytes."""
        self._layout.cells[index] = self._dump(layout.members(self._layout.cells[index]) | fields)

    def change_type(self, index: int, cell_type: str) -> None:
        """Only a code cell has outputs, and only the others have attachments."""
        cell = layout.members(self._layout.cells[index])
        was_in_order = list(cell) == sorted(cell)
        if cell_type == "code":
            if self.cell(index).get("attachments"):
                raise InvalidRequest(
                    f"Cell {index} of {self.path} has attached images, which a code cell cannot "
                    "hold. Insert a new code cell instead."
                )
            cell.pop("attachments", None)
            cell |= NOT_RUN
        else:
            cell = {key: value for key, value in cell.items() if key not in NOT_RUN}
        cell["cell_type"] = cell_type
        self._layout.cells[index] = self._dump(_in_jupyter_order(cell) if was_in_order else cell)

    def clear_outputs(self, index: int) -> bool:
        """Returns whether there was anything to clear."""
        cell = self.cell(index)
        has_run = bool(cell.get("outputs")) or cell.get("execution_count") is not None
        if has_run:
            self.update(index, **NOT_RUN)
        return has_run

    def mark_stale(self, index: int) -> None:
        """Keep a cell's outputs, but no longer as the result of its source. See `is_stale`."""
        if self.cell(index).get("execution_count") is not None:
            self.update(index, execution_count=None)

    def move(self, index: int, to_index: int) -> None:
        """`to_index` is where the cell is afterwards. The caller has checked both indexes."""
        self._layout.cells.insert(to_index, self._layout.cells.pop(index))

    def delete(self, index: int) -> None:
        """Remove the cell at an index that the caller has checked."""
        self._layout.delete(index)

    def pieces(self) -> list[layout.Piece]:
        """The file as it should now be."""
        return self._layout.pieces()

    def _dump(self, cell: dict[str, Any]) -> bytes:
        try:
            layout.check_nesting(cell, above=2)
        except RecursionError:
            raise _too_deep(f"The change to {self.path}") from None
        return self._layout.style.dump(cell, depth=2)


def field(value: Any, *keys: str) -> Any:
    """`value[key][key]...`, or None where the file has something else."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def id_of(cell: dict[str, Any]) -> Any:
    """Colab saves format 4.0, which has no ids, and keeps its own in the metadata."""
    return cell.get("id") or field(cell, "metadata", "id")


def tags_of(cell: dict[str, Any]) -> list[Any]:
    tags = field(cell, "metadata", "tags")
    return tags if isinstance(tags, list) else []


def is_stale(cell: dict[str, Any]) -> bool:
    """Outputs with no execution count are left from an earlier source or run.

    The mark is in the file, and in the format's own terms: every editor shows it as `[ ]`.
    """
    return bool(cell.get("outputs")) and cell.get("execution_count") is None


def revision_of(pieces: Iterable[layout.Piece]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]


def lines(text: str) -> list[str]:
    """Split at newlines alone: `str.splitlines` also splits at form feeds and U+2028."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])


def in_lines(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Outputs with their texts split into lines, as Jupyter saves them."""

    def split(mime: str, value: Any) -> Any:
        is_text = mime.startswith("text/") or mime in ("image/svg+xml", "application/javascript")
        return lines(value) if is_text and isinstance(value, str) else value

    saved = [dict(output) for output in outputs]
    for output in saved:
        if "text" in output:
            output["text"] = lines(output["text"])
        if "data" in output:
            output["data"] = {mime: split(mime, value) for mime, value in output["data"].items()}
    return saved


def joined(text: object) -> str:
    """The format allows one string or a list of them."""
    if isinstance(text, list):
        return "".join(line for line in text if isinstance(line, str))
    return text if isinstance(text, str) else ""


def _in_jupyter_order(cell: dict[str, Any]) -> dict[str, Any]:
    """So that Jupyter's next save moves nothing."""
    return dict(sorted(cell.items()))


def _parse(path: str, data: bytes) -> tuple[layout.Layout, dict[str, Any]]:
    """The layout, and the top-level fields but for the cells."""
    try:
        with suppress(ValueError):
            pieces, fields = layout.split_by_indent(data)
            _check_shape(path, fields)
            return pieces, fields
        fields = layout.load(data)
        layout.check_nesting(fields)
        _check_shape(path, fields)
        fields["cells"] = []
        return layout.split_by_parsing(data), fields
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8. Save it as UTF-8"
    except json.JSONDecodeError as error:
        cause = f"{error}. Repair it in a text editor" if data else "it is empty. Delete it"
    except RecursionError:
        raise _too_deep(path) from None
    raise InvalidRequest(f"Invalid JSON in the notebook {path}: {cause}.")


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

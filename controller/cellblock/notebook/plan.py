"""What a run of a notebook covers, and how its outputs go back into the file. It runs nothing."""

from collections import Counter
from typing import Any

from cellblock.errors import InvalidRequest, TooLarge
from cellblock.models.calls import MAX_CODE_CHARS
from cellblock.models.notebooks import NotebookRun
from cellblock.models.notices import Notice
from cellblock.notebook.document import Notebook, id_of, joined, tags_of
from cellblock.notebook.view import encodable, label

# These tags are papermill's and nbclient's.
DEFAULTS, INJECTED, SKIPPED = "parameters", "injected-parameters", "skip-execution"

Identity = tuple[str, str, int]


class Plan:
    """The cells that a request asks for. Making one refuses a notebook that cannot be run.

    Parameters are injected into `notebook` at once, so every index here counts that cell too.
    """

    def __init__(self, notebook: Notebook, request: NotebookRun) -> None:
        if language := label(notebook.other_language):
            raise InvalidRequest(
                f"{request.path} is a notebook in {language}, and only Python can be run. "
                "Nothing ran, and the file is as it was. You can still read and edit it."
            )
        self.notebook = notebook
        self.notices: list[Notice] = []
        self.code: dict[int, str] = {}  # Of the cells to run, by index.
        self.leaves_out_earlier_code = False
        self._parameters = request.parameters
        self._old_indexes: list[int | None] = [*range(len(notebook))]
        self._covered = set(_selected(notebook, request))
        if self._parameters:
            self._cover_parameters()
        for index in range(max(self._covered, default=-1) + 1):
            code = _code_of(notebook.cell(index))
            if code and index not in self._covered:
                self.leaves_out_earlier_code = True
            elif len(code) > MAX_CODE_CHARS:
                raise TooLarge(
                    f"Cell {index} of {request.path} is longer than {MAX_CODE_CHARS} characters."
                )
            elif code:
                self.code[index] = code

    def old_index(self, index: int) -> int | None:
        """A cell's index before parameters were injected; None for the cell that has them."""
        return self._old_indexes[index]

    def fill(self, results: dict[int, dict[str, Any]], *, is_copy: bool) -> None:
        """Give the cells that ran their `results`, and let no other cell's pass for this run's."""
        for index in range(len(self.notebook)) if is_copy else self._covered:
            _settle(self.notebook, index, results.get(index), is_copy=is_copy)

    def fill_edited(self, edited: Notebook, results: dict[int, dict[str, Any]]) -> list[int]:
        """As `fill`, for a later version of the file, whose cells are known by id and source.

        Returns the cells that ran and are no longer there.
        """
        if self._parameters:
            _inject(edited, self._parameters)
        places = {identity: index for index, identity in enumerate(_identities(edited))}
        missing = []
        for index, identity in enumerate(_identities(self.notebook)):
            if index in self._covered and identity in places:
                _settle(edited, places[identity], results.get(index), is_copy=False)
            elif index in results:
                missing.append(index)
        return missing

    def _cover_parameters(self) -> None:
        assert self._parameters
        old_indexes = self._old_indexes = _inject(self.notebook, self._parameters)
        injected = old_indexes.index(None)
        self._covered = {new for new, old in enumerate(old_indexes) if old in self._covered}
        self._covered.add(injected)
        sentence = f"The parameters are in cell {injected}, which is saved with the notebook."
        self.notices.append(Notice("parameters_injected", sentence, cell=injected))
        if injected == 0:
            sentence = (
                f"No cell is tagged `{DEFAULTS}`, so they come first, and a cell that sets the "
                "same names overrides them."
            )
            self.notices.append(Notice("no_parameters_cell", sentence))


def _selected(notebook: Notebook, request: NotebookRun) -> range:
    if request.cell_index is not None or request.cell_id is not None:
        first = last = notebook.find(request.cell_index, request.cell_id)
    else:
        first, last = 0, len(notebook) - 1
        if request.from_index is not None:
            first = notebook.checked_index(request.from_index, last)
        if request.to_index is not None:
            last = notebook.checked_index(request.to_index, last)
    return range(first, last + 1)


def _code_of(cell: dict[str, Any]) -> str:
    """Empty for a cell that a run passes over."""
    source = joined(cell.get("source"))
    is_code = cell.get("cell_type") == "code" and source.strip()
    return encodable(source) if is_code and SKIPPED not in tags_of(cell) else ""


def _inject(notebook: Notebook, parameters: dict[str, Any]) -> list[int | None]:
    """Set the parameters in a cell after the one with their defaults, and drop an earlier run's.

    Returns the index that each cell had before, with None for the new one.
    """
    tags = [tags_of(notebook.cell(index)) for index in range(len(notebook))]
    kept = [index for index in range(len(tags)) if INJECTED not in tags[index]]
    for index in reversed(range(len(tags))):
        if INJECTED in tags[index]:
            notebook.delete(index)
    place = next((new + 1 for new, old in enumerate(kept) if DEFAULTS in tags[old]), 0)
    # The `repr` of a JSON value is a Python literal, whatever text it holds.
    assignments = [f"{name} = {value!r}" for name, value in parameters.items()]
    source = "\n".join(["# Parameters", *assignments])
    notebook.insert(place, "code", source, metadata={"tags": [INJECTED]})
    return [*kept[:place], None, *kept[place:]]


def _settle(
    notebook: Notebook, index: int, result: dict[str, Any] | None, *, is_copy: bool
) -> None:
    if result is not None:
        notebook.update(index, **result)
        return
    cell = notebook.cell(index)
    is_blank = not joined(cell.get("source")).strip()
    # A copy can do without old outputs, which the original has. A skipped cell's are kept on
    # purpose, since no run makes them again.
    if is_blank or (is_copy and SKIPPED not in tags_of(cell)):
        notebook.clear_outputs(index)
    else:
        notebook.mark_stale(index)


def _identities(notebook: Notebook) -> list[Identity]:
    """Each cell's type and id, its source, and how many cells before it have the same."""
    seen: Counter[tuple[str, str]] = Counter()
    identities = []
    for cell in map(notebook.cell, range(len(notebook))):
        # Each injection makes its cell anew, with another id.
        name = INJECTED if INJECTED in tags_of(cell) else f"{cell.get('cell_type')} {id_of(cell)}"
        key = (name, joined(cell.get("source")))
        identities.append((*key, seen[key]))
        seen[key] += 1
    return identities

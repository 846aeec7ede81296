"""Runs a notebook's code cells in a session, and saves their outputs."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cellblock.artifacts.store import Store
from cellblock.errors import Conflict, TooLarge
from cellblock.kernel.execution import Execution, Output
from cellblock.models.calls import MAX_CODE_CHARS, CellResult
from cellblock.models.files import FileRef
from cellblock.models.notebooks import NotebookRan, NotebookRun
from cellblock.notebook.document import Notebook, joined
from cellblock.notebook.outputs import Recorder
from cellblock.notebook.store import NotebookStore
from cellblock.notebook.view import encodable
from cellblock.output.feed import Feed
from cellblock.runs.outcome import MAX_ARTIFACTS_LISTED
from cellblock.runs.run import Circumstances, Run
from cellblock.settings import Settings

MAX_NOTICES = 20


class Runner(Run[NotebookRan]):
    """Loads the notebook as it is made, and so refuses a bad one before anything runs."""

    is_notebook = True

    def __init__(
        self,
        request: NotebookRun,
        notebooks: NotebookStore,
        store: Store,
        settings: Settings,
        feed: Feed | None,
    ) -> None:
        self.notebook = notebooks.load(request)
        code = {index: encodable(joined(c["source"])) for index, c in _runnable(self.notebook)}
        super().__init__(code, request.timeout, settings, feed)
        self._request, self._notebooks = request, notebooks
        self._target = FileRef(path=request.output or request.path, cwd=request.cwd)
        self._recorder = Recorder(store, settings)
        self._notices: list[str] = []
        for index, source in code.items():
            if len(source) > MAX_CODE_CHARS:
                raise TooLarge(
                    f"Cell {index} of {request.path} is longer than {MAX_CODE_CHARS} characters."
                )
        with notebooks.slot(self._target) as slot:
            self._in_place = slot.path == self.notebook.path

    def begin_cell(self, cell: CellResult) -> None:
        self._recorder.begin_cell(cell.index)

    async def take(self, output: Output) -> None:
        await self._recorder.take(output)

    async def end_cell(self, execution: Execution) -> None:
        await self._recorder.end_cell(execution.execution_count, execution.error)

    @property
    def is_full(self) -> bool:
        return self._recorder.is_full

    def may_fail(self, cell: CellResult) -> bool:
        return "raises-exception" in _tags(self.notebook.cell(cell.index))

    async def finish(self, *, has_failed: bool) -> None:
        self._recorder.discard()
        self._saved = await asyncio.to_thread(self._save)

    def result(self, circumstances: Circumstances) -> NotebookRan:
        ran, path, error = len(self._recorder.cells), encodable(self._saved.path), self.error
        notices = [
            *self.outcome_notices(),
            *self._notices,
            *circumstances.notices,
            *self._recorder.notices[:MAX_NOTICES],
        ]
        lines = [f"Ran {ran} of {len(self.code)} code cells, and saved the outputs in {path}."]
        if self.status != "ok" and ran:
            lines.append(f"It stopped at cell {max(self._recorder.cells)}, counting from 0.")
        return NotebookRan(
            ok=self.status == "ok",
            status=self.status,
            text="\n".join([*lines, *([error.traceback] if error else []), *notices]),
            path=path,
            revision=self._revision,
            cells_run=ran,
            code_cells=len(self.code),
            error=error,
            artifacts=[*self._recorder.artifacts, *circumstances.files][:MAX_ARTIFACTS_LISTED],
            state=circumstances.state,
            notices=notices,
        )

    def _save(self) -> Notebook:
        if not self._in_place:
            self._fill(self.notebook)
            with self._notebooks.slot(self._target) as slot:
                self._revision = slot.save(self.notebook)
                self.notebook.path = slot.path
            return self.notebook
        for _ in range(3):
            # The file may have been edited meanwhile, so outputs go into it as it is now.
            with suppress(Conflict), self._notebooks.slot(self._request) as slot:
                current = slot.load()
                was_edited, unmatched = (
                    current.revision != self.notebook.revision,
                    self._fill(current),
                )
                self._revision = slot.save(current)
                if was_edited:
                    self._notices.append(
                        f"The notebook was edited while it ran. The edit is kept; the outputs of "
                        f"{unmatched} changed cells were left out."
                    )
                return current
        raise Conflict(f"{self._request.path} keeps changing, so the outputs were not saved.")

    def _fill(self, notebook: Notebook) -> int:
        """Put each cell's outputs in the cell with the same id and source. Returns the misses."""
        places = {identity: index for index, identity in _identities(notebook).items()}
        identities, missed = _identities(self.notebook), 0
        for index, cell in self._recorder.cells.items():
            if (place := places.get(identities[index])) is None:
                missed += 1
            else:
                notebook.update(place, execution_count=cell.execution_count, outputs=cell.stored())
        return missed


def _runnable(notebook: Notebook) -> Iterator[tuple[int, Any]]:
    for index in range(len(notebook)):
        cell = notebook.cell(index)
        is_code = cell.get("cell_type") == "code" and joined(cell.get("source")).strip()
        if is_code and "skip-execution" not in _tags(cell):
            yield index, cell


def _identities(notebook: Notebook) -> dict[int, tuple[str, str, int]]:
    seen: Counter[tuple[str, str]] = Counter()
    identities = {}
    for index, cell in _runnable(notebook):
        key = (str(cell.get("id")), joined(cell["source"]))
        seen[key] += 1
        identities[index] = (*key, seen[key])
    return identities


def _tags(cell: Any) -> list[Any]:
    metadata = cell.get("metadata")
    tags = metadata.get("tags") if isinstance(metadata, dict) else None
    return tags if isinstance(tags, list) else []

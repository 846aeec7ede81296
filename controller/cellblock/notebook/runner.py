"""Runs a notebook's code cells in a session, and saves their outputs."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from cellblock.artifacts.store import Store
from cellblock.cancellation import Stop
from cellblock.errors import Conflict, TooLarge
from cellblock.kernel.execution import Output
from cellblock.models.artifacts import Artifact
from cellblock.models.calls import MAX_CODE_CHARS, CellError, CellState, State, Status
from cellblock.models.files import FileRef
from cellblock.models.notebooks import NotebookRan, NotebookRun
from cellblock.notebook.document import Notebook, joined
from cellblock.notebook.outputs import Recorder
from cellblock.notebook.store import NotebookStore
from cellblock.notebook.view import encodable
from cellblock.output.feed import Feed
from cellblock.sessions.outcome import (
    MAX_ARTIFACTS_LISTED,
    describe_error,
    outcome_notices,
    status_of,
)
from cellblock.sessions.session import Session
from cellblock.settings import Settings

MAX_NOTICES = 20


class Runner:
    """Loads the notebook as it is made, and so refuses a bad one before anything runs."""

    def __init__(
        self,
        request: NotebookRun,
        notebooks: NotebookStore,
        store: Store,
        settings: Settings,
        feed: Feed | None,
    ) -> None:
        self.notebook = notebooks.load(request)
        self.stop = Stop()
        self.seconds = settings.timeout_for(request.timeout)
        self.code = {
            index: encodable(joined(cell["source"])) for index, cell in _runnable(self.notebook)
        }
        self._request, self._notebooks, self._settings, self._feed = (
            request,
            notebooks,
            settings,
            feed,
        )
        self._target = FileRef(path=request.output or request.path, cwd=request.cwd)
        self._recorder = Recorder(store, settings)
        self._status: Status = "ok"
        self._error: CellError | None = None
        self._notices: list[str] = []
        for index, code in self.code.items():
            if len(code) > MAX_CODE_CHARS:
                raise TooLarge(
                    f"Cell {index} of {request.path} is longer than {MAX_CODE_CHARS} characters."
                )
        with notebooks.slot(self._target) as slot:
            self._in_place = slot.path == self.notebook.path

    async def run(self, session: Session) -> None:
        try:
            for index in self.code:
                if self.stop.reason and self._status == "ok":
                    self._status = "cancelled"
                if self._status == "ok":
                    await self._run_cell(session, index)
        finally:
            self._recorder.discard()
            self._saved = await asyncio.to_thread(self._save)

    def result(self, state: State, news: list[str], files: list[Artifact]) -> NotebookRan:
        ran, path = len(self._recorder.cells), encodable(self._saved.path)
        notices = [*self._notices, *news, *self._recorder.notices[:MAX_NOTICES]]
        lines = [f"Ran {ran} of {len(self.code)} code cells, and saved the outputs in {path}."]
        if self._status != "ok" and ran:
            lines.append(f"It stopped at cell {max(self._recorder.cells)}, counting from 0.")
        return NotebookRan(
            ok=self._status == "ok",
            status=self._status,
            text="\n".join([*lines, *([self._error.traceback] if self._error else []), *notices]),
            path=path,
            revision=self._revision,
            cells_run=ran,
            code_cells=len(self.code),
            error=self._error,
            artifacts=[*self._recorder.artifacts, *files][:MAX_ARTIFACTS_LISTED],
            state=state,
            notices=notices,
        )

    async def _run_cell(self, session: Session, index: int) -> None:
        began, stop = time.perf_counter(), Stop()
        await self._announce(CellState(cell=index, status="running"))
        self._recorder.begin_cell(index)
        with stop.after(self.seconds), self.stop.watched(stop.set):
            execution = await session.run(
                self.code[index],
                stop,
                partial(self._take, stop),
                seconds=self.seconds,
                label=f"cell {index} of the notebook that call {session.record.calls} ran",
                is_first=len(self._recorder.cells) == 1,
                notebook=True,
            )
        await self._recorder.end_cell(execution.execution_count, execution.error)
        self._status = status_of(execution, stop)
        if self._status == "error" and "raises-exception" in _tags(self.notebook.cell(index)):
            self._status = "ok"
        if self._status != "ok":
            self._error = describe_error(self._status, execution, index, self._settings)
            self._notices += outcome_notices(
                self._status, execution, stop, self.seconds, self._settings
            )
        state = "complete" if self._status == "ok" else "error"
        await self._announce(
            CellState(cell=index, status=state, duration=time.perf_counter() - began)
        )

    async def _take(self, stop: Stop, output: Output) -> None:
        await self._recorder.take(output)
        if self._recorder.is_full:
            stop.set("overflow")

    async def _announce(self, event: CellState) -> None:
        if self._feed:
            await self._feed.put(event)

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

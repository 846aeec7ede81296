"""Runs a notebook's code cells in a session, and saves their outputs."""

import asyncio
import os
from typing import Any

from typing_extensions import override

from cellblock.artifacts.store import Store
from cellblock.errors import Conflict
from cellblock.kernel.execution import Execution, Output
from cellblock.models.calls import CellResult
from cellblock.models.files import FileRef
from cellblock.models.notebooks import NotebookRan, NotebookRun
from cellblock.models.notices import Notice
from cellblock.notebook.document import tags_of
from cellblock.notebook.outputs import Recorder
from cellblock.notebook.plan import Plan
from cellblock.notebook.store import NotebookStore
from cellblock.notebook.view import Room, encodable, outputs_view
from cellblock.output.events import EventBuffer
from cellblock.runs.outcome import MAX_ARTIFACTS_LISTED
from cellblock.runs.run import Circumstances, Run
from cellblock.runs.service import Destination
from cellblock.sessions.record import notebook_session
from cellblock.settings import Settings
from cellblock.workspace import Workspace

MAX_NOTICES = 20
SAVE_ATTEMPTS = 3
EARLIER_CELLS_NOT_RUN = Notice(
    "earlier_cells_not_run",
    "This kernel is new, and has not run the earlier cells. If they are needed, run them first.",
)


class Runner(Run[NotebookRan]):
    """Loads the notebook as it is made, and so refuses a bad one before anything runs.

    `content` is the file as it was then. A job gives it back, to save outputs long afterwards.
    """

    is_notebook = True

    def __init__(
        self,
        request: NotebookRun,
        notebooks: NotebookStore,
        store: Store,
        settings: Settings,
        events: EventBuffer | None,
        content: bytes | None = None,
    ) -> None:
        self.content, notebook = notebooks.load_with_content(request, content)
        self._plan = Plan(notebook, request)
        super().__init__(self._plan.code, request.timeout, settings, events)
        self._request, self._notebooks = request, notebooks
        self._target = FileRef(path=request.output or request.path, cwd=request.cwd)
        self._recorder = Recorder(store, settings)
        self._notices = list(self._plan.notices)
        with notebooks.slot(self._target) as slot:
            self._saved_path = slot.path
        self._is_copy = self._saved_path != self._plan.notebook.path
        self._session = request.session
        if not request.session and (request.keep or request.is_partial):
            self._session = notebook_session(self._saved_path)

    def destination(self, workspace: Workspace) -> Destination:
        """The session that was named; or, in the notebook's folder, its own or a one-off."""
        request = self._request
        if request.session:
            return Destination(request.session, workspace.folder(request.cwd), request.env)
        folder = workspace.folder(os.path.dirname(self._plan.notebook.path) or None)
        starts_afresh = self._session is not None and not request.is_partial
        return Destination(self._session, folder, request.env, reset=starts_afresh)

    @override
    def begin_cell(self, cell: CellResult) -> None:
        self._recorder.begin_cell(cell.index)

    @override
    async def take(self, output: Output) -> None:
        await self._recorder.take(output)

    @override
    async def end_cell(self, execution: Execution) -> None:
        await self._recorder.end_cell(execution.execution_count, execution.error)

    @property
    @override
    def is_full(self) -> bool:
        return self._recorder.is_full

    @override
    def may_fail(self, cell: CellResult) -> bool:
        return "raises-exception" in tags_of(self._plan.notebook.cell(cell.index))

    @override
    async def finish(self, *, has_failed: bool) -> None:
        self._recorder.discard()
        await asyncio.to_thread(self._save_and_view)

    @override
    def result(self, circumstances: Circumstances) -> NotebookRan:
        ran, path, error = len(self._recorder.cells), encodable(self._saved_path), self.error
        blocks, images, left_out = self._view
        lines = [f"Ran {ran} of {len(self.code)} code cells, and saved the outputs in {path}."]
        lines += blocks
        if error and not (blocks and error.name in blocks[-1]):  # The kernel showed no traceback.
            lines.append(error.traceback)
        notices = [*left_out, *self._notices, *self._recorder.notices[:MAX_NOTICES]]
        if self._plan.leaves_out_earlier_code and circumstances.call == 1:
            notices.append(EARLIER_CELLS_NOT_RUN)
        notices += [*self.outcome_notices(), *circumstances.notices]
        if self.failed:
            notices.append(self._stopped_notice(self.failed.index, circumstances))
        return NotebookRan(
            ok=self.status == "ok",
            status=self.status,
            text="\n".join([*lines, *notices]),
            path=path,
            revision=self._revision,
            cells_run=ran,
            code_cells=len(self.code),
            error=error,
            images=images,
            artifacts=[*self._recorder.artifacts, *circumstances.files][:MAX_ARTIFACTS_LISTED],
            state=circumstances.state,
            session=None if circumstances.is_one_off else self._session,
            notices=notices,
        )

    def _stopped_notice(self, index: int, circumstances: Circumstances) -> Notice:
        sentence, from_index = f"It stopped at cell {index}, counting from 0.", None
        if circumstances.state == "kept" and not circumstances.is_one_off:
            # The next run reads the original, which has no injected cell if this is a copy.
            from_index = self._plan.old_index(index) if self._is_copy else index
        if from_index is not None:
            sentence += f" Variables are kept: fix it, and run with from_index={from_index}."
        return Notice("notebook_stopped", sentence, cell=index, from_index=from_index)

    def _save_and_view(self) -> None:
        results, notebook = self._recorder.results(), self._plan.notebook
        was_stopped_in_the_queue = self.status != "ok" and not results
        if self._is_copy or not was_stopped_in_the_queue:
            self._plan.fill(results, is_copy=self._is_copy)
        if self._is_copy:
            with self._notebooks.slot(self._target) as slot:
                self._revision = slot.save(notebook)
        else:
            self._revision = self._save_in_place(results)
        self._view = outputs_view(notebook, list(results), Room.of(self.settings, self._request))

    def _save_in_place(self, results: dict[int, dict[str, Any]]) -> str:
        """The file may have been edited meanwhile. Then the outputs go into it as it is now."""
        for _ in range(SAVE_ATTEMPTS):
            try:
                with self._notebooks.slot(self._request) as slot:
                    current = slot.load()
                    if current.revision == self._plan.notebook.revision:
                        return slot.save(self._plan.notebook)
                    changed = self._plan.fill_edited(current, results)
                    revision = slot.save(current)
            except Conflict:
                continue
            sentence = "The notebook was edited while it ran. The edit is kept."
            if changed:
                sentence += f" The outputs of {len(changed)} changed cells were not saved."
            self._notices.append(Notice("notebook_edited", sentence, unsaved_cells=changed))
            return revision
        raise Conflict(f"{self._request.path} keeps changing, so the outputs were not saved.")

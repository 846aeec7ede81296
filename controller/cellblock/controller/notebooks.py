"""Reading, changing and running notebooks, and exporting a session as one."""

import asyncio
from typing import TYPE_CHECKING, TypeVar

from cellblock.controller.parts import Parts
from cellblock.controller.table import handles, streams
from cellblock.models import operations as ops
from cellblock.models.notebooks import (
    NotebookCreate,
    NotebookEdit,
    NotebookEdited,
    NotebookExported,
    NotebookRan,
    NotebookRead,
    NotebookRun,
    NotebookView,
    SessionExport,
)
from cellblock.models.notices import WithNotices
from cellblock.output.events import EventBuffer
from cellblock.runs.service import Destination

if TYPE_CHECKING:
    from cellblock.notebook.runner import Runner


SavedT = TypeVar("SavedT", NotebookView, NotebookEdited, NotebookRan, NotebookExported)


@handles(ops.READ_NOTEBOOK)
async def _read_notebook(parts: Parts, request: NotebookRead) -> NotebookView:
    return await asyncio.to_thread(parts.editor.read, request)


@handles(ops.CREATE_NOTEBOOK)
async def _create_notebook(parts: Parts, request: NotebookCreate) -> NotebookView:
    parts.audit.require("notebook_write", action="create", path=request.path, cwd=request.cwd)
    return await _saying_if_held(parts, await asyncio.to_thread(parts.editor.create, request))


@handles(ops.EDIT_NOTEBOOK)
async def _edit_notebook(parts: Parts, request: NotebookEdit) -> NotebookEdited:
    parts.audit.require("notebook_write", **request.model_dump(exclude_none=True))
    return await _saying_if_held(parts, await asyncio.to_thread(parts.editor.edit, request))


@streams(ops.RUN_NOTEBOOK)
async def _run_notebook(
    parts: Parts, request: NotebookRun, events: EventBuffer | None
) -> NotebookRan:
    runner, destination = await notebook_runner(parts, request, events)
    return await _saying_if_held(parts, await parts.runs.run(runner, destination))


@handles(ops.EXPORT_SESSION)
async def _export_session(parts: Parts, request: SessionExport) -> NotebookExported:
    from cellblock.notebook.export import export

    entries = parts.sessions.transcript(request).entries()
    parts.audit.require(
        "notebook_write", action="export", path=request.path, session=request.session
    )
    return await _saying_if_held(
        parts, await asyncio.to_thread(export, entries, request, parts.editor.store)
    )


async def notebook_runner(
    parts: Parts, request: NotebookRun, events: EventBuffer | None
) -> tuple["Runner", Destination]:
    """Load a notebook for a run, which is refused here if it cannot be run or saved."""
    from cellblock.notebook.runner import Runner

    parts.require_tool("Python", "bash-only")
    runner = await asyncio.to_thread(
        Runner, request, parts.editor.store, parts.store, parts.settings, events
    )
    destination = runner.destination(parts.workspace)
    parts.audit.require(
        "notebook_write", action="run", path=request.output or request.path, cwd=request.cwd
    )
    return runner, destination


async def _saying_if_held(parts: Parts, saved: SavedT) -> SavedT:
    from cellblock.notebook.store import held_notices

    for notice in await asyncio.to_thread(held_notices, parts.workspace, saved.path):
        saved.text = f"{saved.text.rstrip()}\n{notice}"
        if isinstance(saved, WithNotices):
            saved.notices.append(notice)
    return saved

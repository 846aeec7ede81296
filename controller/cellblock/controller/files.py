"""Listing files, and the history and the held changes of the workspace."""

import asyncio
from functools import partial

from cellblock.cancellation import to_the_end
from cellblock.controller.parts import Parts
from cellblock.controller.table import handles
from cellblock.models import operations as ops
from cellblock.models.artifacts import ArtifactRef
from cellblock.models.files import (
    ApplyRequest,
    Changed,
    Diff,
    DiffRequest,
    FileHistory,
    FileList,
    FileRef,
    FileSource,
    HeldPaths,
    HistoryRequest,
    UndoRequest,
)


@handles(ops.LIST_FILES)
async def _list_files(parts: Parts, ref: FileRef) -> FileList:
    if is_in_the_sandbox(parts, ref):
        return await parts.outside.list(ref.path)
    return await asyncio.to_thread(parts.workspace.list, ref)


@handles(ops.FILE_HISTORY)
async def _file_history(parts: Parts, request: HistoryRequest) -> FileHistory:
    return await asyncio.to_thread(parts.changes.history, request)


@handles(ops.DIFF_FILES)
async def _diff_files(parts: Parts, request: DiffRequest) -> Diff:
    max_bytes = request.max_output_bytes or parts.settings.max_output_bytes
    return await asyncio.to_thread(parts.changes.diff, request, max_bytes)


@handles(ops.UNDO_FILES)
async def _undo_files(parts: Parts, request: UndoRequest) -> Changed:
    parts.audit.require("undo", to=request.to, paths=request.paths)
    return await to_the_end(asyncio.to_thread(parts.changes.undo, request))


@handles(ops.APPLY_FILES)
async def _apply_files(parts: Parts, request: ApplyRequest) -> Changed:
    announce = partial(parts.audit.require, "apply")
    return await to_the_end(asyncio.to_thread(parts.changes.apply, request, announce))


@handles(ops.DISCARD_FILES)
async def _discard_files(parts: Parts, request: HeldPaths) -> Changed:
    announce = partial(parts.audit.require, "discard")
    return await to_the_end(asyncio.to_thread(parts.changes.discard, request, announce))


def is_in_the_sandbox(parts: Parts, ref: ArtifactRef | FileRef) -> bool:
    """Whether it names a file of the sandbox's own. With no sandbox, or for a version in the
    history, a path outside the workspace goes on, to be refused."""
    is_saved_version = isinstance(ref, FileSource) and ref.entry is not None
    if parts.settings.backend == "local" or is_saved_version:
        return False
    return isinstance(ref, FileRef) and parts.workspace.is_elsewhere(ref.path)

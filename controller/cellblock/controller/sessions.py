"""Listing, interrupting and closing sessions, and their checkpoints."""

from cellblock.controller.parts import Parts
from cellblock.controller.table import handles
from cellblock.models import operations as ops
from cellblock.models.base import Done, Nothing
from cellblock.models.sessions import CheckpointRequest, RestoreRequest, SessionList, SessionRef


@handles(ops.LIST_SESSIONS)
async def _list_sessions(parts: Parts, _: Nothing) -> SessionList:
    return await parts.sessions.live()


@handles(ops.INTERRUPT)
async def _interrupt(parts: Parts, ref: SessionRef) -> Done:
    killed = [await parts.jobs.kill(job_id) for job_id in parts.sessions.jobs_of(ref)]
    had_call = parts.runs.interrupt_without_session(ref.session) or parts.sessions.interrupt(ref)
    if had_call or any(killed):
        return Done(text=f"Interrupted session {ref.session}.")
    return Done(text=f"Session {ref.session} is idle.")


@handles(ops.CLOSE_SESSION)
async def _close_session(parts: Parts, ref: SessionRef) -> Done:
    return await parts.sessions.close_session(ref)


@handles(ops.CHECKPOINT)
async def _checkpoint(parts: Parts, request: CheckpointRequest) -> Done:
    return await parts.checkpoints.take(request)


@handles(ops.DELETE_CHECKPOINT)
async def _delete_checkpoint(parts: Parts, request: CheckpointRequest) -> Done:
    return await parts.checkpoints.delete(request)


@handles(ops.RESTORE)
async def _restore(parts: Parts, request: RestoreRequest) -> Done:
    return await parts.checkpoints.restore(request)


@handles(ops.FORK)
async def _fork(parts: Parts, request: CheckpointRequest) -> Done:
    return await parts.checkpoints.fork(request)

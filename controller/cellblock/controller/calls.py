"""Running cells, bash and `exec`, each to its end."""

from cellblock.backends.backend import PythonUnusable
from cellblock.controller.parts import Parts
from cellblock.controller.table import streams
from cellblock.models import operations as ops
from cellblock.models.calls import BashRequest, ExecuteRequest, Result
from cellblock.models.jobs import ExecRequest, ExecResult
from cellblock.output.events import EventBuffer
from cellblock.runs.call import Call
from cellblock.runs.service import Destination


@streams(ops.EXECUTE)
async def _execute(parts: Parts, request: ExecuteRequest, events: EventBuffer | None) -> Result:
    parts.require_tool("Python", "bash-only")
    return await _call(parts, request, events)


@streams(ops.BASH)
async def _bash(parts: Parts, request: BashRequest, events: EventBuffer | None) -> Result:
    try:
        if parts.settings.tool_mode == "ipy-only":
            await parts.backend.preflight()  # Without Python, bash is offered after all.
        parts.require_tool("bash", "ipy-only")
        return await _call(parts, request, events)
    except PythonUnusable as problem:
        call = Call(request, parts.settings_for(request), parts.store, events)
        return await parts.runs.run_on_host(call, destination_of(parts, request), str(problem))


@streams(ops.EXEC)
async def _exec(parts: Parts, request: ExecRequest, _: EventBuffer | None) -> ExecResult:
    return await parts.commands.exec(request)


def destination_of(parts: Parts, request: ExecuteRequest | BashRequest) -> Destination:
    """The session that a call is for. Raises `InvalidRequest` for a bad cwd."""
    cwd = parts.workspace.folder(request.cwd)
    return Destination(request.session, cwd, request.env, request.reset, request.keep)


async def _call(
    parts: Parts, request: ExecuteRequest | BashRequest, events: EventBuffer | None
) -> Result:
    call = Call(request, parts.settings_for(request), parts.store, events)
    return await parts.runs.run(call, destination_of(parts, request))

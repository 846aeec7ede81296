"""The tools as MCP handlers: the wait for the gateway, progress and cancellation."""

import asyncio
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext

from cellblock import audit
from cellblock.client.transport import Transport
from cellblock.errors import Busy, CellblockError, GatewayError
from cellblock.frontends.mcp.resources import Resources, answering
from cellblock.frontends.mcp.results import render
from cellblock.frontends.tools import TOOLS, AsyncTools, ToolResult
from cellblock.models import operations as ops
from cellblock.models.base import Done, Nothing
from cellblock.models.calls import CellState, Chunk, Progress
from cellblock.settings import Settings

Context = ServerRequestContext[Any, Any]

# Many clients give a call 60 seconds, and the code itself has 30 by default.
MAX_WAIT_SECONDS = 25
PROGRESS_SECONDS = 1
# In an HTTP request's scope: a future that is done once nobody is left to hear the answer.
HUNG_UP = "cellblock.hung_up"


class WarmUp:
    """Starts the gateway in the background, so that no request has to outlast an image's build."""

    def __init__(self, transport: Transport, settings: Settings) -> None:
        self._transport = transport
        self._timeout = min(settings.start_timeout, MAX_WAIT_SECONDS)
        self._task: asyncio.Task[Done] | None = None

    def begin(self) -> asyncio.Task[Done]:
        """Start the gateway, unless that is under way or has succeeded."""
        if not self._task or (self._task.done() and self._task.exception()):
            self._task = asyncio.create_task(self._transport.perform(ops.WARM_UP, Nothing()))
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._task

    async def wait(self) -> None:
        """Return once the gateway is up. Raises `Busy` if a client would give up first."""
        if not (task := self.begin()).done():
            await asyncio.wait([task], timeout=self._timeout)
        if not task.done():
            raise Busy(
                "Nothing ran: the sandbox is still starting. The first start builds its image, "
                "which takes a few minutes. Send the same call again."
            )
        task.result()

    async def close(self) -> None:
        """Give up a start that is under way."""
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])


class Status:
    """The latest thing that a call has done, in a line."""

    def __init__(self) -> None:
        self.line = "Waiting for the sandbox"

    def take(self, event: Progress) -> None:
        """Follow one event of the call."""
        if isinstance(event, CellState) and event.status == "running":
            self.line = f"Running cell {event.cell + 1} {event.title or ''}".strip()
        elif isinstance(event, Chunk) and (text := event.text[-200:].strip()):
            self.line = text.rpartition("\n")[2]


def server_for(
    transport: Transport, tools_of: Callable[[Context], AsyncTools], warm_up: WarmUp
) -> Server[Any]:
    """The MCP server. `tools_of` gives the tools of the client that a request comes from."""

    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        with answering():
            definitions = await tools_of(context).definitions()
        for each in definitions:
            each["annotations"] = {"read_only_hint": TOOLS[each["name"]].is_read_only}
        return types.ListToolsResult(tools=[types.Tool(**each) for each in definitions])

    async def dispatch(
        tools: AsyncTools, call: types.CallToolRequestParams, status: Status | None
    ) -> ToolResult:
        audit.front_door.set("mcp")
        arguments = call.arguments or {}
        starts_kernel = call.name == "session" and arguments.get("action") in ("checkpoint", "fork")
        try:
            if starts_kernel or call.name in ("python", "bash", "notebook_run"):
                await warm_up.wait()
        except CellblockError as error:
            # Where the `local` backend has no usable Python, bash needs no gateway.
            if not (call.name == "bash" and isinstance(error, GatewayError)):
                return ToolResult(f"Error: {error}", is_error=True)
        return await tools.call(call.name, arguments, status.take if status else None)

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        status = Status() if (context.meta or {}).get("progress_token") is not None else None
        # The SDK cancels a handler at every await. In a task of its own the call is cancelled
        # once, and so can stop its code.
        task = asyncio.create_task(dispatch(tools_of(context), call, status))
        ends = [task, context.request.scope[HUNG_UP]] if context.request else [task]
        began, pause = time.monotonic(), PROGRESS_SECONDS if status else None
        try:
            while not (await asyncio.wait(ends, timeout=pause, return_when=FIRST_COMPLETED))[0]:
                assert status
                await context.session.report_progress(time.monotonic() - began, None, status.line)
        finally:
            if task.cancel():
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])
        return render(
            ToolResult("Cancelled.", is_error=True) if task.cancelled() else task.result()
        )

    resources = Resources(transport)
    return Server(
        "cellblock",
        version=version("cellblock"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=resources.list,
        on_list_resource_templates=resources.templates,
        on_read_resource=resources.read,
        # No argument travels in a header. Without this, the SDK lists the tools for each call.
        get_tool_input_schema=lambda _: None,
    )

"""`exec`: one command on one WebSocket, with its streams as they are."""

import asyncio
from contextlib import suppress
from typing import Any, override

import orjson
from tornado import web
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from cellblock_gateway import protocol
from cellblock_gateway.protocol import Cause, Command, ExecRequest
from cellblock_gateway.server.commands import Process, new_scratch_id
from cellblock_gateway.server.handlers import Handler

_RUNNING: dict[str, Process] = {}


class ExecHandler(Handler, WebSocketHandler):
    """Tornado reads no further message while `on_message` waits, and so a command that does not
    read its input slows the sender. That is also why a kill has a route of its own."""

    _process: Process | None = None

    @web.authenticated
    @override
    async def get(self) -> None:  # type: ignore[override]
        await super().get()

    @override
    async def on_message(self, message: str | bytes) -> None:
        if not self._process:
            fields = orjson.loads(message)
            request = ExecRequest(**fields | {"command": Command(**fields["command"])})
            commands = self.kernels.commands
            self._process = await commands.spawn(request.command, new_scratch_id(), streams=2)
            if not self.ws_connection:  # It closed meanwhile.
                self._process.stop(Cause.KILLED)
            self._following = asyncio.create_task(self._follow(request, self._process))
        elif isinstance(message, bytes) and message:
            await self._process.write(message)
        else:
            await self._process.close_stdin()

    @override
    def on_close(self) -> None:
        if self._process:
            self._process.stop(Cause.KILLED)

    async def _follow(self, request: ExecRequest, process: Process) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.call_later(request.seconds, process.stop, Cause.TIMEOUT)
        _RUNNING[request.id] = process
        with self.kernels.keeping_awake():
            await asyncio.gather(
                self._relay(process, 0, protocol.STDOUT), self._relay(process, 1, protocol.STDERR)
            )
            ending = await process.wait()
        deadline.cancel()
        del _RUNNING[request.id]
        await self._send(protocol.ENDING + orjson.dumps(ending))
        await process.close_pipes()
        process.release()

    async def _relay(self, process: Process, stream: int, kind: bytes) -> None:
        async for block in process.read(stream):
            await self._send(kind + block)

    async def _send(self, message: bytes) -> None:
        with suppress(WebSocketClosedError):
            await self.write_message(message, binary=True)


class KillHandler(Handler):
    """Stops an `exec` by another route than its WebSocket, which its input may have blocked."""

    @web.authenticated
    async def delete(self, exec_id: str) -> None:
        """Kill the command. Answers 404 if it is not running."""
        if exec_id not in _RUNNING:
            raise web.HTTPError(404)
        _RUNNING[exec_id].stop(Cause.KILLED)
        await self.finish({})


ROUTES: list[Any] = [
    (r"/api/cellblock/exec", ExecHandler),
    (r"/api/cellblock/exec/(\w+)", KillHandler),
]

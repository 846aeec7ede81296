"""Starting and stopping the server."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cellblock import audit
from cellblock.controller import Controller
from cellblock.errors import CellblockError, InvalidRequest, InvalidSetting
from cellblock.frontends import wire
from cellblock.frontends.http.gate import Gate
from cellblock.frontends.http.metrics import Metrics
from cellblock.frontends.http.routes import Routes, no_such_route
from cellblock.frontends.mcp import http_app
from cellblock.frontends.token import server_token
from cellblock.models.base import Nothing
from cellblock.models.operations import WARM_UP
from cellblock.settings import Settings
from cellblock.trace import say

MAX_HEAD_BYTES = 128 << 10
FINISH_SECONDS = 5  # On a stop, for calls to end by themselves.
ANSWER_SECONDS = 7  # After that, for them to be interrupted and answered.


def serve(settings: Settings, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM. Port 0 is any free one."""
    with _listen(host, port) as listener:
        uvloop.run(_serve(settings, host, listener))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        raise InvalidSetting(
            f"Cannot listen on {host} port {port}: {os.strerror(number) if number > 0 else error}. "
            "Choose another --port or --host, or stop what is listening there."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


async def _serve(settings: Settings, host: str, listener: socket.socket) -> None:
    controller = Controller(settings)
    audit.front_door.set("http")
    warming = None if settings.skip_check else asyncio.create_task(_warm_up(controller))
    try:
        async with http_app(controller, settings) as mcp:
            config = uvicorn.Config(
                _app(controller, host, mcp),
                http=Connection,
                ws="none",
                lifespan="off",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,  # Longer than a client's or a proxy's, so they close first.
                timeout_graceful_shutdown=FINISH_SECONDS + ANSWER_SECONDS,
            )
            gc.freeze()
            place = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            server = Server(config, controller)
            with server.stopping_on_signals():
                say(f"serving {settings.workspace} at http://{place}")
                await server.serve([listener])
    finally:
        if warming and warming.cancel():
            await asyncio.wait([warming])
        await controller.close()


def _app(controller: Controller, host: str, mcp: ASGIApp) -> FastAPI:
    settings, metrics = controller.settings, Metrics()
    endpoints = Routes(controller, metrics).endpoints
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += [*starmap(Route, endpoints.items()), Route("/mcp", Mcp(mcp))]
    app.router.default = no_such_route
    hosts = [host, *settings.server_hosts]
    app.add_middleware(Gate, server_token(settings), hosts, controller.audit, metrics)
    return app


async def _warm_up(controller: Controller) -> None:
    try:
        await controller.perform(WARM_UP, Nothing())
    except CellblockError as error:
        say(f"files and notebooks are served, but no code can run yet: {error}")


class Mcp:
    """A class, since Starlette takes a function for a handler of requests and not for an app."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["operation"] = "mcp"
        await self._app(scope, receive, send)


class Connection(HttpToolsProtocol):
    """uvicorn puts no limit on a request's head, and answers a broken one in plain text."""

    _head_bytes: int | None = 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def shutdown(self) -> None:
        """An MCP client never ends its GET, so a stop cannot wait for that."""
        super().shutdown()
        if self.cycle and (self.cycle.scope["method"], self.cycle.scope["path"]) == ("GET", "/mcp"):
            self.transport.close()

    def send_400_response(self, msg: str) -> None:
        body = wire.Failure.of(InvalidRequest(msg), None).model_dump_json().encode()
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, controller: Controller) -> None:
        super().__init__(config)
        self._controller = controller

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """uvicorn raises the signal again when it has stopped, which would skip our clean-up."""
        stops = signal.SIGINT, signal.SIGTERM
        before = [signal.signal(stop, self.handle_exit) for stop in stops]
        try:
            yield
        finally:
            for stop, handler in zip(stops, before, strict=True):
                signal.signal(stop, handler)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=FINISH_SECONDS)
        await self._controller.close()
        await draining

"""Starting and stopping the server."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
import uvloop
from starlette.types import ASGIApp
from typing_extensions import override

from cellblock import audit, log
from cellblock.client.token import server_token
from cellblock.controller import Controller
from cellblock.errors import CellblockError, InvalidSetting
from cellblock.frontends.http.connection import Connection
from cellblock.frontends.http.gate import Gate
from cellblock.frontends.http.metrics import Metrics
from cellblock.frontends.http.routes import Routes
from cellblock.frontends.mcp import http_app
from cellblock.models.base import Nothing
from cellblock.models.operations import WARM_UP
from cellblock.settings import Settings

logger = logging.getLogger(__name__)

FINISH_SECONDS = 5  # On a stop, for calls to end by themselves.
ANSWER_SECONDS = 7  # After that, for them to be interrupted and answered.


def serve(settings: Settings, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM. Port 0 is any free one."""
    log.configure(settings)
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
    metrics = Metrics()
    controller = Controller(settings, on_result=metrics.count_call)
    audit.front_door.set("http")
    warming = None if settings.skip_check else asyncio.create_task(_warm_up(controller))
    try:
        async with http_app(controller, settings) as mcp:
            config = uvicorn.Config(
                _app(controller, metrics, host, mcp),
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
                logger.info("serving %s at http://%s", settings.workspace, place)
                await server.serve([listener])
    finally:
        if warming and warming.cancel():
            await asyncio.wait([warming])
        await controller.close()


def _app(controller: Controller, metrics: Metrics, host: str, mcp: ASGIApp) -> ASGIApp:
    settings = controller.settings
    router = Routes(controller, metrics, mcp).router
    hosts = [host, *settings.server_hosts]
    return Gate(router, server_token(settings), hosts, controller.audit, metrics)


async def _warm_up(controller: Controller) -> None:
    try:
        await controller.perform(WARM_UP, Nothing())
    except CellblockError as error:
        logger.warning("files and notebooks are served, but no code can run yet: %s", error)


class Server(uvicorn.Server):
    """On a stop, it interrupts the calls that do not end by themselves, and answers them."""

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

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=FINISH_SECONDS)
        await self._controller.close()
        await draining

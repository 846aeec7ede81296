"""Kernel Gateway on a Unix socket, with our kernels behind its usual API."""

import asyncio
import gc
import hashlib
import hmac
import math
import os
import secrets
import socket
import time
from dataclasses import asdict
from typing import Any, override

import uvloop
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_server.auth.identity import User
from kernel_gateway.auth.identity import GatewayIdentityProvider
from kernel_gateway.gatewayapp import KernelGatewayApp
from tornado import httpserver, netutil, web

from cellblock_gateway import protocol, volume
from cellblock_gateway.server import execs, handlers, job_handlers
from cellblock_gateway.server.commands import CommandServerClient
from cellblock_gateway.server.connection import Connection
from cellblock_gateway.server.forks import ForkServerClient
from cellblock_gateway.server.kernels import Kernels
from cellblock_gateway.server.link import Link
from cellblock_gateway.system import linux

SOCKET = "/run/cellblock/socket/gateway.sock"
INSTANCE = secrets.token_hex(8)
PATROL_SECONDS = 0.25


class TokenDigest(GatewayIdentityProvider):
    """Only the token's digest is kept, so the token cannot leak from here.

    Whoever starts the container gives the digest. Compose cannot, and there the first token to be
    shown is the one: only the controller can reach the socket, and no code has run by then.
    """

    digest = os.environ.get("CELLBLOCK_CONTROLLER_DIGEST", "")

    @property
    @override
    def auth_enabled(self) -> bool:
        return True

    @override
    def get_user(self, handler: web.RequestHandler) -> User | None:
        token = handler.request.headers.get("Authorization", "").removeprefix("token ")
        if not token:
            return None
        shown = hashlib.sha256(token.encode()).hexdigest()
        self.digest = self.digest or shown
        return User("controller") if hmac.compare_digest(shown, self.digest) else None


class KernelSpecs(KernelSpecManager):
    """The one kernel's metadata tells a controller what this gateway can do."""

    @override
    def get_all_specs(self) -> dict[str, Any]:
        kernels = Gateway.instance().kernel_manager
        about = protocol.About(
            instance=INSTANCE,
            capabilities=list(protocol.Capability),
            landlock=linux.landlock_abi(),
            is_in_use=kernels.is_in_use or kernels.commands.has_processes,
        )
        spec = {"display_name": "Python 3", "language": "python", "argv": []}
        spec_with_metadata = spec | {"metadata": {protocol.METADATA_KEY: asdict(about)}}
        return {"python3": {"name": "python3", "spec": spec_with_metadata, "resources": {}}}


class Gateway(KernelGatewayApp):
    """Kernel Gateway's application, with our routes added and a Unix socket for its port."""

    kernel_manager: Kernels

    @override
    def init_webapp(self) -> None:
        super().init_webapp()
        self.web_app.add_handlers(".*", [*handlers.ROUTES, *execs.ROUTES, *job_handlers.ROUTES])

    @override
    def init_http_server(self) -> None:
        # An engine in a VM cannot share a socket with the host, and is given another place for it.
        path = os.environ.get("CELLBLOCK_SOCKET", SOCKET)
        self.http_server = httpserver.HTTPServer(self.web_app)
        self.http_server.add_socket(netutil.bind_unix_socket(path, mode=0o666, backlog=1024))

    def init_signal(self) -> None:
        """A signal ends this process, and with it the container. There is nothing to save."""


async def serve(
    fork_server: socket.socket, command_server: socket.socket, keeper: socket.socket
) -> None:
    app = Gateway.instance(
        kernel_manager_class=Kernels,
        kernel_spec_manager_class=KernelSpecs,
        kernel_websocket_connection_class=Connection,
        identity_provider_class=TokenDigest,
        ws_ping_interval=0,  # A Unix socket says by itself when its other end is gone.
        log_level="WARN",
    )
    app.initialize(["--JupyterWebsocketPersonality.list_kernels=True"])
    app.kernel_manager.server = ForkServerClient(fork_server)
    app.kernel_manager.commands = CommandServerClient(
        Link(command_server), app.kernel_manager.server
    )
    volume.link_to(keeper)
    gc.freeze()
    gc.enable()
    print("The gateway is ready.", flush=True)
    await patrol(app.kernel_manager, float(os.environ.get("CELLBLOCK_IDLE_EXIT", math.inf)))


async def patrol(kernels: Kernels, idle_exit: float) -> None:
    """Returns when the gateway should end."""
    while kernels.is_in_use or time.monotonic() < kernels.last_ended + idle_exit:
        await asyncio.sleep(PATROL_SECONDS)
        await kernels.enforce_leases()


def main(fork_server: socket.socket, command_server: socket.socket, keeper: socket.socket) -> None:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(serve(fork_server, command_server, keeper))

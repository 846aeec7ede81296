"""Reaches a gateway whose socket cannot leave its container, through `docker exec`."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from cellblock.backends.spec import GATEWAY_UID
from cellblock.errors import InvalidSetting
from cellblock.settings import Settings

SOCKET_INSIDE = "/private/gateway/gateway.sock"  # In the gateway's home, which is 0700.


def is_needed(settings: Settings, engine_info: dict[str, Any]) -> bool:
    """A socket in a bind mount works only between processes on one Linux kernel."""
    if settings.gateway_route != "auto":
        return settings.gateway_route == "exec"
    return (
        settings.runtime not in (None, "runc", "crun")
        or engine_info["KernelVersion"] != os.uname().release
        or "Docker Desktop" in engine_info["OperatingSystem"]  # Under WSL, the release is the same.
    )


def docker_command() -> str:
    if not (path := shutil.which("docker")):
        raise InvalidSetting(
            "This gateway is reached through `docker exec` (the `gateway_route` setting), and the "
            "docker command is not on PATH. Install Docker's command-line client."
        )
    return path


class Tunnel:
    """A private socket. Each connection to it becomes the stdio of a socat in the container."""

    def __init__(self, container: str) -> None:
        self.container = container
        self._command = [docker_command(), "exec", "-i", "-u", str(GATEWAY_UID), container]
        self._command += ["socat", "-b", "65536", "-", f"UNIX-CONNECT:{SOCKET_INSIDE}"]
        self._carriers: list[subprocess.Popen[bytes]] = []
        folder = tempfile.mkdtemp(prefix="cellblock-")
        self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.url = f"unix://{folder}/gateway.sock"
        self._listener = socket.create_server(
            self.url.removeprefix("unix://"), family=socket.AF_UNIX, backlog=128
        )
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener, self._carry)

    def close(self) -> None:
        """Remove the socket, and cut the connections that go through it."""
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        self._remove_folder()
        for carrier in self._carriers:
            carrier.kill()
            carrier.wait()

    def _carry(self) -> None:
        self._carriers = [carrier for carrier in self._carriers if carrier.poll() is None]
        # After a failure, the client finds its connection closed, and reports that.
        with suppress(OSError), self._listener.accept()[0] as client:
            client.setblocking(True)
            carrier = subprocess.Popen(
                self._command,
                stdin=client.fileno(),
                stdout=client.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C must not cut the line that carries the interrupt.
            )
            self._carriers.append(carrier)

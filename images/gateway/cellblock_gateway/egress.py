"""The way to the proxy, whose container offers only Unix sockets. Code cannot reach those."""

import os
import socket
import sys
import time
from contextlib import suppress

SOCKETS = "/run/cellblock/egress"
PROXY_PORT = 3128
PROXY_START_SECONDS = 30
ANSWER_SECONDS = 2


def proxy_variables() -> dict[str, str]:
    """What tells HTTP clients to use the relay."""
    url = f"http://127.0.0.1:{PROXY_PORT}"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,::1"}
    return variables | {name.upper(): value for name, value in variables.items()}


def run_relay() -> None:
    """Clients want a proxy on a port, so this carries that port to the proxy's socket."""
    if path := os.environ.get("CELLBLOCK_LIVENESS_SOCKET"):
        _hold_open(path)
    port = f"TCP-LISTEN:{PROXY_PORT},bind=127.0.0.1,reuseaddr,nodelay,backlog=128"
    port += ",fork,max-children=128"
    proxy = f"UNIX-CONNECT:{SOCKETS}/proxy.sock,retry=100,interval=0.05"
    while True:  # socat ends when it cannot fork, and that must not end the container.
        with suppress(OSError):
            os.spawnlp(os.P_WAIT, "socat", "socat", "-lf", "/dev/null", "-t", "60", port, proxy)
        time.sleep(0.2)


async def take_refused_hosts() -> list[str]:
    """The proxy forgets what it has told. One that is not running has nothing to tell."""
    import asyncio  # Not in the supervisor, whose every import delays the container's start.

    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(f"{SOCKETS}/refusals.sock")
            try:
                return (await reader.read()).decode(errors="replace").split()
            finally:
                writer.close()
    except OSError:
        return []


def _hold_open(path: str) -> None:
    """The proxy ends when this connection does, however this container ends."""
    connection, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + PROXY_START_SECONDS
    while connection.connect_ex(path):
        if time.monotonic() > deadline:
            sys.exit("The proxy for `allow_hosts` did not start.")
        time.sleep(0.02)
    connection.detach()

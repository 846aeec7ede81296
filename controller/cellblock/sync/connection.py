"""Opens a line to the keeper, through the gateway's socket."""

import json
import socket
import struct
from functools import cache
from importlib import resources

from cellblock.injected import volume
from cellblock.injected.volume.wire import Broken

ROUTE = "/api/cellblock/volume"
CONNECT_SECONDS = 10
MAX_ANSWER_BYTES = 4096


def connect(path: str, token: str | None) -> socket.socket:
    """The gateway checks the token, and then hands its end of the connection to the keeper."""
    request = (
        f"GET {ROUTE} HTTP/1.1\r\nHost: localhost\r\nAuthorization: token {token}\r\n"
        "Connection: Upgrade\r\nUpgrade: cellblock-volume\r\n\r\n"
    )
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(CONNECT_SECONDS)
        connection.connect(path)
        connection.sendall(request.encode())
        answer = b""
        while b"\r\n\r\n" not in answer and len(answer) < MAX_ANSWER_BYTES:
            data = connection.recv(MAX_ANSWER_BYTES)
            if not data:
                break
            answer += data
        if not answer.startswith(b"HTTP/1.1 101 "):
            raise Broken(f"the gateway answered {answer[9:12].decode('latin-1')!a} to {ROUTE}")
        connection.sendall(_program())
    except OSError as error:
        connection.close()
        raise Broken(error.strerror or "the gateway did not answer in time") from None
    except BaseException:
        connection.close()
        raise
    return connection


@cache
def _program() -> bytes:
    folder = resources.files(volume)
    sources = {
        f"{volume.__name__}.{name}": (folder / f"{name}.py").read_text(encoding="utf-8")
        for name in volume.MODULES
    }
    data = json.dumps(sources).encode()
    return struct.pack("<I", len(data)) + data

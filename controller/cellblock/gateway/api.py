"""A gateway's REST API and the way to its WebSockets."""

import errno
import json
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.typing import Subprotocol

from cellblock.errors import Busy, Conflict, GatewayError
from cellblock.kernel import wire
from cellblock.kernel.connection import Connection
from cellblock.sanitiser import sanitise

REQUEST_SECONDS = 10
MAX_MESSAGE_BYTES = 129 << 20
MAX_SOCKET_PATH = 100
MAX_REASON_CHARACTERS = 2000


class Unreachable(GatewayError):
    """Nothing answered."""


class Unresponsive(Unreachable):
    """Something is listening, and did not answer in time."""


class KernelGone(GatewayError):
    """The gateway answered, and does not have that kernel."""


class JobGone(GatewayError):
    """The gateway answered, and does not have that job."""


class OutOfDescriptors(GatewayError):
    """This process or the gateway has too many open files."""

    @staticmethod
    def is_cause_of(report: str) -> bool:
        """A stock gateway, and httpx, tell of it only in the C library's own words."""
        return os.strerror(errno.EMFILE) in report


class Api:
    """Its methods raise `GatewayError`, or `Conflict` for what the gateway refuses to do."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url, self.token = url, token
        self._headers = {"Authorization": f"token {token}"} if token else {}
        self._folder: int | None = None
        self._is_closed = False
        self.is_silent = False  # Whether the latest request to end was one that timed out.
        parts = urlsplit(url)
        self.socket = (
            self._short(Path(url.removeprefix("unix://"))) if parts.scheme == "unix" else None
        )
        self._base = "http://localhost" if self.socket else url
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        # A bare transport has no proxy variables, cookies or redirects to get in the way.
        self._http = httpx.AsyncHTTPTransport(
            uds=self.socket, verify=self._tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )

    def is_for(self, url: str, token: str | None) -> bool:
        """Whether this object can go on being used for that address and token."""
        return (url, token) == (self.url, self.token)

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        seconds: float = REQUEST_SECONDS,
        shape: type = dict,
    ) -> Any:
        """The answer's JSON, which must be of this `shape`."""
        async with self.streaming(method, path, body, seconds) as blocks:
            content = b"".join([block async for block in blocks])
        try:
            return shape(json.loads(content) if content else ())
        except (TypeError, ValueError):
            raise self.misfit() from None

    @asynccontextmanager
    async def streaming(
        self, method: str, path: str, body: Any = None, seconds: float = REQUEST_SECONDS
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The answer's body as it comes. `seconds` bounds each wait, and not the whole."""
        if self._is_closed:  # httpx would open a connection that nobody is left to close.
            raise Unreachable(f"The gateway at {self.url} has been replaced.")
        request = httpx.Request(
            method,
            self._base + path,
            headers=self._headers,
            content=body if isinstance(body, bytes) else None,
            json=None if isinstance(body, bytes) else body,
            extensions={"timeout": httpx.Timeout(seconds).as_dict()},
        )
        try:
            async with aclosing(await self._http.handle_async_request(request)) as response:
                self.is_silent = False
                if not response.is_success:
                    await response.aread()
                    raise self._rejected(response.status_code, response.text, path)
                yield response.aiter_bytes()
        except (httpx.TransportError, OSError) as error:
            raise self._unreachable(error) from None

    def misfit(self) -> GatewayError:
        """The error to raise for an answer that has the wrong shape."""
        return GatewayError(f"{self.url} does not answer like a Jupyter gateway.")

    async def connect(self, kernel_id: str, seconds: float) -> Connection:
        """A connection to a kernel's channels."""
        client = wire.new_id()
        path = f"/api/kernels/{kernel_id}/channels?session_id={client}"
        socket = await self.open_socket(path, seconds, wire.SUBPROTOCOL)
        if socket.subprotocol != wire.SUBPROTOCOL:
            await socket.close()
            raise GatewayError(
                f"The gateway at {self.url} does not speak {wire.SUBPROTOCOL}. "
                "Use Kernel Gateway 3 or Jupyter Server 2, or newer."
            )
        return Connection(socket, client)

    async def open_socket(
        self, path: str, seconds: float, subprotocol: str | None = None
    ) -> ClientConnection:
        """A WebSocket."""
        route: dict[str, Any] = {"unix": True, "path": self.socket} if self.socket else {}
        try:
            return await connect(
                f"ws{self._base.removeprefix('http')}{path}",
                additional_headers=self._headers,
                subprotocols=[Subprotocol(subprotocol)] if subprotocol else None,
                compression=None,
                proxy=None,
                ssl=self._tls,
                open_timeout=seconds,
                ping_interval=None,  # The heartbeat does this, and is not fooled by back-pressure.
                max_size=MAX_MESSAGE_BYTES,
                max_queue=8,
                # A send must not wait for a gateway that is paused: no deadline is running yet.
                write_limit=MAX_MESSAGE_BYTES,
                **route,
            )
        except InvalidStatus as error:
            raise self._rejected(error.response.status_code, "", path) from None
        except (OSError, WebSocketException) as error:
            raise self._unreachable(error) from None

    async def close(self) -> None:
        """Close the REST connections, and refuse later requests. WebSockets stay open."""
        self._is_closed = True
        await self._http.aclose()
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None

    def _short(self, socket: Path) -> str:
        """A socket's address ends near 107 bytes, however deep CELLBLOCK_HOME is."""
        if len(bytes(socket)) <= MAX_SOCKET_PATH or not socket.parent.is_dir():
            return str(socket)
        self._folder = os.open(socket.parent, os.O_RDONLY)
        return f"/proc/self/fd/{self._folder}/{socket.name}"

    def _unreachable(self, error: BaseException) -> GatewayError:
        timed_out = isinstance(error, httpx.TimeoutException | TimeoutError)
        while cause := error.__cause__ or error.__context__:  # httpx's own words are vague.
            error = cause
        reason = "it did not answer in time" if timed_out else str(error) or "the connection broke"
        kind: type[GatewayError] = Unresponsive if timed_out else Unreachable
        if OutOfDescriptors.is_cause_of(reason):
            kind = OutOfDescriptors
        self.is_silent = timed_out
        return kind(f"Cannot reach the gateway at {self.url}: {reason}.")

    def _rejected(self, status: int, body: str, path: str) -> Exception:
        reason = _message_in(body)
        if status in (401, 403) and "Resource Limit" not in body:
            return GatewayError(
                f"The gateway at {self.url} refused the token ({status}). "
                "Set PI_PYTHON_GATEWAY_TOKEN, or gateway_token, to that gateway's token."
            )
        if status == 404 and "/kernels/" in path:
            return KernelGone(f"The gateway at {self.url} no longer has this kernel.")
        if status == 404 and "/jobs/" in path:
            return JobGone(f"The gateway at {self.url} does not have this job.")
        if status == 429:
            return Busy(f"The gateway at {self.url} is too busy.")
        if status == 409:
            return Conflict(reason)
        if OutOfDescriptors.is_cause_of(body):
            return OutOfDescriptors(f"The gateway at {self.url} failed: Too many open files.")
        return GatewayError(
            f"The gateway at {self.url} answered {status} to {path}. {reason}".strip()
        )


def _message_in(body: str) -> str:
    """The reason in an error's JSON, or nothing if the body is anything else."""
    try:
        message = json.loads(body)["message"]
    except (LookupError, RecursionError, TypeError, ValueError):
        return ""
    return sanitise(message[:MAX_REASON_CHARACTERS]) if isinstance(message, str) else ""

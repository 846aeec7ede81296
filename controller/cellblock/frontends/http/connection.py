"""One client's connection, for what happens on it outside any request."""

import asyncio
import resource
from typing import ClassVar

from typing_extensions import override
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cellblock.client import wire
from cellblock.errors import InvalidRequest

MAX_HEAD_BYTES = 128 << 10
STRANGER_SECONDS = 10.0
MAX_STRANGERS = 1024
# In a request's scope: the function to call once the request has shown the token.
ON_AUTHORISED = "cellblock.on_authorised"


class Connection(HttpToolsProtocol):
    """A connection is a stranger until one of its requests has the token.

    Strangers are closed after a while, and the oldest at once when there are too many, so that they
    cannot use up the descriptors. uvicorn itself would wait for ever for a first request, puts no
    limit on a request's head, and answers a broken one in plain text.
    """

    # Oldest first, each with its timer. Descriptors are the process's, so this is too.
    _strangers: ClassVar[dict["Connection", asyncio.TimerHandle]] = {}
    _head_bytes: int | None = 0

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._strangers[self] = self.loop.call_later(STRANGER_SECONDS, self._turn_away)
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._strangers) > min(MAX_STRANGERS, descriptors // 4):
            next(iter(self._strangers))._turn_away()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timing()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES >> 10} KiB.")

    @override
    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()
        self.scope[ON_AUTHORISED] = self._stop_timing  # type: ignore[literal-required]

    @override
    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def shutdown(self) -> None:
        """An MCP client never ends its GET, so a stop cannot wait for that."""
        super().shutdown()
        if self.cycle and (self.cycle.scope["method"], self.cycle.scope["path"]) == ("GET", "/mcp"):
            self.transport.close()

    @override
    def send_400_response(self, msg: str) -> None:
        body = wire.Failure.of(InvalidRequest(msg), None).model_dump_json().encode()
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()

    def _turn_away(self) -> None:
        self._stop_timing()
        self.transport.abort()  # `close` would wait for a client that does not read.

    def _stop_timing(self) -> None:
        if timer := self._strangers.pop(self, None):
            timer.cancel()

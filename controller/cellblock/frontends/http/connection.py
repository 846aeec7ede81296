"""One client's connection, for what happens on it outside any request."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cellblock.client import wire
from cellblock.errors import InvalidRequest

MAX_HEAD_BYTES = 128 << 10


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

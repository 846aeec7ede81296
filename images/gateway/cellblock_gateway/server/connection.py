"""A client's WebSocket, in Jupyter's binary protocol."""

import asyncio
import struct
from contextlib import suppress
from typing import Any, override

import orjson
from jupyter_server.services.kernels.connection.base import (
    BaseKernelWebsocketConnection,
    deserialize_msg_from_ws_v1,
    serialize_msg_to_ws_v1,
)
from tornado.iostream import StreamClosedError

from cellblock_gateway.server.kernel import KernelHandle
from cellblock_gateway.server.relay import Message, publication


class Connection(BaseKernelWebsocketConnection):
    """Passes on shell requests and interrupts. Whatever else a client sends is dropped."""

    @property
    def kernel(self) -> KernelHandle:
        """The one that this connection was opened to, which Jupyter calls its parent."""
        assert isinstance(self.parent, KernelHandle)
        return self.parent

    @override
    async def connect(self) -> None:
        self.kernel.admit(self)

    @override
    def disconnect(self) -> None:  # type: ignore[override]
        self.kernel.release(self)

    def hang_up(self) -> None:
        """Close the WebSocket, as when the kernel's process has been replaced."""
        self.websocket_handler.close()

    @override
    def handle_incoming_message(self, incoming_msg: Any) -> None:
        channel, parts = deserialize_msg_from_ws_v1(incoming_msg)
        if channel == "shell":
            self.kernel.submit(self, parts[:4])
        elif channel == "control" and orjson.loads(parts[0])["msg_type"] == "interrupt_request":
            self._interrupting = asyncio.create_task(self._interrupt(parts[0]))

    async def _interrupt(self, request_header: bytes) -> None:
        await self.kernel.interrupt()
        _, reply = publication("interrupt_reply", {"status": "ok"}, request_header)
        await self.write([("control", reply)])

    async def write(self, messages: list[Message]) -> None:
        """Returns once the socket has taken it all, which is what slows a kernel that prints."""
        if not (connection := self.websocket_handler.ws_connection) or connection.is_closing():
            return
        # `write_message` would spend a task and a system call on each message.
        pieces = []
        for channel, parts in messages:
            payload = serialize_msg_to_ws_v1(parts, channel)
            pieces += [_binary_frame_header(len(payload)), payload]
        with suppress(StreamClosedError):
            await connection.stream.write(b"".join(pieces))  # type: ignore[union-attr]


def _binary_frame_header(size: int) -> bytes:
    if size < 126:
        return struct.pack("!BB", 0x82, size)
    return (
        struct.pack("!BBH", 0x82, 126, size)
        if size < 1 << 16
        else struct.pack("!BBQ", 0x82, 127, size)
    )

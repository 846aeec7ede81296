"""A kernel's WebSocket. It is always being read, so pings are answered and a death is seen."""

import asyncio
from collections import deque
from contextlib import suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from cellblock import log
from cellblock.kernel import wire
from cellblock.kernel.execution import cause_of_death

# Past this much that nobody has taken, reading pauses, and in the end so does the kernel.
INBOX_BYTES = 2 << 20


class Connection:
    """A task of its own reads messages into an inbox, from which one caller takes them.

    `death` is the cause, as soon as the kernel's death has been read, even if nobody is receiving.
    """

    def __init__(self, socket: ClientConnection, client: str) -> None:
        self.death: str | None = None
        self.is_closed = False
        self._socket, self._client = socket, client
        self._inbox: deque[tuple[wire.Message, int]] = deque()
        self._held = 0
        self._has_mail, self._has_room = asyncio.Event(), asyncio.Event()
        self._reader = asyncio.create_task(self._read())

    @property
    def is_usable(self) -> bool:
        """Whether it is open, and nothing has been heard of the kernel's death."""
        return not self.is_closed and self.death is None

    async def send(self, request: wire.Request, request_id: str = "") -> None:
        """A failure shows as the end of `receive`."""
        frame = wire.encode(request, request_id or wire.new_id(), self._client)
        log.message("send", request.kind, len(frame))
        with suppress(ConnectionClosed):
            await self._socket.send(frame)

    async def receive(self) -> wire.Message | None:
        """The next message, or None once the connection has closed."""
        while not self._inbox:
            if self.is_closed:
                return None
            self._has_mail.clear()
            await self._has_mail.wait()
        message, size = self._inbox.popleft()
        self._held -= size
        self._has_room.set()
        return message

    def close(self) -> None:
        """No closing handshake: it would wait behind output that nobody wants."""
        self._reader.cancel()
        self._socket.transport.abort()
        self.is_closed = True
        self._has_mail.set()

    async def _read(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                frame = await self._socket.recv(decode=False)
                message = wire.decode(frame)
                log.message("receive", message.kind, len(frame))
                self.death = self.death or cause_of_death(message)
                self._inbox.append((message, len(frame)))
                self._held += len(frame)
                self._has_mail.set()
                while self._held > INBOX_BYTES:
                    self._has_room.clear()
                    await self._has_room.wait()
        self.is_closed = True
        self._has_mail.set()

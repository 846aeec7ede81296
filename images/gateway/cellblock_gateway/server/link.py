"""The gateway's end of a channel: it never blocks, and accepts no descriptors."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Sequence

from cellblock_gateway.channel import Channel, attached, pack


def settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Link(Channel):
    """What cannot be sent at once is queued, and goes when the event loop finds room for it."""

    descriptor_room = 0

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        sock.setblocking(False)
        self._loop = asyncio.get_event_loop()
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._is_backed_up = False

    def send(self, parts: Sequence[bytes], descriptors: Sequence[int] = ()) -> None:
        """Queue a packet. Its descriptors are closed once they have gone, or cannot go."""
        self._unsent.append((memoryview(pack(parts)), descriptors))
        self._write()

    async def arrival(self) -> list[bytes]:
        """Wait for the next packet. Raises `EOFError`. Only one task may wait at a time."""
        while (packet := self.poll()) is None:
            readable = self._loop.create_future()
            self._loop.add_reader(self.socket.fileno(), settle, readable)
            try:
                await readable
            finally:
                self._loop.remove_reader(self.socket.fileno())
        return packet

    def close(self) -> None:
        """Close the socket, and drop what is still queued, with its descriptors."""
        self._wait_for_room(False)
        self.socket.close()
        self._write()

    def _write(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                sent = self.socket.sendmsg([data], attached(descriptors))
            except BlockingIOError:
                break
            except OSError:
                sent = len(data)  # The other end is gone, which whoever reads will report.
            for descriptor in descriptors:
                os.close(descriptor)
            self._unsent.popleft()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], ()))
        self._wait_for_room(bool(self._unsent))

    def _wait_for_room(self, wait: bool) -> None:
        if wait and not self._is_backed_up:
            self._loop.add_writer(self.socket.fileno(), self._write)
        elif self._is_backed_up and not wait:
            self._loop.remove_writer(self.socket.fileno())
        self._is_backed_up = wait

"""Packets on a Unix socket. A packet is a list of byte strings, and may carry descriptors."""

import array
import itertools
import select
import socket
import struct
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

MAX_PACKET = 128 << 20
MAX_PARTS = 64

_HEAD = struct.Struct("<II")  # The bytes that follow, and the number of parts.
_numbers = itertools.count()


def pack(parts: Sequence[bytes]) -> bytes:
    sizes = struct.pack(f"<{len(parts)}I", *map(len, parts))
    return b"".join([_HEAD.pack(len(sizes) + sum(map(len, parts)), len(parts)), sizes, *parts])


def header(kind: str, sender: str) -> dict[str, Any]:
    """Of a Jupyter message, whose four parts are what most packets carry."""
    return {
        "msg_id": f"{sender}_{next(_numbers)}",
        "msg_type": kind,
        "username": "sandbox",
        "session": sender,
        "date": datetime.now(UTC),
        "version": "5.3",
    }


def start_mark(marker: bytes) -> bytes:
    """What a kernel with this marker writes to its standard output's pipe as it begins a cell."""
    return marker[:1] + marker[:0:-1]


def attached(descriptors: Sequence[int]) -> list[tuple[int, int, bytes]]:
    rights = array.array("i", descriptors).tobytes()
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []


class Channel:
    """One end of a socket pair. Reading raises EOFError when the other end is gone or garbled."""

    descriptor_room = socket.CMSG_SPACE(16)

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffer = bytearray()
        self._descriptors: list[int] = []

    def send(self, parts: Sequence[bytes]) -> None:
        """Send one packet, and block until all of it has gone."""
        self.socket.sendall(pack(parts))

    def send_json(self, **fields: Any) -> None:
        """Send a packet whose one part is a JSON object with these fields."""
        self.send([orjson.dumps(fields)])

    def poll(self) -> list[bytes] | None:
        """The next packet, if all of it has come."""
        while (packet := self._take()) is None:
            try:
                data, extras, _, _ = self.socket.recvmsg(
                    1 << 16, self.descriptor_room, socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return None
            except OSError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            self._buffer += data
            for _, _, rights in extras:
                self._descriptors += array.array("i", rights)
        return packet

    def receive(self) -> list[bytes]:
        """Block until a whole packet has come, and return its parts."""
        waiter = select.poll()
        waiter.register(self.socket, select.POLLIN)
        while (packet := self.poll()) is None:
            waiter.poll()
        return packet

    def take_descriptors(self, count: int) -> list[int]:
        """The oldest `count` of those that have come with packets. The caller closes them."""
        taken, self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return taken

    def _take(self) -> list[bytes] | None:
        if len(self._buffer) < _HEAD.size:
            return None
        size, count = _HEAD.unpack_from(self._buffer)
        if size > MAX_PACKET or not 0 < count <= min(MAX_PARTS, size // 4):
            raise EOFError
        if len(self._buffer) < _HEAD.size + size:
            return None
        sizes = struct.unpack_from(f"<{count}I", self._buffer, _HEAD.size)
        with memoryview(self._buffer) as view:
            borders = itertools.accumulate(sizes, initial=_HEAD.size + 4 * count)
            parts = [bytes(view[start:end]) for start, end in itertools.pairwise(borders)]
        del self._buffer[: _HEAD.size + size]
        return parts

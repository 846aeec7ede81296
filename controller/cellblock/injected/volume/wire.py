"""The line between a controller and the keeper: JSON messages, and the bytes of files.

A message follows its length. A file's bytes have no frame, since both ends know how many to expect;
one more byte follows them, and says whether the file stayed the same while it was read.
"""

import json
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cellblock.injected.volume.editor import CHUNK, Changed, write_all

PROTOCOL = 1
MAX_MESSAGE = 64 << 20
SILENT_SECONDS = 60

_LENGTH = struct.Struct("<I")
_SMALL = 1 << 16
_encode, _decode = json.JSONEncoder(check_circular=False).encode, json.JSONDecoder().raw_decode


class Broken(Exception):
    """The other end is gone, silent or talking nonsense. It is no `OSError`: those are files'."""


class Wire:
    """Writes are gathered until `flush`, which a read that has to wait does by itself."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(True)  # Python's own timeouts would not apply to sendfile.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENT_SECONDS, 0))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)
        self._outgoing = bytearray()
        self._buffer = memoryview(bytearray(CHUNK))
        self._unread = self._buffer[:0]

    def write(self, message: object) -> None:
        """Add a message to those that the next `flush` sends."""
        data = _encode(message).encode()
        self._outgoing += _LENGTH.pack(len(data))
        self._outgoing += data

    def read(self) -> Any:
        """Wait for the next message, which may have any shape. Raises `Broken`."""
        (length,) = _LENGTH.unpack(self._read_exactly(_LENGTH.size))
        if length > MAX_MESSAGE:
            raise Broken("a message was too long")
        try:
            return _decode(self._read_exactly(length).decode())[0]
        except (ValueError, RecursionError):
            raise Broken("a message was not JSON") from None

    def write_file(
        self,
        source: int | None,
        start: int,
        end: int,
        is_intact: Callable[[], bool],
        head: bytes = b"",
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """Send that part of a file, which begins with `head`. What cannot be read goes as zeros."""
        self._outgoing += head[start:end]
        position, is_whole = max(start, len(head)), True
        while position < end:
            count = (
                self._write_part(source, position, end) if source is not None and is_whole else 0
            )
            if not count:
                is_whole, count = False, min(CHUNK, end - position)
                self._outgoing += bytes(count)
                self.flush()
            position += count
            if progress:
                progress(count)
        if progress:
            progress(len(head))
        self._outgoing.append(is_whole and is_intact())
        if len(self._outgoing) > _SMALL:
            self.flush()

    def read_file(self, target: int | None, size: int) -> None:
        """Write `size` bytes to `target`. All are read, whatever error is raised after that."""
        failure: OSError | None = None
        while size:
            data = self._read_some(size)
            size -= len(data)
            if target is not None and not failure:
                try:
                    write_all(target, data)
                except OSError as error:
                    failure = error
        if self._read_some(1)[0] != 1:
            failure = Changed()
        if failure:
            raise failure

    def flush(self) -> None:
        """Send all that has been written, however long that takes. Raises `Broken`."""
        if not self._outgoing:
            return
        try:
            self.socket.sendall(self._outgoing)
        except OSError as error:
            raise _broken(error) from None
        self._outgoing.clear()

    def _write_part(self, source: int, start: int, end: int) -> int:
        if end - start > _SMALL:
            self.flush()
            with suppress(OSError):  # It does not say which side failed. The plain way will.
                return os.sendfile(
                    self.socket.fileno(), source, start, min(end - start, 64 * CHUNK)
                )
        try:
            data = os.pread(source, min(end - start, CHUNK), start)
        except OSError:
            return 0
        self._outgoing += data
        return len(data)

    def _read_some(self, most: int) -> memoryview:
        if not self._unread:
            self.flush()
            try:
                self._unread = self._buffer[: self.socket.recv_into(self._buffer)]
            except OSError as error:
                raise _broken(error) from None
            if not self._unread:
                raise Broken("the connection ended")
        data, self._unread = self._unread[:most], self._unread[most:]
        return data

    def _read_exactly(self, size: int) -> bytearray:
        data = bytearray(self._read_some(size))
        while len(data) < size:
            data += self._read_some(size - len(data))
        return data


def _broken(error: OSError) -> Broken:
    is_silence = isinstance(error, BlockingIOError)
    return Broken("it did not answer in time" if is_silence else error.strerror)

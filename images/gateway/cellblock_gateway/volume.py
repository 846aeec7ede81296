"""Starts the keeper of the volume, and passes it the connections that controllers open.

The keeper's program is the controller's, which runs the same code on the host's folder. It comes at
the start of each connection, and the first to come is the one that runs.
"""

import ctypes
import gc
import json
import os
import select
import socket
import struct
import sys
from types import ModuleType

from cellblock_gateway.system import linux

WORKSPACE = "/workspace"
COUNTED = ("/packages", "/outbox")  # The limits on the workspace cover these too.

_MARK = struct.Struct("q")
_UNSURE = -1
_PROGRAM_SECONDS = 10


class _Link:
    """The gateway's side. It shares a mark and an inotify queue with the keeper."""

    keeper: socket.socket
    shared: list[int] = []
    events = select.poll()


def link_to(keeper: socket.socket) -> None:
    _Link.keeper, _Link.shared = keeper, [os.memfd_create("mark")]
    os.write(_Link.shared[0], _MARK.pack(_UNSURE))
    queue = ctypes.CDLL(None).inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if queue >= 0:
        _Link.shared.append(queue)
        _Link.events.register(queue, select.POLLIN)


def hand_over(connection: socket.socket) -> None:
    socket.send_fds(_Link.keeper, [b"."], [connection.fileno(), *_Link.shared])


def mark() -> int | None:
    """A number that stays the same for as long as the volume does, or None if that is unsure.

    The keeper withdraws the mark before it reads the queue, so the queue must be tested first.
    """
    if _Link.events.poll(0):
        return None
    (number,) = _MARK.unpack(os.pread(_Link.shared[0], _MARK.size, 0).ljust(_MARK.size, b"\xff"))
    return None if number == _UNSURE else int(number)


def main(link: socket.socket) -> None:
    linux.prctl(linux.PR_SET_DUMPABLE, 0)  # Code has the same uid.
    gc.enable()
    while True:
        try:
            first, shared, program = _accept(link)
            break
        except ConnectionError:
            continue
    for name, source in json.loads(program).items():
        module = sys.modules[name] = ModuleType(name)
        exec(compile(source, name, "exec"), vars(module))

    def accept() -> socket.socket:
        connection, copies, _ = _accept(link)
        for descriptor in copies:
            os.close(descriptor)
        return connection

    mark_file, *queue = shared
    keeper = module.Keeper(WORKSPACE, COUNTED, queue[0] if queue else None, mark_file)
    keeper.serve(first, link.fileno(), accept)


def _accept(link: socket.socket) -> tuple[socket.socket, list[int], bytes]:
    _, descriptors, _, _ = socket.recv_fds(link, 1, 3)
    if not descriptors:
        raise EOFError("The gateway has ended.")
    connection, shared = socket.socket(fileno=descriptors[0]), descriptors[1:]
    connection.settimeout(_PROGRAM_SECONDS)
    try:
        (length,) = struct.unpack("<I", _receive(connection, 4))
        return connection, shared, _receive(connection, length)
    except OSError as error:
        connection.close()
        for descriptor in shared:
            os.close(descriptor)
        raise ConnectionError from error


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        if not more:
            raise ConnectionError
        data += more
    return data

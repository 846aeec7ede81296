"""Sends a session's $ARTIFACTS. The gateway's own user may not be able to read those files."""

import os
import stat
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

import orjson

from cellblock_gateway.protocol import MAX_OUTBOX_FILES, OutboxEntry, OutboxRequest

BLOCK = 1 << 20


def send(folder: str, request: OutboxRequest, out: BinaryIO) -> None:
    """It names one file past the limit, if there is one, so that the reader can tell."""
    room = request.max_bytes
    for name, file in islice(_regular_files(folder), MAX_OUTBOX_FILES + 1):
        status = os.fstat(file.fileno())
        entry = OutboxEntry(name, status.st_size, status.st_ctime_ns)
        is_known = tuple(request.known.get(name, ())) == (entry.size, entry.changed)
        entry.is_sent = not is_known and entry.size <= room
        out.write(orjson.dumps(entry) + b"\n")
        if entry.is_sent:
            room -= entry.size
            _send_content(entry, file, out)
    out.write(b"\n")  # The end, which tells a whole answer from one that was cut short.


def _send_content(entry: OutboxEntry, file: BinaryIO, out: BinaryIO) -> None:
    left = entry.size  # The file may be growing, or shrinking.
    while block := file.read(min(left, BLOCK)):
        left -= len(block)
        entry.follows = len(block)
        out.writelines([orjson.dumps(entry), b"\n", block])


def _regular_files(top: str) -> Iterator[tuple[str, BinaryIO]]:
    """No symlink is followed, since one could lead into another session's folders."""
    if not os.path.isdir(top):
        return
    for folder, subfolders, names, descriptor in os.fwalk(top):
        subfolders.sort()
        for name in sorted(names):
            try:
                opened = os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            except OSError:
                continue
            if not stat.S_ISREG(os.fstat(opened).st_mode):
                os.close(opened)
                continue
            path = os.path.relpath(os.path.join(folder, name), top)
            with open(opened, "rb") as file:
                yield os.fsencode(path).decode(errors="backslashreplace"), file

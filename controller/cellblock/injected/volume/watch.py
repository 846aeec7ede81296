"""Which paths of a tree need another look, from inotify.

Linux queues an event inside the system call that causes it. So once the queue has been read, all
that happened before is known, and an empty queue proves that nothing did. That holds only for a
file system that this kernel alone writes. Anywhere else, the tree has to be scanned.
"""

import ctypes
import os
import select
import struct
import sys
from contextlib import suppress

from cellblock.injected.volume.listing import joined

libc = ctypes.CDLL(None, use_errno=True)

_MODIFY, _ATTRIB, _CLOSE_WRITE, _OPEN = 0x2, 0x4, 0x8, 0x20
_MOVED, _CREATE, _DELETE = 0xC0, 0x100, 0x200
_UNMOUNT, _OVERFLOW, _EXCL_UNLINK, _IS_FOLDER = 0x2000, 0x4000, 0x4000000, 0x40000000
_CHANGES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED | _CREATE | _DELETE
_EVENT = struct.Struct("iIII")
_MOST_READS = 64  # More than empties a full queue. A busy writer must not keep us reading.

# The magic numbers of ext2 to ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs.
_LOCAL_FILE_SYSTEMS = {
    *(0xEF53, 0x58465342, 0x9123683E, 0x01021994),
    *(0x794C7630, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E),
}


def new_queue() -> int | None:
    """An inotify descriptor, if this system has one to give."""
    if sys.platform != "linux":
        return None
    descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    return descriptor if descriptor >= 0 else None


class Events:
    """One inotify queue, which several watches can share. A user may have only a few."""

    def __init__(self, queue: int | None) -> None:
        self.queue = queue
        self.watches: list[Watch] = []
        self.folders: dict[int, tuple[Watch, str]] = {}

    def are_waiting(self) -> bool:
        """Whether `drain` would find any. It does not block."""
        if self.queue is None:
            return False
        waiter = select.poll()
        waiter.register(self.queue, select.POLLIN)
        return bool(waiter.poll(0))

    def drain(self) -> None:
        """Hand the queued events to their watches. If they never end, the watches lose track."""
        if self.queue is None:
            return
        with suppress(BlockingIOError):
            for _ in range(_MOST_READS):
                self._deliver(os.read(self.queue, 1 << 17))
            self._lose()

    def _deliver(self, data: bytes) -> None:
        position = 0
        while position < len(data):
            number, mask, _, length = _EVENT.unpack_from(data, position)
            position += _EVENT.size + length
            if mask & (_OVERFLOW | _UNMOUNT):
                self._lose()
            elif length and number in self.folders and mask != _OPEN | _IS_FOLDER:
                watch, folder = self.folders[number]
                name = os.fsdecode(data[position - length : position].rstrip(b"\0"))
                (watch.opened if mask == _OPEN else watch.touched).add(joined(folder, name))

    def _lose(self) -> None:
        for watch in self.watches:
            watch.has_lost_track = True


class Watch:
    """The folders of one tree. While `needs_scan` is false, `touched` has every changed path."""

    def __init__(self, events: Events, *, with_opens: bool = False) -> None:
        self.events = events
        self.touched: set[str] = set()
        self.opened: set[str] = set()
        self.has_lost_track = True
        self._is_blind = events.queue is None
        self._mask = _CHANGES | _EXCL_UNLINK | (_OPEN if with_opens else 0)
        self._numbers: dict[str, int] = {}
        events.watches.append(self)

    @property
    def needs_scan(self) -> bool:
        """Whether a change may have gone unheard, so that the whole tree must be looked at."""
        return self._is_blind or self.has_lost_track

    def add(self, folder: str, descriptor: int) -> None:
        """Call this before listing the folder, which can fill up meanwhile."""
        if self._is_blind:
            return
        number = -1
        if _is_local(descriptor):
            path = f"/proc/self/fd/{descriptor}".encode()
            number = libc.inotify_add_watch(self.events.queue, path, self._mask)
        if number < 0:  # Half a watch is of no use, and other programs need what it holds.
            self._is_blind = True
            for watched in list(self._numbers):
                self.remove(watched)
            return
        if self._numbers.get(folder) != number:
            self.remove(folder)
        self._numbers[folder] = number
        self.events.folders[number] = (self, folder)

    def remove(self, folder: str) -> None:
        """Stop watching one folder, but not those below it."""
        number = self._numbers.pop(folder, -1)
        # A folder that has moved keeps its number, which may be known by the new path already.
        if self.events.folders.get(number) == (self, folder):
            del self.events.folders[number]
            libc.inotify_rm_watch(self.events.queue, number)


def _is_local(descriptor: int) -> bool:
    statfs = (ctypes.c_ulong * 32)()
    if libc.fstatfs(descriptor, statfs) != 0:
        return False
    return statfs[0] & 0xFFFFFFFF in _LOCAL_FILE_SYSTEMS

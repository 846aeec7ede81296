"""Reads and writes a tree, always on condition that a path is still the version expected.

A new version is written as a draft beside its path, and takes the name in one step. What it
displaces is checked once more after that step, so a write that slips in just before is put back.
"""

import ctypes
import errno
import itertools
import os
import sys
import time
import zlib
from contextlib import suppress

from cellblock.injected.volume.listing import (
    FOLDER,
    Entry,
    entry_of,
    joined,
    name_of,
    parent_of,
)
from cellblock.injected.volume.tree import GONE, Tree, look_up
from cellblock.injected.volume.watch import libc

CHUNK = 1 << 20

# Without O_NONBLOCK, opening a FIFO or a file under a lease would wait for the other side.
OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

_SECOND = 10**9
_LONGEST_TICK = 10**7  # Of the clock that a kernel stamps files with.
_CLOCK_REALTIME_COARSE = 5
if sys.platform == "darwin":
    _RENAME, _NO_REPLACE, _EXCHANGE = "renameatx_np", 4, 2
else:
    _RENAME, _NO_REPLACE, _EXCHANGE = "renameat2", 1, 2


class Changed(OSError):
    """The path is no longer the version expected. Only `extend` may have touched it."""


def is_race(error: OSError) -> bool:
    """Whether an error means only that the tree has moved on, and another look will help."""
    return isinstance(error, Changed) or error.errno in (*GONE, errno.ENOTEMPTY, errno.EAGAIN)


class Editor:
    """Changes one `Tree` through drafts. A path that is not as expected raises `Changed`."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._stamps_every_write = _stamps_every_write(tree.root)
        self._draft_numbers = itertools.count(int.from_bytes(os.urandom(7), "big"))

    def open(self, path: str, expected: Entry) -> int:
        """A descriptor to read `expected.size` bytes from. Ask `is_intact` afterwards."""
        self._outwait(expected.changed)
        parent = self.tree.folder(parent_of(path))
        descriptor = os.open(name_of(path), os.O_RDONLY | OPEN_FLAGS, dir_fd=parent)
        if not self.is_intact(path, descriptor, expected):
            os.close(descriptor)
            raise Changed
        # A write stamps its file first and copies its data afterwards. This waits for its lock.
        with suppress(OSError):
            os.lseek(descriptor, 0, os.SEEK_DATA)
        return descriptor

    def is_intact(self, path: str, descriptor: int, expected: Entry) -> bool:
        """A file that has grown passes too, or a busy log would never cross.

        Its entry has changed, so it is compared and copied again in any case.
        """
        now = entry_of(os.fstat(descriptor))
        if now == expected:
            return True
        self.tree.watch.touched.add(path)
        return now.inode == expected.inode and now.size > expected.size

    def checksum(self, path: str, expected: Entry, size: int) -> str | None:
        """Of the first `size` bytes, or None if they cannot be had.

        It has a CRC for each chunk. That is no defence against forgery, and needs to be none: a
        forger's own write is all that would fail to cross.
        """
        try:
            descriptor = self.open(path, expected)
        except OSError:
            return None
        try:
            buffer, sums = memoryview(bytearray(min(size, CHUNK))), []
            for offset in range(0, size, CHUNK):
                count = os.preadv(descriptor, [buffer[: size - offset]], offset)
                sums.append(f"{zlib.crc32(buffer[:count]):08x}")
            return "".join(sums) if self.is_intact(path, descriptor, expected) else None
        except OSError:
            return None
        finally:
            os.close(descriptor)

    def copy(self, path: str, expected: Entry, target: int) -> None:
        """Write the file's content to the descriptor `target`."""
        source = self.open(path, expected)
        try:
            for offset in range(0, expected.size, CHUNK):
                write_all(target, os.pread(source, min(CHUNK, expected.size - offset), offset))
        finally:
            os.close(source)

    def draft_file(self, path: str) -> tuple[str, int]:
        """The path of an empty draft for `path`, and a descriptor for it."""
        draft = self._draft_path(path, "new")
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        return draft, os.open(name_of(draft), flags, 0o600, dir_fd=self._parent(path))

    def finish_file(self, descriptor: int, mode: int, modified: int) -> Entry:
        """Give a draft its mode and its time, in nanoseconds, and return its entry."""
        self._outwait(modified)
        os.fchmod(descriptor, mode)
        os.utime(descriptor, ns=(modified, modified))
        return entry_of(os.fstat(descriptor))

    def nameless_draft(self, path: str, mode: int) -> int | None:
        """For a path that is free. It raises no events and needs no rename, so it is far quicker.

        None where the file system has no such files. `name_draft` installs it.
        """
        try:
            return os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=self._parent(path))
        except OSError:
            return None

    def name_draft(self, path: str, descriptor: int, modified: int) -> Entry:
        """Link a `nameless_draft` in at `path`. Raises `Changed` if that has been taken."""
        self._outwait(modified)
        os.utime(descriptor, ns=(modified, modified))
        folder, _, name = path.rpartition("/")
        parent, before = self.tree.folder(folder), entry_of(os.fstat(descriptor))
        try:
            os.link(f"/proc/self/fd/{descriptor}", name, dst_dir_fd=parent)
        except FileExistsError:
            raise Changed from None
        return self._note_installed(path, entry_of(os.fstat(descriptor)), before)

    def draft_link(self, path: str, target: str) -> str:
        """The path of a new draft for `path`, which is a symlink to `target`."""
        draft = self._draft_path(path, "new")
        os.symlink(target, name_of(draft), dir_fd=self._parent(path))
        return draft

    def discard(self, draft: str) -> None:
        """Delete a draft, if it is still there."""
        with suppress(OSError):
            os.unlink(name_of(draft), dir_fd=self.tree.folder(parent_of(draft)))

    def install(self, path: str, expected: Entry | None, draft: str, written: Entry) -> Entry:
        """Give `path` to a draft whose entry is `written`. Returns its entry under that name."""
        parent, name = self._parent(path), name_of(path)
        if expected is None:
            try:
                _rename_if_free(parent, name_of(draft), name)
            except FileExistsError:
                raise self._taken(parent, name) from None
        else:
            self.require(path, expected)
            self._swap(path, expected, draft)
        return self._note_installed(path, look_up(parent, name)[0], written)

    def extend(self, path: str, expected: Entry, tail: int, mode: int, modified: int) -> Entry:
        """Append what the descriptor `tail` holds to the file itself, and set its mode and time."""
        size = os.fstat(tail).st_size
        flags = os.O_WRONLY | os.O_APPEND if size else os.O_RDONLY
        descriptor = os.open(name_of(path), flags | OPEN_FLAGS, dir_fd=self._parent(path))
        try:
            if entry_of(os.fstat(descriptor)) != expected:
                self.tree.watch.touched.add(path)
                raise Changed
            for offset in range(0, size, CHUNK):
                write_all(descriptor, os.pread(tail, CHUNK, offset))
            extended = self.finish_file(descriptor, mode, modified)
            self.flush(descriptor)
            if extended.size != expected.size + size:  # Another writer got in: it is a conflict.
                self.tree.watch.touched.add(path)
                raise Changed
        finally:
            os.close(descriptor)
        self.tree.note(path, extended)
        return extended

    def can_extend(self, path: str) -> bool:
        """Not a file with other names, which may be outside the tree, nor one we may not write."""
        try:
            status = os.lstat(name_of(path), dir_fd=self._parent(path))
        except OSError:
            return False
        is_ours = os.geteuid() in (0, status.st_uid)
        return status.st_nlink == 1 and is_ours and bool(status.st_mode & 0o200)

    def make_folder(self, path: str, expected: Entry | None, mode: int) -> Entry:
        """Or set the mode of the folder that is there."""
        parent, name = self._parent(path), name_of(path)
        if expected is None:
            try:
                os.mkdir(name, mode, dir_fd=parent)
            except FileExistsError:
                raise self._taken(parent, name) from None
        else:
            self.require(path, expected)
        descriptor = self.tree.open_folder(parent, name)
        try:
            if expected is None:
                self.adopt(descriptor)
                self.tree.enter(path, descriptor)
            present = os.fstat(descriptor).st_mode
            if present & 0o777 != mode:
                os.fchmod(descriptor, present & 0o7000 | mode)
            made = entry_of(os.fstat(descriptor))
        finally:
            os.close(descriptor)
        self.tree.note(path, made)
        return made

    def remove(self, path: str, expected: Entry) -> None:
        """A folder must be empty."""
        self.require(path, expected)
        parent, name = self._parent(path), name_of(path)
        if expected.kind == FOLDER:
            os.rmdir(name, dir_fd=parent)
        else:
            aside = name_of(self._draft_path(path, "old"))
            os.rename(name, aside, src_dir_fd=parent, dst_dir_fd=parent)
            if not _still_is(parent, aside, expected):
                with suppress(FileExistsError):
                    _rename_if_free(parent, aside, name)
                raise Changed
            os.unlink(aside, dir_fd=parent)
        self.tree.note(path, None)

    def require(self, path: str, expected: Entry | None) -> None:
        """Raises unless `path` is `expected` on disk right now. None means that it is free."""
        parent, name = self._parent(path), name_of(path)
        if look_up(parent, name)[0] == expected:
            return
        if expected is None:
            raise self._taken(parent, name)
        self.tree.watch.touched.add(path)
        raise Changed

    def adopt(self, descriptor: int) -> None:
        """Called for each folder that is made."""

    def flush(self, descriptor: int) -> None:
        """Called for each file that is written in place."""

    def _note_installed(self, path: str, now: Entry | None, written: Entry) -> Entry:
        """If it has been written to already, the next look must find it changed."""
        installed = now if now and now.is_but_for_renames(written) else written
        self.tree.note(path, installed)
        return installed

    def _parent(self, path: str) -> int:
        folder = parent_of(path)
        if folder not in self.tree.entered:
            raise Changed
        return self.tree.folder(folder)

    def _draft_path(self, path: str, kind: str) -> str:
        return joined(parent_of(path), f".cellblock-{next(self._draft_numbers):x}.{kind}.tmp")

    def _swap(self, path: str, expected: Entry, draft: str) -> None:
        parent, name = self._parent(path), name_of(path)
        # Only a draft named "old" can ever be someone else's file, so a sweep knows what to save.
        aside = name_of(self._draft_path(path, "old"))
        os.rename(name_of(draft), aside, src_dir_fd=parent, dst_dir_fd=parent)
        if not _rename(parent, aside, name, _EXCHANGE):
            os.rename(aside, name, src_dir_fd=parent, dst_dir_fd=parent)
        elif _still_is(parent, aside, expected):
            os.unlink(aside, dir_fd=parent)
        else:
            _rename(parent, aside, name, _EXCHANGE)
            raise Changed

    def _taken(self, parent: int, name: str) -> OSError:
        if name in os.listdir(parent):
            return Changed()
        return OSError(errno.EEXIST, "This file system takes the name for another that it has")

    def _outwait(self, stamp: int) -> None:
        """Let the tick of `stamp` pass, so that any later write gets a stamp of its own."""
        if self._stamps_every_write:
            return
        if stamp % _SECOND == 0:  # FAT counts in twos.
            tick, remaining = 2 * _SECOND, stamp + 2 * _SECOND - time.time_ns()
        elif sys.platform == "linux" and stamp < time.clock_gettime_ns(_CLOCK_REALTIME_COARSE):
            return
        else:
            tick, remaining = _LONGEST_TICK, stamp + _LONGEST_TICK - time.time_ns()
        if 0 < remaining <= 2 * tick:  # A stamp from the future tells nothing.
            time.sleep(remaining / _SECOND)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, data[written:])


def _still_is(parent: int, name: str, expected: Entry) -> bool:
    found, _ = look_up(parent, name)
    return found is not None and found.is_but_for_renames(expected)


def _rename(parent: int, old: str, new: str, flag: int) -> bool:
    """False if this system, or this file system, has no such rename."""
    if not hasattr(libc, _RENAME):
        return False
    if getattr(libc, _RENAME)(parent, os.fsencode(old), parent, os.fsencode(new), flag) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code))


def _rename_if_free(parent: int, old: str, new: str) -> None:
    if _rename(parent, old, new, _NO_REPLACE):
        return
    if look_up(parent, new)[0]:
        raise FileExistsError
    os.rename(old, new, src_dir_fd=parent, dst_dir_fd=parent)


def _stamps_every_write(folder: int) -> bool:
    """Since Linux 6.13, most file systems give a new ctime to any write that follows a `stat`."""
    if sys.platform != "linux":
        return False
    try:
        probe = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder)
    except OSError:
        return False
    try:
        started, stamps = time.monotonic_ns(), set()
        for _ in range(8):
            stamps.add(os.fstat(probe).st_ctime_ns)
            os.write(probe, b".")
        return len(stamps) == 8 and time.monotonic_ns() - started < 4 * 10**6
    except OSError:
        return False
    finally:
        os.close(probe)

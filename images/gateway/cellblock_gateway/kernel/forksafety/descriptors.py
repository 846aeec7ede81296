"""A kernel's open files and pipes: which of them a fork can have afresh, and how."""

import fcntl
import functools
import gc
import io
import logging
import os
import stat
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cellblock_gateway.system import linux

_STATELESS_DEVICES = {"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"}
_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK


class Description(NamedTuple):
    """What a descriptor is open on, and how to open that again."""

    status: os.stat_result
    flags: int
    offset: int = 0


Descriptors = dict[int, Description]


class Survey(NamedTuple):
    """The descriptors that a fork can open afresh, and words for each one that it cannot."""

    renewable: Descriptors
    obstacles: list[str]


def survey(own: Collection[int]) -> Survey:
    """Sort the descriptors that are not in `own`.

    A pipe counts as renewable because a child process, which could hold its other end, is an
    obstacle in itself.
    """
    found = Survey({}, [])
    everything = list(_open_descriptors())
    output_pipes = {target for descriptor, target, _ in everything if descriptor in own}
    logs = _flushed_logs()
    for descriptor, target, description in everything:
        if descriptor in own or target in _STATELESS_DEVICES:
            continue
        if target.startswith("pipe:"):
            if target in output_pipes:
                found.obstacles.append("a duplicate of its standard output or error")
            else:
                found.renewable[descriptor] = description
        elif target.startswith("socket:"):
            found.obstacles.append("a socket")
        elif not _is_file(description) or not target.startswith("/"):
            found.obstacles.append(f"an open {target}")
        elif _is_locked(descriptor):
            found.obstacles.append(f"a lock on {target}")
        elif descriptor in logs:
            # At its old offset, the fork would write over what was logged since.
            found.renewable[descriptor] = description._replace(flags=os.O_WRONLY | os.O_APPEND)
        elif _is_read_only(description) or _is_database(descriptor, target, description):
            found.renewable[descriptor] = description
        else:
            found.obstacles.append(f"a file open for writing ({target})")
    return found


def files_being_read() -> Descriptors:
    """All that the fork server's libraries hold, and so all that a new kernel has to reopen."""
    return {
        descriptor: description
        for descriptor, _, description in _open_descriptors()
        if _is_file(description) and _is_read_only(description)
    }


def reopen(held: Descriptors) -> Descriptors:
    """In a fork, put a file or pipe that no other process shares behind each of these numbers.

    A file gets its own offset, and so its own locks. A pipe keeps its unread bytes. Returns the
    descriptors as they now are.
    """
    pipes: dict[int, list[int]] = {}  # By inode.
    surviving = {}
    for descriptor, _, now in list(_open_descriptors()):
        # A library may have closed some as it was forked, as matplotlib does with fonts.
        if descriptor in held and os.path.samestat(now.status, held[descriptor].status):
            surviving[descriptor] = held[descriptor]
    for descriptor, description in surviving.items():
        if _is_file(description):
            fresh = os.open(f"/proc/self/fd/{descriptor}", description.flags & _KEPT_FLAGS)
            os.lseek(fresh, description.offset, os.SEEK_SET)
            _replace(descriptor, fresh)
            os.close(fresh)
        else:
            pipes.setdefault(description.status.st_ino, []).append(descriptor)
    for ends in pipes.values():
        _renew_pipe({end: surviving[end] for end in ends})
    return {number: was._replace(status=os.fstat(number)) for number, was in surviving.items()}


def _renew_pipe(ends: Descriptors) -> None:
    reader, writer = os.pipe()
    old_readers = [end for end, description in ends.items() if _is_read_only(description)]
    if old_readers:
        size = fcntl.fcntl(old_readers[0], fcntl.F_GETPIPE_SZ)
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, size)
        linux.copy_pipe(old_readers[0], writer, size)
    for end, description in ends.items():
        _replace(end, reader if end in old_readers else writer)
        os.set_blocking(end, not description.flags & os.O_NONBLOCK)
    os.close(reader)
    os.close(writer)


def _replace(descriptor: int, fresh: int) -> None:
    os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))


def _flushed_logs() -> set[int]:
    """The descriptors of `logging`'s files, with nothing left in their buffers to write twice."""
    logs = set()
    for reference in list(logging._handlerList):  # type: ignore[attr-defined]
        handler = reference()
        stream = handler.stream if isinstance(handler, logging.FileHandler) else None
        if stream and not stream.closed:
            stream.flush()
            logs.add(stream.fileno())
    return logs


def _is_database(descriptor: int, path: str, description: Description) -> bool:
    """Whether SQLite has this file open.

    With no lock, it has nothing unwritten, and checks its cache before it next reads. What makes
    a connection unsafe in a fork is a lock that it believes it still has.
    """
    status = description.status
    is_readable = description.flags & os.O_ACCMODE == os.O_RDWR
    is_temporary = status.st_nlink == 0  # It has no locks, and expects no other writer.
    if "_sqlite3" not in sys.modules or not is_readable or is_temporary:
        return False
    has_header = os.pread(descriptor, len(_SQLITE_HEADER), 0) == _SQLITE_HEADER
    is_new = status.st_size == 0 and path.endswith(_SQLITE_SUFFIXES)
    return (has_header or is_new) and not _has_file_object(descriptor, status.st_ino)


@functools.lru_cache
def _has_file_object(descriptor: int, inode: int) -> bool:
    """Whether Python has this open, and not a library. The search is slow, so it is done once."""
    files = (thing for thing in gc.get_objects() if type(thing) is io.FileIO)
    return any(not file.closed and file.fileno() == descriptor for file in files)


def _open_descriptors() -> Iterator[tuple[int, str, Description]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except FileNotFoundError:
            continue  # It was the listing's own.
        description = Description(os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL))
        if _is_file(description):
            description = description._replace(offset=os.lseek(descriptor, 0, os.SEEK_CUR))
        yield descriptor, target, description


def _is_file(description: Description) -> bool:
    mode = description.status.st_mode
    return (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not description.flags & os.O_PATH


def _is_read_only(description: Description) -> bool:
    return description.flags & os.O_ACCMODE == os.O_RDONLY


def _is_locked(descriptor: int) -> bool:
    with open(f"/proc/self/fdinfo/{descriptor}") as info:
        return "\nlock:" in info.read()

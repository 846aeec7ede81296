"""Tells which kernel a process came from.

A tag is a hard resource limit that nothing else uses. Every descendant inherits it, detached or
not, and none can raise it. Tags count down, since a checkpoint can only lower its kernel's.
"""

import mmap
import os
import resource
import signal
from collections.abc import Iterator
from typing import NamedTuple

FIRST = 1 << 62

# Places in /proc/PID/stat, counted from the field after the name.
_STATE, _SESSION, _FLAGS, _USER_TICKS, _SYSTEM_TICKS = 0, 3, 6, 11, 12
_THREADS, _RESIDENT_PAGES, _PENDING_SIGNALS = 17, 21, 28
_PF_EXITING, _PF_SIGNALED = 0x4, 0x400


class Status(NamedTuple):
    """What /proc says of one process at one moment."""

    name: str
    threads: int
    ticks: int  # Of processor time.
    resident: int  # Bytes.
    is_exiting: bool
    is_session_leader: bool  # As every kernel is, and few of their children.


def assign(tag: int) -> None:
    resource.setrlimit(resource.RLIMIT_RTTIME, (tag, tag))


def of(pid: int) -> int | None:
    """None if the process is gone, is another user's, or came from no kernel."""
    try:
        tag = resource.prlimit(pid, resource.RLIMIT_RTTIME)[1]
    except OSError:
        return None
    return None if tag == resource.RLIM_INFINITY else tag


def processes() -> Iterator[tuple[int, int]]:
    """The pid and the tag of each process that has one."""
    for name in os.listdir("/proc"):
        if name.isdigit() and (tag := of(int(name))) is not None:
            yield int(name), tag


def census() -> Iterator[tuple[int, int, Status]]:
    """The pid, the tag and the status of each process that has a tag and has not ended."""
    for pid, tag in processes():
        found = status(pid)
        if found:
            yield pid, tag, found


def status(pid: int) -> Status | None:
    """None for a process that has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
    except OSError:
        return None
    fields = tail.split()
    # A zombie with other threads is a process whose first thread alone has ended.
    if not fields or (fields[_STATE] in b"ZX" and fields[_THREADS] == b"1"):
        return None
    is_killed = int(fields[_PENDING_SIGNALS]) & 1 << (signal.SIGKILL - 1)
    return Status(
        name=head.partition(b"(")[2].decode(errors="replace"),
        threads=int(fields[_THREADS]),
        ticks=int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS]),
        resident=int(fields[_RESIDENT_PAGES]) * mmap.PAGESIZE,
        is_exiting=bool(is_killed or int(fields[_FLAGS]) & (_PF_EXITING | _PF_SIGNALED)),
        is_session_leader=int(fields[_SESSION]) == pid,
    )


def is_dying(pid: int) -> bool:
    """True from before a process gives up its first page of memory, and for ever after."""
    found = status(pid)
    return found is None or found.is_exiting

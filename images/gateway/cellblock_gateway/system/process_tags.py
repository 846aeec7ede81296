"""Tells which kernel a process came from.

A tag is a hard resource limit that nothing else uses. Every descendant inherits it, detached or
not, and none can raise it. Tags count down, since a checkpoint can only lower its kernel's.
"""

import os
import resource
from collections.abc import Iterator

FIRST = 1 << 62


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


def status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or nothing for a process that has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].decode().split()
    except OSError:
        return []
    # A zombie with other threads is a process whose first thread alone has ended.
    return [] if not fields or (fields[0] in "ZX" and fields[17] == "1") else fields

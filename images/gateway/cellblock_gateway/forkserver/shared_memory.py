"""Frees what sessions leave in /dev/shm, which they all share.

Linux does not say which process made a file, and every session has the same uid. But only a
process that ran can have made one. So the possible owners of a new or changed file are the
sessions that used the CPU since the last look, and it goes when no process of any of them is left.
It may outlast its real owner, when two sessions ran at once, but never goes before it.

A session's processes are known by a mark, a hard resource limit that Linux no longer uses. Unlike
a tag, it stays the same in checkpoints, and so in the kernels that are restored or forked.
"""

import os
import resource
import time
from contextlib import suppress
from typing import NamedTuple

from cellblock_gateway.forkserver import folders
from cellblock_gateway.system import process_tags

FOLDER = "/dev/shm"
PATROL_SECONDS = 0.05
_RLIMIT_LOCKS = 10


def mark_session() -> None:
    """Call it before a new kernel or command runs code, or what it puts there is freed at once."""
    if _mark_of(0) is None:
        _, tag = resource.getrlimit(resource.RLIMIT_RTTIME)
        resource.setrlimit(_RLIMIT_LOCKS, (tag, tag))


class _File(NamedTuple):
    changed: int
    owners: set[int]


class SharedMemory:
    """`listing` is a descriptor of the folder, from before the supervisor made it unlistable."""

    def __init__(self, listing: int) -> None:
        self._listing = listing
        self._files: dict[str, _File] = {}
        self._cpu_times: dict[tuple[int, int], int] = {}
        self._next_patrol = 0.0

    def patrol(self) -> None:
        """Call `free_abandoned` if that is due. It is cheap enough for every turn of a loop."""
        if time.monotonic() >= self._next_patrol:
            self._next_patrol = time.monotonic() + PATROL_SECONDS
            self.free_abandoned()

    def free_abandoned(self) -> None:
        """Times are read on both sides of the listing, so that no maker of a file is missed."""
        before, self._cpu_times = self._cpu_times, _cpu_times()
        changes = self._last_changes()
        after = _cpu_times() if changes else {}
        ran = {mark for (_, mark), _ in before.items() ^ after.items()}
        alive = {mark for _, mark in after}
        known, self._files = self._files, {}
        for name, changed in changes.items():
            file = known.get(name, _File(0, set()))
            owners = file.owners if changed == file.changed else file.owners | ran
            self._files[name] = _File(changed, owners & alive)
            is_tried_already = name in known and not owners
            if not owners & alive and not is_tried_already:
                folders.remove_tree(f"{FOLDER}/{name}")

    def _last_changes(self) -> dict[str, int]:
        changes = {}
        for name in os.listdir(self._listing):
            with suppress(FileNotFoundError):
                changes[name] = os.lstat(name, dir_fd=self._listing).st_ctime_ns
        return changes


def _cpu_times() -> dict[tuple[int, int], int]:
    """Nanoseconds, by the pid and the mark of each process that has one."""
    times = {}
    for pid, _ in process_tags.processes():
        with suppress(OSError):  # It has just ended.
            if (mark := _mark_of(pid)) is not None:
                cpu_clock = (~pid << 3) | 2  # As clock_getcpuclockid(3) makes it.
                times[pid, mark] = time.clock_gettime_ns(cpu_clock)
    return times


def _mark_of(pid: int) -> int | None:
    _, mark = resource.prlimit(pid, _RLIMIT_LOCKS)
    return None if mark == resource.RLIM_INFINITY else mark

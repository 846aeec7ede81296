"""Tells Linux's out-of-memory killer which process to take.

Linux takes the one whose size plus `oom_score_adj` is highest, both in thousandths of the limit.
Left alone, that is the largest, though it may have been idle for an hour. So each process is given
the adjustment that brings the sum to a *rank*. Its size then counts for nothing, and whatever it
allocates afterwards counts in full, at once, with nobody having to watch.
"""

import functools
import mmap
import os
from enum import IntEnum
from pathlib import Path

from cellblock_gateway.system import cgroup

HIGHEST_ADJUSTMENT = 999


class Rank(IntEnum):
    """The highest goes first. All are far above the gateway and the fork server."""

    IDLE = 900
    RUNNING = 960
    GROWING = 980
    EXPENDABLE = 2000


def adjustment(rank: Rank, resident: int) -> int:
    """What gives this rank to a process that now has `resident` bytes.

    It is even for `IDLE` and odd for the others, so that the fork server can tell which kernels
    are between cells without their having to say.
    """
    value = min(max(rank - int(1000 * resident / _limit()), 0), HIGHEST_ADJUSTMENT)
    return value - value % 2 if rank is Rank.IDLE else value | 1


def is_idle(value: int) -> bool:
    return value % 2 == 0


def read(pid: int) -> int:
    return int(Path(f"/proc/{pid}/oom_score_adj").read_bytes())


def write(pid: int, value: int) -> None:
    Path(f"/proc/{pid}/oom_score_adj").write_bytes(b"%d" % value)


class OwnRank:
    """How a kernel ranks itself around each cell. It keeps its two files open, for speed."""

    def __init__(self) -> None:
        self._sizes = os.open("/proc/self/statm", os.O_RDONLY)
        self._adjustment = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        self.descriptors = (self._sizes, self._adjustment)
        self.set_idle()

    def set_running(self) -> None:
        """Rank as a kernel with a cell under way, by its size when it last fell idle."""
        os.write(self._adjustment, b"%d" % adjustment(Rank.RUNNING, self._resident))

    def set_idle(self) -> None:
        """Measure the kernel again, and rank it as an idle one of that size."""
        self._resident = int(os.pread(self._sizes, 256, 0).split()[1]) * mmap.PAGESIZE
        os.write(self._adjustment, b"%d" % adjustment(Rank.IDLE, self._resident))

    def close(self) -> None:
        """Close both files, as a fork must: they are those of the process that opened them."""
        for descriptor in self.descriptors:
            os.close(descriptor)


@functools.cache
def _limit() -> float:
    return cgroup.memory_limit()

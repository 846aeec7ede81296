"""Decides what to end before one session exhausts a limit that all of them share."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from cellblock_gateway.forkserver import oom_ranking
from cellblock_gateway.forkserver.oom_ranking import NOTICEABLE, GrowthLedger
from cellblock_gateway.system import cgroup, oom_score, process_tags
from cellblock_gateway.system.oom_score import Rank

PATROL_SECONDS = 0.05
# A kernel that rewrites its data copies gigabytes a second away from its rescue copy.
PRESSED_PATROL_SECONDS = 0.01
# Fractions of a limit. From these on: the session with most processes ends; growth is recorded;
# rescue copies are weighed; those that are in the way are dropped.
PID_PRESSURE, MEMORY_WATCHED, MEMORY_PRESSURE, MEMORY_SHORT = 0.9, 0.4, 0.7, 0.95
# A rescue copy that alone holds less than this is not what stands between a cell and the limit.
SMALL_COPY = 32 << 20


class Victim(NamedTuple):
    """The processes with this tag are to be killed, and their session told the `cause`."""

    tag: int
    cause: str


@dataclass
class RescueCopy:
    """A dormant fork of the kernel `kernel_pid`, whose memory grows as that one writes."""

    tag: int
    kernel_pid: int
    used_at_first: int  # By the whole container, when the copy and the kernel were alike.
    is_expendable: bool = False


def is_in_the_way(held_alone: int, growth: int) -> bool:
    """Whether to give up a rescue copy so that a cell may finish.

    A cell that rewrites its data grows by just what the copy comes to hold, and fits without it.
    One that allocates without end is not saved by that, and then needs the copy.
    """
    return held_alone > max(SMALL_COPY, growth / 3)


class Watchdog:
    """The fork server asks it for `victims` every `period` seconds."""

    def __init__(self) -> None:
        self.period = PATROL_SECONDS
        self._pid_limit = cgroup.pid_limit()
        self._memory_limit = cgroup.memory_limit()
        self._oom_kills = cgroup.oom_kills()
        self._ledger = GrowthLedger()
        self._copies: dict[int, RescueCopy] = {}  # By pid.
        self._next_census = 0.0
        self._used_when_weighed = 0

    def pair(self, pid: int, tag: int, kernel_pid: int) -> None:
        """This process is that kernel's rescue copy, and is just now the same as it."""
        self._copies[pid] = RescueCopy(tag, kernel_pid, cgroup.memory_used())
        _rank(pid, Rank.IDLE)

    def forget(self, pid: int) -> None:
        """A process has ended. If it was a kernel, its rescue copy is now needed, and is spared."""
        self._copies.pop(pid, None)
        for copy_pid, copy in self._copies.items():
            if copy.kernel_pid == pid and copy.is_expendable:
                copy.is_expendable = False
                _rank(copy_pid, Rank.IDLE)

    def victims(self) -> Iterator[Victim]:
        """Look at the memory and the pids in use, and yield whatever has to be killed now."""
        used, now = cgroup.memory_used(), time.monotonic()
        is_pressed = bool(self._copies) and used >= MEMORY_PRESSURE * self._memory_limit
        self.period = PRESSED_PATROL_SECONDS if is_pressed else PATROL_SECONDS
        if is_pressed and abs(used - self._used_when_weighed) >= NOTICEABLE:
            self._used_when_weighed = used
            yield from self._copies_in_the_way(used)
        if now >= self._next_census:  # These two read all of /proc, and growth needs clock ticks.
            self._next_census = now + PATROL_SECONDS
            yield from self._hoarder_of_pids()
            self._rank_by_growth(used)

    def explain_sigkill(self, pid: int) -> str | None:
        """Why Linux killed this process, if it did."""
        if cgroup.oom_kills() <= self._oom_kills:
            return None
        self._oom_kills += 1
        if pid in self._copies:
            return self._dropped()
        return f"it ran out of memory under {self._memory_words()}"

    def _copies_in_the_way(self, used: int) -> Iterator[Victim]:
        """Such a copy is first put at the head of Linux's queue, since a cell can reach the limit
        between two patrols. It is ended only when the limit is near."""
        for pid, copy in list(self._copies.items()):
            is_heavy = is_in_the_way(_held_alone(pid), used - copy.used_at_first)
            # A dying kernel leaves every page to its copy, which looks heaviest when it is needed.
            # So the kernel is looked at after the weighing.
            is_expendable = is_heavy and not process_tags.is_dying(copy.kernel_pid)
            if is_expendable != copy.is_expendable:
                copy.is_expendable = is_expendable
                _rank(pid, Rank.EXPENDABLE if is_expendable else Rank.IDLE)
            if is_expendable and used >= MEMORY_SHORT * self._memory_limit:
                yield Victim(copy.tag, self._dropped())

    def _rank_by_growth(self, used: int) -> None:
        has_changed = abs(used - self._ledger.used) >= NOTICEABLE
        if has_changed and used >= MEMORY_WATCHED * self._memory_limit:
            statuses = {
                pid: status for pid, _, status in process_tags.census() if pid not in self._copies
            }
            growing = self._ledger.record(used, statuses)
            if growing is not None:
                oom_ranking.rank(statuses, growing)

    def _hoarder_of_pids(self) -> Iterator[Victim]:
        if cgroup.pids_used() < PID_PRESSURE * self._pid_limit:
            return
        threads: Counter[int] = Counter()
        for _, tag, status in process_tags.census():
            threads[tag] += status.threads
        for tag, count in threads.most_common(1):
            if count >= self._pid_limit / 4:
                limit = f"the limit of {self._pid_limit:.0f} (the `pids` setting)"
                yield Victim(tag, f"its {count} processes and threads were exhausting {limit}")

    def _dropped(self) -> str:
        return f"it was dropped to stay under {self._memory_words()}"

    def _memory_words(self) -> str:
        return f"the limit of {self._memory_limit / 2**20:.0f} MiB (the `memory` setting)"


def _rank(pid: int, rank: Rank) -> None:
    status = process_tags.status(pid)
    if status:
        with suppress(OSError):  # It has ended since.
            oom_score.write(pid, oom_score.adjustment(rank, status.resident))


def _held_alone(pid: int) -> int:
    """The bytes that ending this process would free."""
    try:
        with open(f"/proc/{pid}/smaps_rollup") as file:
            return sum(int(line.split()[1]) << 10 for line in file if "Private_Dirty" in line)
    except OSError:
        return 0

"""Points Linux's out-of-memory killer at the process that is growing, not the one that is large.

A kernel ranks itself as a cell starts and ends. This sees to what it cannot: two cells at once,
child processes, threads, and growth that is in no process's size.
"""

from contextlib import suppress

from cellblock_gateway.system import oom_score
from cellblock_gateway.system.oom_score import Rank
from cellblock_gateway.system.process_tags import Status

NOTICEABLE = 1 << 20
# Growth counts for half once the container has grown by this much more, however long that takes.
HALF_LIFE = 32 << 20
# Thousandths of the limit. A kernel that grows by more between cells has a thread or task at work.
IDLE_DRIFT = 10


class GrowthLedger:
    """Shares out each rise in the container's memory among its processes."""

    def __init__(self) -> None:
        self.used = 0
        self._statuses: dict[int, Status] = {}
        self._recent: dict[int, float] = {}

    def record(self, used: int, statuses: dict[int, Status]) -> set[int] | None:
        """The processes that have lately grown most, or None if the container has not grown."""
        rise, before = used - self.used, self._statuses
        self.used, self._statuses = used, statuses
        if rise <= 0 or not statuses:
            return None
        grown, worked = {}, {}
        for pid, now in statuses.items():
            then = before.get(pid, now._replace(ticks=0))  # A fork is born large, at no cost.
            grown[pid] = max(now.resident - then.resident, 0)
            worked[pid] = now.ticks - then.ticks
        # Copied pages and files in the tmpfs are in nobody's size. They go to the busiest.
        grown[max(worked, key=worked.__getitem__)] += max(rise - sum(grown.values()), 0)
        fading = 0.5 ** (rise / HALF_LIFE)
        self._recent = {pid: self._recent.get(pid, 0) * fading + grown[pid] for pid in grown}
        most = max(self._recent.values())
        return {pid for pid, recent in self._recent.items() if recent > most / 2}


def rank(statuses: dict[int, Status], growing: set[int]) -> None:
    for pid, status in statuses.items():
        with suppress(OSError):  # It has ended.
            current = oom_score.read(pid)
            wanted = next_adjustment(current, status, is_growing=pid in growing)
            if wanted != current:
                oom_score.write(pid, wanted)


def next_adjustment(current: int, status: Status, *, is_growing: bool) -> int:
    resident = status.resident
    if status.is_session_leader and oom_score.is_idle(current):
        growth_since_its_cell = current - oom_score.adjustment(Rank.IDLE, resident)
        if growth_since_its_cell <= IDLE_DRIFT:
            return current  # However much the cell grew, that is over.
    if is_growing:
        return oom_score.adjustment(Rank.GROWING, resident)
    return min(current, oom_score.adjustment(Rank.RUNNING, resident))

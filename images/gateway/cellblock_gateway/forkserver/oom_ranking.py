"""Points Linux's out-of-memory killer at the process that is growing, not the one that is large."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cellblock_gateway.system import process_tags

GROWING_SCORE, STEADY_SCORE = b"1000", b"100"
NOTICEABLE = 1 << 20
# Growth counts for half once the container has grown by this much more, however long that takes.
HALF_LIFE = 32 << 20
PAGE = os.sysconf("SC_PAGE_SIZE")


class Usage(NamedTuple):
    resident: int
    ticks: int


class Growth:
    def __init__(self) -> None:
        self._used = 0
        self._usages: dict[int, Usage] = {}
        self._recent: dict[int, float] = {}

    def blame(self, used: int) -> None:
        """`used` is the container's memory now."""
        rise = used - self._used
        if abs(rise) < NOTICEABLE:
            return
        before, self._usages, self._used = self._usages, _usages(), used
        if rise < 0 or not self._usages:
            return
        grown, worked = {}, {}
        for pid, now in self._usages.items():
            then = before.get(pid, Usage(now.resident, 0))  # A fork is born large, at no cost.
            grown[pid], worked[pid] = max(now.resident - then.resident, 0), now.ticks - then.ticks
        # Copied pages and files in the tmpfs are in nobody's size. They go to the busiest.
        grown[max(worked, key=worked.__getitem__)] += max(rise - sum(grown.values()), 0)
        fading = 0.5 ** (rise / HALF_LIFE)
        self._recent = {pid: self._recent.get(pid, 0) * fading + grown[pid] for pid in grown}
        most = max(self._recent.values())
        for pid, recent in self._recent.items():
            with suppress(OSError):
                score = GROWING_SCORE if recent > most / 2 else STEADY_SCORE
                Path(f"/proc/{pid}/oom_score_adj").write_bytes(score)


def _usages() -> dict[int, Usage]:
    return {
        pid: Usage(int(status[21]) * PAGE, int(status[11]) + int(status[12]))
        for pid, _ in process_tags.processes()
        if (status := process_tags.status(pid))
    }

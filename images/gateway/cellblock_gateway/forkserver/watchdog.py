"""Decides what to end before one session exhausts a limit that all of them share."""

import time
from collections import Counter
from collections.abc import Iterator

from cellblock_gateway.forkserver.oom_ranking import NOTICEABLE, Growth
from cellblock_gateway.system import cgroup, process_tags

PATROL_SECONDS = 0.05
# A kernel that rewrites its data copies gigabytes a second away from its rescue copy.
PRESSED_PATROL_SECONDS = 0.01
PID_PRESSURE = 0.9
MEMORY_PRESSURE = 0.7
MEMORY_WATCHED = 0.4
# A rescue copy that alone holds less than this is not what stands between a cell and the limit.
SMALL_COPY = 32 << 20


class Watchdog:
    def __init__(self) -> None:
        self._pid_limit = cgroup.pid_limit()
        self._memory_limit = cgroup.memory_limit()
        self._oom_kills = cgroup.oom_kills()
        self._growth = Growth()
        self._next_census = 0.0
        self._used_when_weighed = 0
        self.period = PATROL_SECONDS

    def victims(self, rescue_copies: dict[int, int]) -> Iterator[tuple[int, str]]:
        """Tags to end, each with the reason. `rescue_copies` maps pids to tags."""
        used, now = cgroup.memory_used(), time.monotonic()
        if now >= self._next_census:  # These two read all of /proc, and blame needs clock ticks.
            self._next_census = now + PATROL_SECONDS
            yield from self._hoarder_of_pids()
            if used >= MEMORY_WATCHED * self._memory_limit:
                self._growth.blame(used)
        is_pressed = bool(rescue_copies) and used >= MEMORY_PRESSURE * self._memory_limit
        self.period = PRESSED_PATROL_SECONDS if is_pressed else PATROL_SECONDS
        if is_pressed and abs(used - self._used_when_weighed) >= NOTICEABLE:
            self._used_when_weighed = used
            for pid, tag in rescue_copies.items():
                if _held_alone(pid) > SMALL_COPY:
                    yield tag, f"it was dropped to stay under {self._memory_words()}"

    def explain_sigkill(self) -> str | None:
        if cgroup.oom_kills() <= self._oom_kills:
            return None
        self._oom_kills += 1
        return f"it ran out of memory under {self._memory_words()}"

    def _hoarder_of_pids(self) -> Iterator[tuple[int, str]]:
        if cgroup.pids_used() >= PID_PRESSURE * self._pid_limit:
            tasks: Counter[int] = Counter()
            for pid, tag in process_tags.processes():
                if status := process_tags.status(pid):
                    tasks[tag] += int(status[17])
            for tag, count in tasks.most_common(1):
                if count >= self._pid_limit / 4:
                    limit = f"the limit of {self._pid_limit:.0f} (the `pids` setting)"
                    yield tag, f"its {count} processes and threads were exhausting {limit}"

    def _memory_words(self) -> str:
        return f"the limit of {self._memory_limit / 2**20:.0f} MiB (the `memory` setting)"


def _held_alone(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/smaps_rollup") as file:
            return sum(int(line.split()[1]) << 10 for line in file if "Private_Dirty" in line)
    except OSError:
        return 0

"""Decides what to end before one session exhausts a limit that all of them share."""

from collections import Counter
from collections.abc import Iterator

from cellblock_gateway import cgroup, tags
from cellblock_gateway.forkserver.growth import Growth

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

    def victims(self, rescue_copies: dict[int, int]) -> Iterator[tuple[int, str]]:
        """Tags to end, each with the reason. `rescue_copies` maps pids to tags."""
        if cgroup.pids_used() >= PID_PRESSURE * self._pid_limit:
            tasks: Counter[int] = Counter()
            for pid, tag in tags.processes():
                if status := tags.status(pid):
                    tasks[tag] += int(status[17])
            for tag, count in tasks.most_common(1):
                if count >= self._pid_limit / 4:
                    limit = f"the limit of {self._pid_limit:.0f} (the `pids` setting)"
                    yield tag, f"its {count} processes and threads were exhausting {limit}"
        if (used := cgroup.memory_used()) >= MEMORY_WATCHED * self._memory_limit:
            self._growth.blame(used)
        if used >= MEMORY_PRESSURE * self._memory_limit:
            for pid, tag in rescue_copies.items():
                if _held_alone(pid) > SMALL_COPY:
                    yield tag, f"it was dropped to stay under {self._memory_words()}"

    def explain_sigkill(self) -> str | None:
        if cgroup.oom_kills() <= self._oom_kills:
            return None
        self._oom_kills += 1
        return f"it ran out of memory under {self._memory_words()}"

    def _memory_words(self) -> str:
        return f"the limit of {self._memory_limit / 2**20:.0f} MiB (the `memory` setting)"


def _held_alone(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/smaps_rollup") as file:
            return sum(int(line.split()[1]) << 10 for line in file if "Private_Dirty" in line)
    except OSError:
        return 0

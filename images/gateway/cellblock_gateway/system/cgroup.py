"""The container's limits and its use of them, under cgroup v1 or v2."""

import math
import os
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def _words(*candidates: str) -> list[str]:
    for candidate in candidates:
        try:
            return (ROOT / candidate).read_text().split()
        except OSError:
            continue
    return []


def _number(*candidates: str) -> float:
    """A file that is missing, or says `max` or -1, means no limit."""
    words = _words(*candidates)
    return int(words[0]) if words and words[0].isdigit() else math.inf


def _counters(*candidates: str) -> dict[str, int]:
    words = _words(*candidates)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def memory_limit() -> float:
    return _number("memory.max", "memory/memory.limit_in_bytes")


def swap_limit() -> float:
    with_memory = _number("memory/memory.memsw.limit_in_bytes")
    return min(_number("memory.swap.max"), with_memory - memory_limit())


def memory_used() -> int:
    """What the kernel cannot reclaim: no page cache."""
    counters = _counters("memory.stat", "memory/memory.stat")
    return counters.get("anon", counters.get("rss", 0)) + counters.get("shmem", 0)


def oom_kills() -> int:
    return _counters("memory.events", "memory/memory.oom_control").get("oom_kill", 0)


def pid_limit() -> float:
    return _number("pids.max", "pids/pids.max")


def pids_used() -> int:
    return int(next(iter(_words("pids.current", "pids/pids.current")), 0))


def cpu_limit() -> float:
    quota = _words("cpu.max") or _words("cpu/cpu.cfs_quota_us") + _words("cpu/cpu.cfs_period_us")
    return int(quota[0]) / int(quota[1]) if len(quota) > 1 and quota[0].isdigit() else math.inf


def cpus() -> int:
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_limit()))

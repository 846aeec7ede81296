"""What idle sessions cost in memory."""

import asyncio

from contenders.interface import Contender
from measures.checks import warm_session
from measures.starts import PANDAS_AND_PYPLOT
from stopwatch import Stopwatch

SESSIONS = 4
SETTLE = 1.0


async def settled_memory(contender: Contender) -> int:
    """The containers' cgroup memory, less the file cache. Both cgroup versions have these keys."""
    await asyncio.sleep(SETTLE)
    total = 0
    for container in contender.containers():
        memory = container.stats(stream=False, one_shot=True)["memory_stats"]
        total += memory["usage"] - memory["stats"]["active_file"] - memory["stats"]["inactive_file"]
    if not total:
        raise RuntimeError("Found no container to measure")
    return total


async def idle_sessions(contender: Contender, watch: Stopwatch) -> None:
    # The first session also pays for whatever the later ones share.
    await warm_session(contender, PANDAS_AND_PYPLOT)
    before = await settled_memory(contender)
    await asyncio.gather(*(warm_session(contender, PANDAS_AND_PYPLOT) for _ in range(SESSIONS)))
    watch.record("memory", (await settled_memory(contender) - before) / SESSIONS)

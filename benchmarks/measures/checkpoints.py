"""Keeping and copying a session that holds a 500 MB data frame."""

import dill
import numpy as np
import pandas as pd

from contenders.ours import Cellblock, SdkSession
from measures.checks import expect, expect_text, run_checked, warm_session
from measures.memory import settled_memory
from stopwatch import Stopwatch

ROWS, COLUMNS = 6_250_000, 10
LAST = f"{ROWS * COLUMNS - 1.0}\n"
LOAD = (
    "import numpy as np, pandas as pd\n"
    f"frame = pd.DataFrame(np.arange({ROWS * COLUMNS}.0).reshape({ROWS}, {COLUMNS}))"
)
PRINT_LAST = "print(frame.iat[-1, -1])"
FORKS = 10


async def checkpoints(ours: Cellblock, watch: Stopwatch) -> None:
    """A restore or a fork is timed to its first result, so that no work can be put off."""
    session = await warm_session(ours, LOAD)
    for number in watch.rounds(5):
        with watch.lap("checkpoint"):
            await session.handle.checkpoint(f"c{number}")
        await run_checked(session, "del frame")
        with watch.lap("restore"):
            await session.handle.restore(f"c{number}")
            reply = await session.run(PRINT_LAST)
        await expect_text(session, reply, LAST)

    before = await settled_memory(ours)
    forks = []
    for number in range(FORKS):
        with watch.lap("fork"):
            fork = SdkSession(ours.box, await session.handle.fork(f"fork{number}"))
            reply = await fork.run(PRINT_LAST)
        forks.append(fork)
        await expect_text(fork, reply, LAST)
    watch.record("memory", (await settled_memory(ours) - before) / FORKS)
    for fork in forks:
        await fork.close()


async def dill_round_trip(watch: Stopwatch) -> None:
    """On the host and in memory, which is the least that a pickled session can cost."""
    frame = pd.DataFrame(np.arange(float(ROWS * COLUMNS)).reshape(ROWS, COLUMNS))
    for _ in watch.rounds(5):
        with watch.lap():
            copy = dill.loads(dill.dumps(frame))
        expect(copy.equals(frame), True)

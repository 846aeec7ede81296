"""How long a first result takes."""

import asyncio

from contenders.interface import Contender
from measures.checks import expect_text
from stopwatch import Stopwatch

PANDAS = "import pandas as pd"
PANDAS_AND_PYPLOT = "import pandas as pd, matplotlib.pyplot as plt"
# Prints True in an interpreter that has been used before.
FIRST_CELL = "print('used' in globals()); used = True"
PAUSE = 0.5


async def cold_start(contender: Contender, watch: Stopwatch, imports: str = "") -> None:
    for _ in watch.rounds(5):
        await contender.close_sessions()
        await contender.stop()
        with watch.lap():
            await contender.start()
            session = await contender.session()
            reply = await session.run(f"{imports}\n{FIRST_CELL}")
        await expect_text(session, reply, "False\n")


async def new_session(
    contender: Contender, watch: Stopwatch, imports: str = "", pause: float = PAUSE
) -> None:
    # Sessions stay open: closing one would be a pause in which to ready the next.
    for _ in watch.rounds(24):
        await asyncio.sleep(pause)
        with watch.lap():
            session = await contender.session()
            reply = await session.run(f"{imports}\n{FIRST_CELL}")
        await expect_text(session, reply, "False\n")


async def kernel_per_call(contender: Contender, watch: Stopwatch) -> None:
    """Starts a kernel, runs a cell and shuts the kernel down, over and over."""
    for _ in watch.rounds(200):
        with watch.lap():
            session = await contender.open()
            reply = await session.run(FIRST_CELL)
            await session.close()
        await expect_text(session, reply, "False\n")


async def per_call_mode(contender: Contender, watch: Stopwatch) -> None:
    """The same for a contender that does all three in each call."""
    session = await contender.open()
    for _ in watch.rounds(200):
        with watch.lap():
            reply = await session.run(FIRST_CELL)
        await expect_text(session, reply, "False\n")

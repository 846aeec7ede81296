"""Calls to sessions that are already running."""

import asyncio
import io
import time

from PIL import Image

from cellblock import AsyncSandbox
from contenders.interface import Contender, Session
from contenders.ours import Cellblock
from measures.checks import expect, expect_text, run_checked, warm_session
from measures.starts import PANDAS_AND_PYPLOT
from stopwatch import Stopwatch

CROWD = 32


async def round_trips(contender: Contender, watch: Stopwatch) -> None:
    session = await warm_session(contender)
    for series, code, prints in ("print", "print(1)", "1\n"), ("assign", "x = 1", ""):
        for _ in watch.rounds(2000):
            with watch.lap(series):
                reply = await session.run(code)
            await expect_text(session, reply, prints)
    await run_checked(session, "print(x)", "1\n")


async def round_trips_with_pauses(contender: Contender, watch: Stopwatch) -> None:
    """As an agent calls: caches have gone cold, and cellblock has taken a rescue copy."""
    session = await warm_session(contender)
    watch.seconds *= 3
    for _ in watch.rounds(30):
        await asyncio.sleep(0.2)
        with watch.lap():
            reply = await session.run("print(1)")
        await expect_text(session, reply, "1\n")


async def rescue_on_and_off(ours: Cellblock, watch: Stopwatch) -> None:
    """In alternating bursts, since the difference is smaller than a machine's drift."""
    async with AsyncSandbox(**ours.settings, rescue=False) as without:
        sessions = {"on": ours.box.session(), "off": without.session()}
        for _ in watch.rounds(20):
            for series, session in sessions.items():
                for _ in range(200):
                    with watch.lap(series):
                        result = await session.run("print(1)")
                    expect(result.stdout, "1\n")


async def plot(contender: Contender, watch: Stopwatch) -> None:
    session = await warm_session(contender, PANDAS_AND_PYPLOT)

    def drawing(red: int) -> str:
        return f"plt.plot(range(100), color='#{red:02x}0080', lw=4)\n{contender.show_plot}"

    await session.run(drawing(255))
    for red in watch.rounds(100):
        with watch.lap():
            reply = await session.run(drawing(red))
        pngs = (await session.read(reply)).pngs
        expect(len(pngs), 1)
        picture = Image.open(io.BytesIO(pngs[0]), formats=["PNG"]).convert("RGB")
        if (red, 0, 128) not in {colour for _, colour in picture.getcolors(1 << 24)}:
            raise ValueError("The picture does not hold the line that was plotted")


async def crowd(contender: Contender, watch: Stopwatch) -> None:
    """Each session calls again as soon as it has an answer, which must be its own."""
    sessions: list[Session] = []
    # In batches, since a peer can time out when all of them start at once.
    for first in range(0, CROWD, 4):
        batch = (warm_session(contender, f"me = {me}") for me in range(first, first + 4))
        sessions += await asyncio.gather(*batch)

    async def keep_calling(me: int, session: Session) -> None:
        while time.perf_counter() < start + 2 * watch.seconds:
            with watch.lap():
                reply = await session.run("print(me)")
            await expect_text(session, reply, f"{me}\n")

    start = time.perf_counter()
    await asyncio.gather(*(keep_calling(me, session) for me, session in enumerate(sessions)))
    watch.record("rate", len(watch.series["time"]) / (time.perf_counter() - start))

"""How soon a call ends when its cell is interrupted or dies."""

from contenders.ours import Cellblock
from measures.checks import expect, run_checked, warm_session
from stopwatch import Stopwatch


async def interrupt(ours: Cellblock, watch: Stopwatch) -> None:
    session = await warm_session(ours, "import time")
    for _ in watch.rounds(100):
        events = aiter(session.handle.stream("print('running'); time.sleep(60)"))
        while (await anext(events)).kind != "chunk":
            pass
        with watch.lap():
            await session.handle.interrupt()
            *_, result = [event async for event in events]
        expect((result.status, result.state), ("cancelled", "kept"))


async def death(ours: Cellblock, watch: Stopwatch) -> None:
    session = await warm_session(ours)
    for _ in watch.rounds(30):
        # A completed cell earns the session another restart.
        await run_checked(session, "import os; print(1)", "1\n")
        with watch.lap():
            result = await session.run("os._exit(1)")
        expect(result.status, "died")

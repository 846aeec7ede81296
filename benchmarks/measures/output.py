"""Large outputs."""

import asyncio
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from contenders.interface import Contender
from contenders.ours import TIMEOUT, Cellblock
from measures.checks import expect, expect_text, warm_session
from stopwatch import Stopwatch

KILOBYTE = 993  # The padding that makes a line 1,000 bytes long.
FLOOD_LINES = 500_000
STALL = 2.0


def printing(count: int, padding: int) -> str:
    """Lines are numbered, so that one that is missing or out of place shows."""
    if not padding:
        return f"for i in range({count}): print(i)"
    return f"pad = 'x' * {padding}\nfor i in range({count}): print(f'{{i:06}}{{pad}}')"


def printed(numbers: Iterable[int], padding: int) -> Iterator[str]:
    return (f"{i:06}{'x' * padding}\n" if padding else f"{i}\n" for i in numbers)


def checksum(parts: Iterable[bytes]) -> int:
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return total


async def lines(contender: Contender, watch: Stopwatch, count: int, padding: int = 0) -> None:
    session = await warm_session(contender)
    code, wanted = printing(count, padding), "".join(printed(range(count), padding))
    for _ in watch.rounds(10):
        with watch.lap():
            reply = await session.run(code)
        await expect_text(session, reply, wanted)


@contextmanager
def peak_growth(ours: Cellblock, watch: Stopwatch, series: str) -> Iterator[None]:
    """Records the most that the controller or any process in the container grows by."""
    (container,) = ours.containers()
    pids = [int(row[0]) for row in container.top(ps_args="-o pid")["Processes"]]
    processes = [psutil.Process(pid) for pid in (ours.controller_pid, *pids)]
    before = {process: process.memory_info().rss for process in processes}
    growth = [0]
    done = threading.Event()

    def poll() -> None:
        while not done.wait(0.05):
            for process, rss in before.items():
                with suppress(psutil.NoSuchProcess):
                    growth.append(process.memory_info().rss - rss)

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        yield
    finally:
        done.set()
        poller.join()
    watch.record(series, max(growth))


async def flood(ours: Cellblock, watch: Stopwatch) -> None:
    """500 MB: alone, then beside another session's calls, then to a reader that stalls."""
    session, neighbour = await warm_session(ours), await warm_session(ours)
    code = printing(FLOOD_LINES, KILOBYTE)
    wanted = checksum(line.encode() for line in printed(range(FLOOD_LINES), KILOBYTE))

    with peak_growth(ours, watch, "growth"):
        for _ in range(3):
            with watch.lap():
                result = await session.run(code)
    artifact = result.raise_for_status().truncation.artifact
    with tempfile.TemporaryDirectory() as folder:
        await ours.box.artifacts.download(artifact, Path(folder, "output"))
        with Path(folder, "output").open("rb") as file:
            expect(checksum(file), wanted)

    last = range(FLOOD_LINES - 20, FLOOD_LINES)
    for _ in watch.rounds(100):
        with watch.lap("page"):
            page = await ours.box.artifacts.read(artifact, offset=last[0] + 1, limit=len(last))
        expect(page, "".join(printed(last, KILOBYTE)))

    flooding = asyncio.create_task(session.run(code))
    while not flooding.done():
        with watch.lap("neighbour"):
            reply = await neighbour.run("print(1)")
        await expect_text(neighbour, reply, "1\n")
    expect(flooding.result().raise_for_status().truncation.total_lines, FLOOD_LINES)

    streamed, stall = 0, STALL
    with peak_growth(ours, watch, "stalled"):
        async for event in session.handle.stream(code, timeout=TIMEOUT):
            if event.kind == "chunk":
                streamed = zlib.crc32(event.text.encode(), streamed)
                await asyncio.sleep(stall)
                stall = 0
    event.raise_for_status()
    expect(streamed, wanted)

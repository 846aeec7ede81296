"""Times each feature through each front door, at a usual size and at ten times that.

Run it with `benchmarks/run doors [WORKLOAD]... [--door NAME]... [--quick]`.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from cellblock import AsyncSandbox
from contenders.ours import Cellblock, CellblockHttp, CellblockMcp
from report import quantity, table
from stopwatch import Stopwatch
from workloads import WORKLOADS, Workload

DOORS = {"SDK": Cellblock, "HTTP": CellblockHttp, "MCP": CellblockMcp, "CLI": Cellblock}


def spelling(door: str, ours: Any, workload: Workload) -> Callable[[], Awaitable[object]] | None:
    if door == "MCP":
        return workload.mcp and (lambda: ours.client.call_tool(*workload.mcp))
    if door == "CLI":
        return workload.cli and (lambda: asyncio.to_thread(command, workload, ours.environment))
    return lambda: workload.sdk(ours.box)


def command(workload: Workload, environment: dict[str, str]) -> str:
    done = subprocess.run(["cellblock", *workload.cli], env=environment, capture_output=True)
    return (done.stdout + done.stderr).decode()


def text_of(answer: Any) -> str:
    if hasattr(answer, "content"):
        return answer.content[0].text
    return getattr(answer, "text", None) or str(answer)


async def median(door: str, ours: Cellblock, make: Any, size: int, quick: bool) -> float | None:
    watch = Stopwatch(quick)
    watch.seconds /= 2
    async with AsyncSandbox(**ours.settings) as box:
        workload = await make(box, size)
        if ask := spelling(door, ours, workload):
            await ask()
            for _ in watch.rounds(200):
                with watch.lap():
                    answer = await ask()
                if workload.says not in text_of(answer) or getattr(answer, "status", "") == "died":
                    raise ValueError(f"{door} did not say {workload.says!r}: {answer!r:.500}")
        for session in await box.sessions():
            await box.session(session.name).close()
    return statistics.median(watch.series["time"]) if ask else None


async def main(workloads: list[str], doors: list[str], quick: bool) -> None:
    wanted = [each for each in WORKLOADS if each[2].__name__ in workloads]
    lines = [[title.format(f"{size:,}")] for title, size, _ in wanted]
    for door in doors:
        ours = DOORS[door]()
        try:
            await ours.start()
            for line, (_, size, make) in zip(lines, wanted, strict=True):
                print(f"{door}: {make.__name__}", file=sys.stderr)
                times = [await median(door, ours, make, n, quick) for n in (size, 10 * size)]
                line.append(", ".join(quantity(time, "seconds") for time in times if time))
        finally:
            await ours.stop()
    print(table(["At this size, and ten times it", *doors], lines))


if __name__ == "__main__":
    names = [make.__name__ for _, _, make in WORKLOADS]
    parser = argparse.ArgumentParser(prog="benchmarks/run doors", description=__doc__)
    parser.add_argument("workload", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--door", action="append", choices=DOORS, help="may be repeated")
    parser.add_argument("--quick", action="store_true", help="take few samples, for tuning")
    given = parser.parse_args()
    if unknown := set(given.workload) - set(names):
        parser.error(f"no workload is called {min(unknown)!r}; choose from {', '.join(names)}")
    asyncio.run(main(given.workload or names, given.door or list(DOORS), given.quick))

"""A bounded soak: many calls and sessions against `cellblock serve`, with failures mixed in.

It fails on a wrong or crossed result, on a hang, and on growth past the bounds below.
Run it with `benchmarks/run soak [--calls N] [--sessions N]`.
"""

import argparse
import asyncio
import os
import random
import sys
import time
from collections import Counter
from contextlib import aclosing
from pathlib import Path

import psutil
import uvloop

from cellblock import AsyncSandbox, AsyncSession, Chunk
from contenders.ours import CellblockHttp

MIB = 1 << 20
WORKERS = 8
HANG_SECONDS = 60
STORE_BYTES = 64 * MIB
CROWD = 64

# From the end of a warm-up round to the end of the soak, with all sessions closed.
GROWTH_BOUNDS = {
    "controller memory": 32 * MIB,
    "container memory": 64 * MIB,
    "controller descriptors": WORKERS,
    "container descriptors": WORKERS,
    "container processes": 0,
    "temporary files": 0,
    "disk, without the store and the audit log": MIB,
}
SHARES = {
    "value": 970,
    "error": 15,
    "large": 6,
    "disconnect": 4,
    "crash": 3,
    "timeout": 1.5,
    "stuck": 0.5,
}


def require(condition: object, what: object) -> None:
    if not condition:
        raise AssertionError(what)


class Life:
    """One session. Each call stores its own number, so every answer can be checked."""

    def __init__(self, session: AsyncSession) -> None:
        self.session = session
        self.calls = 0
        self.stored: set[int | None] = {None}  # What the kernel may now hold.

    async def step(self, kind: str) -> None:
        self.calls += 1
        mark = f"{self.session.name}:{self.calls}"
        opening = f"print(globals().get('call'), {mark!r}); call = {self.calls}\n"
        if kind == "disconnect":
            events = self.session.stream(opening + "import time; time.sleep(60)", timeout=60)
            async with aclosing(events):
                first = await anext(event async for event in events if isinstance(event, Chunk))
            self._check_opening(first.text, mark)
            return
        code, status = {
            "value": ("call + 1", "ok"),
            "error": ("1 / 0", "error"),
            "large": ("for n in range(2000): print('x' * 999)", "ok"),
            "crash": ("import os; os._exit(1)", "died"),
            "timeout": ("while True: pass", "timeout"),
            "stuck": ("sum(range(10**12))", "timeout"),
        }[kind]
        result = await self.session.run(opening + code, timeout=1 if status == "timeout" else 30)
        require(result.status == status, result)
        if kind == "large":
            require(result.truncation and result.truncation.total_lines == 2001, result.truncation)
            self.stored = {self.calls}
            return
        self._check_opening(result.stdout, mark)
        require(kind != "value" or result.value == str(self.calls + 1), result)
        require((result.state == "kept") == (kind not in ("crash", "stuck")), result)
        if result.state == "restored":
            self.stored = set(range(self.calls))
        elif result.state == "lost":
            await self.session.run("", reset=True)
            self.stored = {None}

    def _check_opening(self, printed: str, mark: str) -> None:
        require(
            printed in {f"{held} {mark}\n" for held in self.stored}, (printed, mark, self.stored)
        )
        self.stored = {self.calls}


async def churn(box: AsyncSandbox, numbers: range, calls_each: int) -> Counter[str]:
    done: Counter[str] = Counter()
    waiting = iter(numbers)

    async def work() -> None:
        for number in waiting:
            kinds = random.Random(number).choices([*SHARES], [*SHARES.values()], k=calls_each)
            async with box.session(f"soak-{number}" if number % 2 else None) as session:
                life = Life(session)
                for kind in kinds:
                    await asyncio.wait_for(life.step(kind), HANG_SECONDS)
                    done[kind] += 1
            if number % 200 == 0:
                print(f"session {number}", file=sys.stderr)

    await asyncio.gather(*(work() for _ in range(WORKERS)))
    return done


async def footprint(ours: CellblockHttp) -> dict[str, int]:
    await asyncio.sleep(6)  # Idle HTTP connections close, and the last kernels are reaped.
    (container,) = ours.containers()
    init = psutil.Process(container.attrs["State"]["Pid"])
    inside, controller = init.children(recursive=True), psutil.Process(ours.controller_pid)
    home = Path(ours.settings["home"])
    sizes = {path: path.stat().st_size for path in home.rglob("*") if path.is_file()}
    stored = sum(size for path, size in sizes.items() if path.is_relative_to(home / "artifacts"))
    logged = sum(size for path, size in sizes.items() if path.name.startswith("audit"))
    require(stored < STORE_BYTES * 1.1, f"the store holds {stored} bytes")
    return {
        "controller memory": controller.memory_info().rss,
        "container memory": sum(process.memory_full_info().pss for process in inside),
        "controller descriptors": controller.num_fds(),
        "container descriptors": sum(process.num_fds() for process in inside),
        "container processes": len(inside),
        "temporary files": len(os.listdir(f"/proc/{init.pid}/root/private")),
        "disk, without the store and the audit log": sum(sizes.values()) - stored - logged,
    }


async def crowd_of_plots(box: AsyncSandbox) -> None:
    sessions = [box.session() for _ in range(CROWD)]
    for number, session in enumerate(sessions):
        result = await session.run(
            f"import matplotlib.pyplot as plt; n = {number}; plt.plot([0, n]);"
        )
        require(len(result.images) == 1, result)
    for number, session in enumerate(sessions):
        result = await session.run("n")
        require((result.value, result.state) == (str(number), "kept"), result)
    print(f"{CROWD} sessions that have each drawn a plot are all alive")
    for session in sessions:
        await session.close()


async def soak(calls: int, sessions: int) -> bool:
    ours = CellblockHttp(max_store_bytes=STORE_BYTES)
    await ours.start()
    try:
        await crowd_of_plots(ours.box)
        await churn(ours.box, range(-50, 0), calls // sessions)
        before, began = await footprint(ours), time.monotonic()
        done = await churn(ours.box, range(sessions), calls // sessions)
        print(
            f"{done.total()} calls in {sessions} sessions, {time.monotonic() - began:.0f} s:",
            dict(done),
        )
        after = await footprint(ours)
    finally:
        await ours.stop()
    for name, bound in GROWTH_BOUNDS.items():
        print(f"{name}: {before[name]} -> {after[name]} (may grow by {bound})")
    return all(after[name] - before[name] <= bound for name, bound in GROWTH_BOUNDS.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--sessions", type=int, default=2000)
    sys.exit(
        0 if uvloop.run(soak(**vars(parser.parse_args()))) else "Something grew past its bound."
    )

"""What the copy of the workspace costs, beside a sandbox that mounts the folder directly."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import docker

from cellblock import AsyncSandbox
from contenders.ours import Cellblock
from measures.checks import expect, warm_session
from measures.output import peak_growth
from stopwatch import Stopwatch

MIB = 1 << 20
FILES_IN_A_FOLDER = 20
FILE_BYTES = 6000
KINDS = {"copy": {}, "direct": {"direct": ["."]}}
INODE = "import os; print(os.stat('large').st_ino)"


def make_project(root: Path, files: int) -> None:
    line = b"print('a line of source, of a usual length')\n"
    for number in range(files):
        folder, name = divmod(number, FILES_IN_A_FOLDER)
        path = root / f"package{folder // 30}/module{folder % 30}/file{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(line * (FILE_BYTES // len(line)))


def make_large_file(root: Path, mebibytes: int) -> None:
    block = os.urandom(MIB)
    with open(root / "large", "wb") as file:
        for _ in range(mebibytes):
            file.write(block)


@asynccontextmanager
async def folder_with(files: int, mebibytes: int = 0) -> AsyncIterator[Path]:
    with tempfile.TemporaryDirectory(prefix="cellblock-") as scratch:
        root = Path(scratch).resolve() / "workspace"
        root.mkdir()
        make_project(root, files)
        make_large_file(root, mebibytes)
        os.sync()
        yield root


@asynccontextmanager
async def sandbox(root: Path, kind: str, keeps_volume: bool = False) -> AsyncIterator[AsyncSandbox]:
    settings = {"workspace": root, "home": root.parent / kind} | KINDS[kind]
    try:
        async with AsyncSandbox(**settings) as box:
            yield box
    finally:
        async with AsyncSandbox(**settings) as box:
            await box.stop_gateway()
        if not keeps_volume:
            labels = {"label": f"cellblock.home={settings['home']}"}
            for volume in docker.from_env().volumes.list(filters=labels):
                volume.remove()
            shutil.rmtree(settings["home"])


async def calls(watch: Stopwatch, files: int) -> None:
    """In alternating bursts, since the difference is smaller than a machine's drift."""
    async with (
        folder_with(files) as root,
        sandbox(root, "copy") as copy,
        sandbox(root, "direct") as direct,
    ):
        boxes = {"copy": copy, "direct": direct}
        for box in boxes.values():
            await box.run("import pandas")  # Waits until the gateway has nothing else to do.
        for _ in watch.rounds(20):
            for kind, box in boxes.items():
                for _ in range(200):
                    with watch.lap(kind):
                        result = await box.run("print(1)")
                    expect(result.stdout, "1\n")
        for number in watch.rounds(100):
            seconds = {}
            for kind, box in boxes.items():
                await box.run("1")  # It takes in the other's write.
                start = time.perf_counter()
                await box.run(f"with open('large', 'w') as f: f.write('{kind} {number}')")
                seconds[kind] = time.perf_counter() - start
                expect((root / "large").read_text(), f"{kind} {number}")
            watch.record("write", seconds["copy"] - seconds["direct"])


async def first_start(watch: Stopwatch, files: int, mebibytes: int) -> None:
    """How much longer it takes than with `direct`, and how long `cp -a` takes."""
    count = "import os; print(sum(len(names) for *_, names in os.walk('.')), end=' ')"
    count += "; print(os.stat('large').st_size)"
    async with folder_with(files, mebibytes) as root:
        for _ in range(1 if watch.quick else 5):
            seconds = {}
            for kind, series in ("direct", "direct"), ("copy", "first"), ("copy", "later"):
                async with sandbox(root, kind, keeps_volume=series == "first") as box:
                    start = time.perf_counter()
                    await box.run("1")
                    seconds[series] = time.perf_counter() - start
                    expect((await box.run(count)).stdout, f"{files + 1} {mebibytes * MIB}\n")
                os.sync()
            for series in "first", "later":
                # A difference can be lost in the noise, and a ratio needs it above zero.
                watch.record(series, max(seconds[series] - seconds["direct"], 0.001))
            with watch.lap("cp"):
                subprocess.run(["cp", "-a", root, root.parent / "cp"], check=True)
            shutil.rmtree(root.parent / "cp")


async def append(ours: Cellblock, watch: Stopwatch) -> None:
    """Code adds a line to a log of 1 GiB. Neither side's file may be replaced by a copy."""
    session, log = await warm_session(ours), ours.workspace / "large"
    try:
        with peak_growth(ours, watch, "growth"):
            make_large_file(ours.workspace, 1024)
            identity = (await session.run(INODE)).stdout, log.stat().st_ino
            for number in watch.rounds(5):
                with watch.lap():
                    await session.run("with open('large', 'a') as log: log.write('line')")
                expect(log.stat().st_size, 1024 * MIB + 4 * (number + 1))
        expect(((await session.run(INODE)).stdout, log.stat().st_ino), identity)
    finally:
        log.unlink()
        await session.run("1")

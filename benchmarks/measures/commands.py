"""The front doors that block: whole commands, and the synchronous SDK."""

import asyncio
import subprocess
from collections.abc import Mapping
from pathlib import Path

import cellblock
from contenders.ours import Cellblock
from measures.checks import expect
from stopwatch import Stopwatch


async def command(*words: str | Path, environment: Mapping[str, str] | None = None) -> str:
    done = await asyncio.to_thread(
        subprocess.run, words, env=environment, capture_output=True, text=True, timeout=120
    )
    if done.returncode:
        raise RuntimeError(f"{words[0]} exited with status {done.returncode}: {done.stderr}")
    return done.stdout


async def cli_run(ours: Cellblock, watch: Stopwatch) -> None:
    words = "cellblock", "run", "--session", "s", "1"
    await command(*words, environment=ours.environment)
    for _ in watch.rounds(30):
        with watch.lap():
            printed = await command(*words, environment=ours.environment)
        expect(printed.strip(), "1")
    await command("cellblock", "session", "close", "s", environment=ours.environment)


async def sync_round_trip(ours: Cellblock, watch: Stopwatch) -> None:
    with cellblock.Sandbox(**ours.settings) as box:
        box.run("pass").raise_for_status()
        for _ in watch.rounds(2000):
            with watch.lap():
                result = box.run("print(1)")
            expect(result.stdout, "1\n")


async def exec_true(ours: Cellblock, watch: Stopwatch) -> None:
    """Ours and `docker exec`, turn and turn about, in the same container."""
    await ours.box.exec(["true"])
    [container] = ours.containers()
    for _ in watch.rounds(60):
        with watch.lap("docker"):
            await command("docker", "exec", container.id, "true")
        with watch.lap():
            done = await ours.box.exec(["true"])
        expect(str(done.exit_code), "0")

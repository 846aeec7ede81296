"""`bash` on the `local` backend when it has no usable Python, and so no kernel to run it in."""

import asyncio
import codecs
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from pathlib import Path
from typing import Literal

from cellblock.cancellation import Stop
from cellblock.kernel.execution import Execution, Printed, Raised
from cellblock.kernel.kernel import OnOutput


async def run_on_host(
    command: str, cwd: Path, env: dict[str, str], stop: Stop, on_output: OnOutput
) -> Execution:
    process = await asyncio.create_subprocess_exec(
        "bash",
        "-c",
        command,
        cwd=cwd,
        env=env,
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
        start_new_session=True,
    )

    async def relay(stream: Literal["stdout", "stderr"]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := await getattr(process, stream).read(1 << 16):
            await on_output(Printed(stream, decoder.decode(data)))
        await on_output(Printed(stream, decoder.decode(b"", True)))

    def kill() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        relaying.cancel()  # Something that left the group may still hold the pipes.

    relaying = asyncio.gather(relay("stdout"), relay("stderr"))
    with stop.watched(kill):
        await asyncio.gather(relaying, process.wait(), return_exceptions=True)
    execution = Execution(started=True, was_stopped=bool(stop.reason))
    if process.returncode and not stop.reason:
        message = f"Command exited with code {process.returncode}"
        execution.error = Raised("CommandFailed", message, [message])
        await on_output(execution.error)
    return execution

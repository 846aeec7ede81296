"""`bash` on the `local` backend when it has no usable Python, and so no kernel to run it in."""

import asyncio
import codecs
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cellblock.cancellation import Stop
from cellblock.kernel.execution import Execution, Output, Printed, Raised


class HostCommand:
    """A command that is running. It is used as a `RunningCell` is."""

    def __init__(self, process: Process, stop: Stop) -> None:
        self.execution = Execution(started=True)
        self._process, self._stop = process, stop
        self._outputs: asyncio.Queue[Output] = asyncio.Queue(4)
        self._reading = asyncio.gather(self._read("stdout"), self._read("stderr"))
        stop.watch(self._kill)

    async def __aiter__(self) -> AsyncIterator[Output]:
        while not (self._reading.done() and self._outputs.empty()):
            taking = asyncio.ensure_future(self._outputs.get())
            await asyncio.wait([taking, self._reading], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if not taking.cancel():
                yield taking.result()
        code = await self._process.wait()
        self.execution.was_stopped = self._stop.reason is not None
        if code and not self.execution.was_stopped:
            message = f"Command exited with code {code}"
            self.execution.error = Raised("CommandFailed", message, [message])
            yield self.execution.error

    async def finish(self) -> None:
        """Kill the command's process group if it is still running, and wait for its end."""
        self._stop.unwatch(self._kill)
        if self._process.returncode is None:
            self._kill()
        await asyncio.gather(self._reading, self._process.wait(), return_exceptions=True)

    async def _read(self, stream: Literal["stdout", "stderr"]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := await getattr(self._process, stream).read(1 << 16):
            await self._outputs.put(Printed(stream, decoder.decode(data)))
        await self._outputs.put(Printed(stream, decoder.decode(b"", True)))

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._reading.cancel()  # Something that left the group may still hold the pipes.


@dataclass
class HostShell:
    """The `Target` of such a call."""

    cwd: Path
    env: dict[str, str]

    async def send(self, code: str, stop: Stop, is_first: bool) -> HostCommand:
        """Start `code` with bash, in a process group of its own and with an empty stdin."""
        process = await asyncio.create_subprocess_exec(
            *("bash", "-c", code),
            cwd=self.cwd,
            env=self.env,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,
        )
        return HostCommand(process, stop)

    def observe(self, output: Output) -> None:
        """There is no session, and so no transcript."""

    async def settle(self, cell: HostCommand) -> bool:
        """Always False: a command that has been started is never started again."""
        return False

"""Jobs: commands and cells that the gateway runs to their end, with or without a controller."""

import asyncio
from abc import ABC, abstractmethod
from typing import override

import orjson
from jupyter_server.services.kernels.connection.base import serialize_msg_to_ws_v1

from cellblock_gateway.protocol import FRAME_HEAD_BYTES, Cause, Ending, JobCell
from cellblock_gateway.server.commands import Process
from cellblock_gateway.server.job_log import KILLED_EXIT_CODE, JobLog
from cellblock_gateway.server.kernel import KernelHandle
from cellblock_gateway.server.relay import Message

INTERRUPTED_EXIT_CODE = 130
GRACE_SECONDS = 2


class Job(ABC):
    """Work that writes to a log until it ends, and then notes there how it ended."""

    def __init__(self, log: JobLog, scratch_id: str) -> None:
        self.log, self.scratch_id = log, scratch_id
        self.released = asyncio.Event()

    async def run(self, seconds: float) -> None:
        """Do the work to its end, stopping it after `seconds`."""
        deadline = asyncio.get_running_loop().call_later(seconds, self.stop, Cause.TIMEOUT)
        try:
            self.log.end(await self._work())
        finally:
            deadline.cancel()

    @abstractmethod
    async def _work(self) -> Ending:
        """Returns once the job's code has stopped, and all of its output is in the log."""

    @abstractmethod
    def stop(self, cause: Cause) -> None:
        """Begin to stop it, and do not wait. The first cause stands."""

    def release(self) -> None:
        """A controller has taken all that the job left."""
        self.released.set()


class CommandJob(Job):
    """It lasts as long as its first process, and takes with it whatever that has started."""

    def __init__(self, log: JobLog, process: Process) -> None:
        super().__init__(log, process.scratch_id)
        self.process = process

    async def _work(self) -> Ending:
        failure = None
        async for block in self.process.read(0):
            failure = failure or self.log.append(block, may_cut=True)
            if failure:
                self.stop(failure)
        ending = await self.process.wait()
        await self.process.kill_survivors()
        await self.process.close_pipes()
        return Ending(failure or ending.cause, ending.exit_code)

    @override
    def stop(self, cause: Cause) -> None:
        self.process.stop(cause)

    @override
    def release(self) -> None:
        super().release()
        self.process.release()


class CellsJob(Job):
    """It is the kernel's client in a controller's place, and sends cells until one fails."""

    def __init__(self, log: JobLog, job_id: str, kernel: KernelHandle, cells: list[JobCell]):
        super().__init__(log, kernel.scratch_id)
        self._kernel, self._cells = kernel, cells
        self._cell_ended = asyncio.Event()
        self._request_id = ""
        self._has_failed = self._is_dead = False
        self._cause: Cause | None = None
        self._stopping: asyncio.Task[None] | None = None
        kernel.job = job_id

    async def _work(self) -> Ending:
        try:
            for cell in self._cells:
                if self._cause or self._is_dead or self._has_failed:
                    break
                self._cell_ended.clear()
                self._request_id = orjson.loads(cell.request[0])["msg_id"]
                self._kernel.submit(self, [part.encode() for part in cell.request])
                await self._cell_ended.wait()
                self._has_failed &= not cell.may_fail
            if self._stopping:
                await self._stopping
        finally:
            self._kernel.job = None
            self._kernel.release(self)
        if self._is_dead:
            return Ending(self._cause or Cause.DIED, KILLED_EXIT_CODE)
        if self._cause:
            return Ending(self._cause, INTERRUPTED_EXIT_CODE)
        return Ending(Cause.EXIT, int(self._has_failed))

    @override
    def stop(self, cause: Cause) -> None:
        if not self._cause and not self.log.model.ending:
            self._cause = cause
            self._stopping = asyncio.create_task(self._interrupt_then_kill())

    async def write(self, messages: list[Message]) -> None:
        """Append each message to the log, behind its length. A full log stops the job."""
        for channel, parts in messages:
            frame = serialize_msg_to_ws_v1(parts, channel)
            head = len(frame).to_bytes(FRAME_HEAD_BYTES, "little")
            if failure := self.log.append(head + frame, may_cut=False):
                self.stop(failure)
            self._note(parts)
        await asyncio.sleep(0)  # A flood must not keep the gateway from its other work.

    def hang_up(self) -> None:
        """The session is being ended."""
        self._cause, self._is_dead = self._cause or Cause.KILLED, True
        self._cell_ended.set()

    def _note(self, parts: list[bytes]) -> None:
        """Sandboxed code may have had a hand in a message, so it can be anything."""
        try:
            kind = orjson.loads(parts[0])["msg_type"]
            if kind not in ("status", "execute_reply"):
                return
            is_ours = orjson.loads(parts[1]).get("msg_id") == self._request_id
            content = orjson.loads(parts[3])
            state = content.get("execution_state")
        except (ValueError, LookupError, TypeError, AttributeError):
            return
        if kind == "execute_reply" and is_ours:
            self._has_failed = content.get("status") != "ok"
        self._is_dead |= state == "dead" and not self._kernel.process.is_alive
        if self._is_dead or (state == "idle" and is_ours):
            self._cell_ended.set()

    async def _interrupt_then_kill(self) -> None:
        for _ in range(2):  # The first is lost if the cell has yet to begin.
            await self._kernel.interrupt()
            try:
                await asyncio.wait_for(self._cell_ended.wait(), GRACE_SECONDS / 2)
                return
            except TimeoutError:
                continue
        await self._kernel.process.kill()

"""A cell that has been sent to a kernel: its outputs as they come, and the means to stop it."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from pydantic_core import to_json

from cellblock.cancellation import Stop
from cellblock.errors import GatewayError
from cellblock.gateway import protocol
from cellblock.gateway.gateway import Gateway, parse
from cellblock.gateway.protocol import Capability, CellReport
from cellblock.kernel import wire
from cellblock.kernel.connection import Connection
from cellblock.kernel.execution import Execution, Output

DRAINED_OUTPUTS = 16
# A cell can send a report of its own, and what a report holds is stored and shown.
MAX_REPORT_BYTES = 16 << 10
END_OF_INPUT = "\x04"  # ipykernel turns this reply into EOFError.


class RunningCell:
    """Iterate over it for the cell's outputs, and then call `finish`, however the loop ended.

    Nothing is read faster than the caller asks, so a slow caller slows the cell. Once `stop` is
    set, a task of its own interrupts the cell and at last kills the kernel. The iteration ends
    when the code has stopped or the connection is lost, and `execution` tells which.
    """

    def __init__(
        self,
        gateway: Gateway,
        kernel_id: str,
        connection: Connection,
        execution: Execution,
        stop: Stop,
        grace: float,
    ) -> None:
        self.execution = execution
        self.report = CellReport()
        self._gateway, self._kernel_id, self._connection = gateway, kernel_id, connection
        self._stop, self._grace = stop, grace
        self._outputs: deque[Output] = deque()
        self._moved = asyncio.Event()
        self._stopping: asyncio.Task[None] | None = None
        stop.watch(self._begin_stopping)

    @property
    def never_ran(self) -> bool:
        """Whether the kernel is known to have died before it began the cell."""
        died_first = self.execution.death is not None and not self.execution.started
        return died_first and self._gateway.can(Capability.EXACT_STATE)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while not self._outputs:
            if self.execution.done:
                raise StopAsyncIteration
            await self._receive()
        return self._outputs.popleft()

    async def drain(self) -> list[Output]:
        """Follow the cell to its end, and finish it. Returns its last few outputs."""
        last: deque[Output] = deque(maxlen=DRAINED_OUTPUTS)
        try:
            async for output in self:
                last.append(output)
        finally:
            await self.finish()
        return list(last)

    async def finish(self) -> None:
        """A cell that was not read to its end may still be running, and counts as disconnected."""
        self._stop.unwatch(self._begin_stopping)
        if not self.execution.done:
            self.execution.disconnected = True
            self._connection.close()
        if self._stopping:
            self._moved.set()
            await self._stopping

    async def _receive(self) -> None:
        message = await self._connection.receive()
        if message is None:
            self.execution.disconnected = True
        else:
            report = message.metadata.get(protocol.METADATA_KEY)
            if report and len(to_json(report)) <= MAX_REPORT_BYTES:
                with suppress(GatewayError):
                    self.report = parse(CellReport, report)
            self._outputs += self.execution.receive(message)
            if message.kind == "input_request":
                reply = wire.Request("input_reply", {"value": END_OF_INPUT}, "stdin")
                await self._connection.send(reply)
        self._moved.set()

    def _begin_stopping(self) -> None:
        self.execution.was_stopped = not self.execution.done
        self._stopping = asyncio.create_task(self._escalate())

    async def _escalate(self) -> None:
        """Interrupt by REST, then by the control channel, then kill."""
        execution, now = self.execution, asyncio.get_running_loop().time
        halfway, end_of_grace = now() + self._grace / 2, now() + self._grace
        # ipykernel loses an interrupt that comes before the cell has started.
        await self._wait_until(lambda: execution.started or execution.done, halfway)
        if not execution.done:
            await self._interrupt()
        if not await self._wait_until(lambda: execution.done, halfway):
            execution.awaits_interrupt_reply = True
            await self._connection.send(wire.Request("interrupt_request", {}, "control"))
        if await self._wait_until(lambda: execution.done, end_of_grace):
            return
        has_answered_nothing = self._gateway.api.is_silent and execution.awaits_interrupt_reply
        if not (execution.answered or has_answered_nothing):
            execution.killed = await self._kill()
        if execution.killed and self._gateway.can(Capability.EXACT_STATE):
            # Its last output comes before the news of its death.
            await self._wait_until(lambda: execution.done, now() + self._grace / 2)
        if not execution.done:
            self._connection.close()

    async def _wait_until(self, condition: Callable[[], bool], deadline: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not condition():
                    self._moved.clear()
                    await self._moved.wait()
        return condition()

    async def _interrupt(self) -> None:
        path = f"/api/kernels/{self._kernel_id}/interrupt"
        with suppress(GatewayError):
            await self._gateway.api.request("POST", path, {}, self._grace / 2)
        if not self._gateway.can(Capability.KILL):
            # Stock ipykernel notices the interrupt of an `await` only when another message comes.
            await self._connection.send(wire.Request("kernel_info_request", {}))

    async def _kill(self) -> bool:
        """False if the gateway did not confirm it, and so the cell may still be running."""
        request = self._gateway.api.request
        try:
            if self._gateway.can(Capability.KILL):
                await request("POST", f"/api/cellblock/kernels/{self._kernel_id}/kill", {})
            else:
                await request("DELETE", f"/api/kernels/{self._kernel_id}")
        except GatewayError:
            return False
        return True

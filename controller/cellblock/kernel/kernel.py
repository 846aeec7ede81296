"""One kernel on a gateway: run a cell, and make sure that it stops."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from cellblock.cancellation import Stop
from cellblock.errors import GatewayError
from cellblock.gateway.gateway import Gateway
from cellblock.kernel import wire
from cellblock.kernel.connection import Connection
from cellblock.kernel.execution import UNEXPLAINED, Execution, Output
from cellblock.settings import Settings

OnOutput = Callable[[Output], Awaitable[None]]

END_OF_INPUT = "\x04"  # ipykernel turns this reply into EOFError.
FORK_SECONDS = 60


async def ignore(_: Output) -> None:
    pass


@dataclass
class Kernel:
    gateway: Gateway
    settings: Settings
    model: dict[str, Any]
    connection: Connection = field(init=False)

    @classmethod
    async def start(cls, gateway: Gateway, settings: Settings, name: str | None = None) -> Self:
        body = {"name": name} if name else {}
        model = await gateway.api.request("POST", "/api/kernels", body, settings.start_timeout)
        if "id" not in model:
            raise gateway.api.misfit()
        return await cls(gateway, settings, model)._connected_or_ended()

    @classmethod
    async def attach(cls, gateway: Gateway, settings: Settings, kernel_id: str) -> Self:
        kernel = cls(
            gateway, settings, await gateway.api.request("GET", f"/api/kernels/{kernel_id}")
        )
        await kernel._connect()
        if kernel.model.get("execution_state") == "dead":
            kernel.connection.death = kernel.model.get("reason") or UNEXPLAINED
        return kernel

    @property
    def id(self) -> str:
        return str(self.model["id"])

    async def run(
        self,
        code: str,
        stop: Stop,
        on_output: OnOutput = ignore,
        *,
        silent: bool = False,
        history: bool = True,
        terms: dict[str, Any] | None = None,
    ) -> Execution:
        """Returns only once the code has stopped, or the connection is lost."""
        content = {
            "code": code,
            "silent": silent,
            "store_history": history and not silent,
            "allow_stdin": True,
            "stop_on_error": False,
        }
        request = wire.Request("execute_request", content, metadata={"cellblock": terms or {}})
        return await self._follow(request, Execution(started=silent), stop, on_output)

    async def wait_until_idle(self, *, interrupt: bool) -> Execution:
        """Let the kernel finish whatever an earlier connection left running, or kill it."""
        with Stop().after(0 if interrupt else self.settings.start_timeout) as stop:
            request = wire.Request("kernel_info_request", {})
            return await self._follow(request, Execution(started=True), stop, ignore)

    async def act(self, action: str, name: str | None = None) -> dict[str, Any]:
        """One of the things that only our gateway can do."""
        path = f"/api/cellblock/kernels/{self.id}/{action}"
        return dict(await self.gateway.api.request("POST", path, {"name": name}, FORK_SECONDS))

    async def replace_process(self, action: str, name: str | None = None) -> str:
        """`restore` or `restart`. Returns the label of the state that the kernel is now in."""
        self.model = await self.act(action, name)
        self.connection.close()
        await self._connect()
        return str(self.model["label"])

    async def fork(self) -> Self:
        return await type(self)(
            self.gateway, self.settings, await self.act("fork")
        )._connected_or_ended()

    async def end(self) -> None:
        self.connection.close()
        await self.gateway.end_kernel(self.id)

    async def _connect(self) -> None:
        self.connection = await self.gateway.api.connect(self.id, self.settings.start_timeout)

    async def _connected_or_ended(self) -> Self:
        try:
            await self._connect()
        except GatewayError:
            await self.gateway.end_kernel(self.id)
            raise
        return self

    async def _follow(
        self, request: wire.Request, execution: Execution, stop: Stop, on_output: OnOutput
    ) -> Execution:
        moved = asyncio.Event()
        stopping: list[asyncio.Task[None]] = []
        with stop.watched(
            lambda: stopping.append(asyncio.create_task(self._stop(execution, moved)))
        ):
            try:
                await self.connection.send(request, execution.id)
                while not execution.done:
                    if (message := await self.connection.receive()) is None:
                        execution.disconnected = True
                        break
                    outputs = execution.receive(message)
                    moved.set()
                    if message.kind == "input_request":
                        reply = wire.Request("input_reply", {"value": END_OF_INPUT}, "stdin")
                        await self.connection.send(reply)
                    for output in outputs:
                        await on_output(output)
            finally:
                if not execution.done:  # `on_output` failed, and the cell may still be running.
                    execution.disconnected = True
                    self.connection.close()
                moved.set()
                await asyncio.gather(*stopping)
        return execution

    async def _stop(self, execution: Execution, moved: asyncio.Event) -> None:
        """Interrupt by REST, then by the control channel, then kill."""
        execution.was_stopped = not execution.done
        began, grace = asyncio.get_running_loop().time(), self.settings.interrupt_grace

        async def reaches(state: Callable[[], bool], seconds: float) -> bool:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(began + seconds):
                    while not state():
                        moved.clear()
                        await moved.wait()
            return state()

        # ipykernel loses an interrupt that comes before the cell has started.
        await reaches(lambda: execution.started or execution.done, grace / 2)
        if not execution.done:
            await self._interrupt(grace / 2)
        if not await reaches(lambda: execution.done, grace / 2):
            execution.awaits_interrupt_reply = True
            await self.connection.send(wire.Request("interrupt_request", {}, "control"))
        if await reaches(lambda: execution.done, grace):
            return
        if not execution.answered:
            execution.killed = await self._kill()
            began = asyncio.get_running_loop().time()
        if not (self.gateway.is_ours and await reaches(lambda: execution.done, grace / 2)):
            self.connection.close()

    async def _interrupt(self, seconds: float) -> None:
        with suppress(GatewayError):
            await self.gateway.api.request("POST", f"/api/kernels/{self.id}/interrupt", {}, seconds)
        if not self.gateway.is_ours:
            # ipykernel notices the interrupt of an `await` only when another message comes.
            await self.connection.send(wire.Request("kernel_info_request", {}))

    async def _kill(self) -> bool:
        """False if the gateway did not confirm it, and so the cell may still be running."""
        request = self.gateway.api.request
        try:
            if self.gateway.is_ours:
                await request("POST", f"/api/cellblock/kernels/{self.id}/kill", {})
            else:
                await request("DELETE", f"/api/kernels/{self.id}")
        except GatewayError:
            return False
        return True

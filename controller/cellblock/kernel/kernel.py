"""One kernel on a gateway, and this process's connection to it."""

from dataclasses import dataclass, field
from typing import Literal, Self

from cellblock.cancellation import Stop
from cellblock.errors import GatewayError
from cellblock.gateway import protocol
from cellblock.gateway.gateway import Gateway, parse
from cellblock.gateway.protocol import ExecutionOptions, KernelModel
from cellblock.kernel import wire
from cellblock.kernel.connection import Connection
from cellblock.kernel.execution import UNEXPLAINED, Execution
from cellblock.kernel.running import RunningCell
from cellblock.settings import Settings

Action = Literal["checkpoint", "delete_checkpoint", "restore", "restart", "fork"]

ACTION_SECONDS = 60


@dataclass
class Kernel:
    """`model` is what the gateway last said of it. Any method may raise `GatewayError`."""

    gateway: Gateway
    settings: Settings
    model: KernelModel
    connection: Connection = field(init=False)

    @classmethod
    async def start(cls, gateway: Gateway, settings: Settings, name: str | None = None) -> Self:
        """A new kernel, of the kernel spec `name` or the gateway's default."""
        body = {"name": name} if name else {}
        model = await gateway.api.request("POST", "/api/kernels", body, settings.start_timeout)
        return await cls(gateway, settings, parse(KernelModel, model))._connected_or_ended()

    @classmethod
    async def attach(cls, gateway: Gateway, settings: Settings, kernel_id: str) -> Self:
        """Connect to a kernel that exists. Raises `KernelGone`."""
        kernel = cls(gateway, settings, await gateway.kernel(kernel_id))
        await kernel._connect()
        if kernel.model.execution_state == "dead":
            kernel.connection.death = kernel.model.cause_of_death or UNEXPLAINED
        return kernel

    @property
    def id(self) -> str:
        """The gateway's id for it, which outlasts a restore or a restart."""
        return self.model.id

    async def send(
        self,
        code: str,
        stop: Stop,
        options: ExecutionOptions | None = None,
        *,
        silent: bool = False,
        history: bool = True,
    ) -> RunningCell:
        """Begin a cell. The caller must `finish` it."""
        request = execute_request(code, options, silent=silent, history=history)
        return await self._begin(request, Execution(started=silent), stop)

    async def wait_until_idle(self, *, interrupt: bool) -> Execution:
        """Let the kernel finish whatever an earlier connection left running, or kill it."""
        with Stop().after(0 if interrupt else self.settings.start_timeout) as stop:
            request = wire.Request("kernel_info_request", {})
            probe = await self._begin(request, Execution(started=True), stop)
            await probe.drain()
        return probe.execution

    async def act(self, action: Action, name: str | None = None) -> None:
        """Change the checkpoints or the process. A refusal is a `Conflict` that says why."""
        self.model = await self._ask(action, name)
        if action in ("restore", "restart"):
            self.connection.close()
            await self._connect()

    async def fork(self) -> Self:
        """A second kernel, with this one's variables."""
        twin = type(self)(self.gateway, self.settings, await self._ask("fork"))
        return await twin._connected_or_ended()

    async def end(self) -> None:
        """Disconnect, and have the gateway end it with its checkpoints. This raises nothing."""
        self.connection.close()
        await self.gateway.end_kernel(self.id)

    async def _begin(self, request: wire.Request, execution: Execution, stop: Stop) -> RunningCell:
        await self.connection.send(request, execution.id)
        grace = self.settings.interrupt_grace
        return RunningCell(self.gateway, self.id, self.connection, execution, stop, grace)

    async def _ask(self, action: Action, name: str | None = None) -> KernelModel:
        path = f"/api/cellblock/kernels/{self.id}/{action}"
        model = await self.gateway.api.request("POST", path, {"name": name}, ACTION_SECONDS)
        return parse(KernelModel, model)

    async def _connect(self) -> None:
        self.connection = await self.gateway.api.connect(self.id, self.settings.start_timeout)

    async def _connected_or_ended(self) -> Self:
        try:
            await self._connect()
        except GatewayError:
            await self.gateway.end_kernel(self.id)
            raise
        return self


def execute_request(
    code: str, options: ExecutionOptions | None, *, silent: bool = False, history: bool = True
) -> wire.Request:
    """Without `options`, those of the kernel's last cell still hold."""
    content = {
        "code": code,
        "silent": silent,
        "store_history": history and not silent,
        "allow_stdin": True,
        "stop_on_error": False,
    }
    metadata: dict[str, object] = {protocol.METADATA_KEY: options or {}}
    return wire.Request("execute_request", content, metadata=metadata)

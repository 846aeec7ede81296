"""Gets kernels from the backend and makes them ready for a session. It keeps one spare."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from cellblock import log
from cellblock.backends import Backend
from cellblock.cancellation import Stop, to_the_end
from cellblock.errors import CellblockError, GatewayError
from cellblock.gateway.api import KernelGone, OutOfDescriptors
from cellblock.gateway.gateway import Gateway
from cellblock.injected import prelude
from cellblock.kernel.execution import Execution, Output, Shown
from cellblock.kernel.kernel import Kernel
from cellblock.sanitiser import sanitise
from cellblock.sessions.modules import Module, find_modules
from cellblock.sessions.records import Record
from cellblock.workspace import MOUNT_POINT

T = TypeVar("T")

DESCRIPTORS_PER_CALL = 8
AT_ONCE = "python3-now"  # Our gateway forks this kernel even while it is still preloading.


class Launcher:
    def __init__(self, backend: Backend, *, keeps_spare: bool) -> None:
        self.backend, self.settings = backend, backend.settings
        self._keeps_spare = keeps_spare and not self.settings.skip_check
        self._spare: asyncio.Task[Kernel | None] | None = None

    async def start(self, record: Record) -> Kernel:
        """A kernel for the session. Modules that fail are noted in its record."""
        require_descriptors()
        modules = find_modules(self.settings.home, self.backend.workspace, record.cwd)
        name = await self.backend.kernel_name(record.cwd)

        async def attempt(gateway: Gateway) -> Kernel | None:
            spare = None if name else await self._take_spare(gateway)
            kernel = spare or await self._blank(gateway, AT_ONCE if gateway.is_ours else name)
            try:
                if await self._furnish(kernel, record, modules):
                    return kernel
            except CellblockError:
                await kernel.end()
                raise
            await kernel.end()
            return None

        while not (kernel := await self._twice(attempt)):
            pass
        return kernel

    async def restart(self, kernel: Kernel, record: Record) -> None:
        """An empty process under the same kernel id, which keeps its checkpoints."""
        modules = find_modules(self.settings.home, self.backend.workspace, record.cwd)
        while True:
            await kernel.replace_process("restart")
            await self._set_up(kernel, prelude.installation())
            if await self._furnish(kernel, record, modules):
                return

    async def attach(self, kernel_id: str) -> Kernel | None:
        with suppress(KernelGone):
            return await self._twice(
                lambda gateway: Kernel.attach(gateway, self.settings, kernel_id)
            )
        return None

    async def enter_fork(self, kernel: Kernel, record: Record) -> None:
        await self._enter(kernel, record, "", {})

    async def end(self, record: Record, kernel: Kernel | None) -> None:
        """End a session's kernel, whether or not this process is connected to it."""
        if kernel:
            kernel.connection.close()
        gateway = None
        with suppress(GatewayError):
            gateway = kernel.gateway if kernel else await self.backend.health()
        if gateway and record.kernel and record.gateway == self.backend.key:
            await gateway.end_kernel(record.kernel)
            if not gateway.is_ours:
                shutil.rmtree(gateway.outbox / record.outbox, ignore_errors=True)
                (gateway.outbox / f"{record.outbox}.json").unlink(missing_ok=True)

    def prepare_spare(self) -> asyncio.Task[Kernel | None] | None:
        async def prepare(gateway: Gateway) -> Kernel | None:
            with suppress(GatewayError, OSError):
                return await self._blank(gateway)
            return None

        if self._keeps_spare and not self._spare and self.backend.gateway:
            self._spare = asyncio.create_task(prepare(self.backend.gateway))
        return self._spare

    async def drop_spare(self, *, for_good: bool = False) -> None:
        self._keeps_spare &= not for_good
        await to_the_end(self._take_spare(None))

    async def _take_spare(self, gateway: Gateway | None) -> Kernel | None:
        spare, self._spare = self._spare, None
        if not spare or not (kernel := await spare):
            return None
        if kernel.gateway is gateway and kernel.connection.is_usable:
            return kernel
        await kernel.end()
        return None

    async def _twice(self, attempt: Callable[[Gateway], Awaitable[T]]) -> T:
        """No cell has been sent yet, so after a 5xx or a dead gateway it is safe to try again."""
        gateway = await self.backend.acquire()
        try:
            return await attempt(gateway)
        except (KernelGone, OutOfDescriptors):
            raise
        except GatewayError:
            self.backend.doubt()
            return await attempt(await self.backend.acquire())

    async def _blank(self, gateway: Gateway, name: str | None = None) -> Kernel:
        with log.phase("kernel"):
            kernel = await Kernel.start(gateway, self.settings, name)
        try:
            with log.phase("prelude"):
                await self._set_up(kernel, prelude.installation())
        except GatewayError:
            await kernel.end()
            raise
        return kernel

    async def _furnish(self, kernel: Kernel, record: Record, modules: list[Module]) -> bool:
        """False if a module took the kernel down. That one is then left out of the next try."""
        root = MOUNT_POINT if kernel.gateway.is_ours else self.backend.workspace.root
        cwd = str(PurePosixPath(root, record.cwd))
        env = self.backend.environment(record.cwd) | record.env
        with log.phase("session"):
            while (report := await self._enter(kernel, record, cwd, env)).get("is_stale"):
                await self._set_up(kernel, prelude.installation())
            for index, module in enumerate(modules):
                if not module.problem:
                    modules[index] = module._replace(problem=await self._load(kernel, module))
                    if not kernel.connection.is_usable:
                        return False
        if not report.get("has_cwd"):
            record.tell(
                f"The gateway does not have {cwd}, so code runs in the gateway's own folder."
            )
        for name, _, problem in modules:
            if problem:
                record.tell(f"The extension module {name} failed: {problem}"[:500])
        return True

    async def _enter(
        self, kernel: Kernel, record: Record, cwd: str, env: dict[str, str]
    ) -> dict[str, Any]:
        report: dict[str, Any] = {}

        async def listen(output: Output) -> None:
            if isinstance(output, Shown):
                report.update(output.data.get(prelude.SETUP_REPORT, {}))

        root = Path("/outbox") if kernel.gateway.is_ours else kernel.gateway.outbox
        started = datetime.fromtimestamp(record.started, UTC).isoformat()
        code = prelude.call(
            "enter",
            cwd=cwd,
            env=env,
            outbox=str(root / outbox_of(kernel, record)),
            session={"name": record.name, "cwd": record.cwd, "started": started},
        )
        record.sender = (await self._set_up(kernel, code, listen, terms=lease_of(record))).sender
        return report

    async def _load(self, kernel: Kernel, module: Module) -> str | None:
        with Stop().after(self.settings.timeout) as stop:
            code = prelude.call("load", name=module.name, source=module.source)
            execution = await kernel.run(code, stop, silent=True)
        if stop.reason:
            return f"it did not finish in {self.settings.timeout:g} seconds"
        return _problem(execution)

    async def _set_up(self, kernel: Kernel, code: str, *listen: Any, **options: Any) -> Execution:
        with Stop().after(self.settings.start_timeout) as stop:
            execution = await kernel.run(code, stop, *listen, silent=True, **options)
        if problem := _problem(execution):
            kind = OutOfDescriptors if "Too many open files" in problem else GatewayError
            raise kind(sanitise(f"A new kernel could not be set up: {problem}"[:500]))
        return execution


def require_descriptors() -> None:
    """A kernel that took this process's last descriptors would leave none to serve its calls."""
    with ExitStack() as held:
        try:
            for _ in range(DESCRIPTORS_PER_CALL):
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise OutOfDescriptors(
                f"No kernel was started: {error.strerror}. Raise this process's `ulimit -n`."
            ) from None


def outbox_of(kernel: Kernel, record: Record) -> str:
    """The session's $ARTIFACTS folder, relative to the gateway's outbox."""
    return f"{kernel.model['family']}/{record.outbox}" if kernel.gateway.is_ours else record.outbox


def lease_of(record: Record) -> dict[str, Any]:
    """An unnamed session keeps the gateway's short lease, and so ends soon after its controller."""
    return {} if record.name.startswith("~") else {"lease": record.idle_timeout}


def _problem(execution: Execution) -> str | None:
    if execution.death or execution.disconnected:
        return f"the kernel died ({execution.death or 'the connection was lost'})"
    return f"{execution.error.name}: {execution.error.value}" if execution.error else None

"""Gets kernels from the backend and makes them ready for a session."""

import asyncio
import logging
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any, TypeVar

from cellblock import log
from cellblock.backends import Backend
from cellblock.cancellation import Stop, to_the_end
from cellblock.errors import GatewayError
from cellblock.gateway import protocol
from cellblock.gateway.api import KernelGone, OutOfDescriptors
from cellblock.gateway.gateway import Gateway
from cellblock.gateway.protocol import Capability, ExecutionOptions
from cellblock.injected import prelude
from cellblock.kernel.execution import Execution, Output, Shown
from cellblock.kernel.kernel import Kernel
from cellblock.models.notices import Notice
from cellblock.sanitiser import sanitise
from cellblock.sessions.modules import Module, find_modules
from cellblock.sessions.record import Record
from cellblock.workspace import MOUNT_POINT

logger = logging.getLogger(__name__)

T = TypeVar("T")

DESCRIPTORS_PER_CALL = 8
# A kernel whose preloaded libraries are stale starts afresh. Once is enough for an honest one.
MAX_FRESH_STARTS = 3
AT_ONCE = "python3-now"  # Our gateway forks this kernel even while it is still preloading.


@dataclass
class Ready:
    """A kernel that has been set up for a session, and what its first result should say."""

    kernel: Kernel
    sender: str | None = None
    notices: list[Notice] = field(default_factory=list)


class KernelSetup:
    """It keeps one spare kernel, started and unused, so that a new session need not wait."""

    def __init__(self, backend: Backend, *, keeps_spare: bool) -> None:
        self.backend, self._settings = backend, backend.settings
        self._keeps_spare = keeps_spare and not self._settings.skip_check
        self._spare: asyncio.Task[Kernel | None] | None = None

    async def start(self, record: Record) -> Ready:
        """A new kernel, in the session's cwd and env, with the extension modules loaded."""
        require_descriptors()
        modules = find_modules(self._settings.home, self.backend.workspace, record.cwd)
        name = await self.backend.kernel_name(record.cwd)

        async def attempt(gateway: Gateway) -> Ready | None:
            spare = None if name else await self._take_spare(gateway)
            is_forked = gateway.can(Capability.CHECKPOINTS)
            kernel = spare or await self._blank(gateway, AT_ONCE if is_forked else name)
            ready = None
            try:
                ready = await self._configure(kernel, record, modules)
            finally:
                if not ready:
                    await kernel.end()
            return ready

        while not (ready := await self._twice(attempt)):
            pass
        return ready

    async def restart(self, kernel: Kernel, record: Record) -> Ready:
        """An empty process under the same kernel id, which keeps its checkpoints."""
        modules = find_modules(self._settings.home, self.backend.workspace, record.cwd)
        while True:
            await kernel.act("restart")
            await self._run(kernel, prelude.installation())
            if ready := await self._configure(kernel, record, modules):
                return ready

    async def attach(self, kernel_id: str) -> Kernel | None:
        """None if the gateway no longer has it."""
        with suppress(KernelGone):
            return await self._twice(
                lambda gateway: Kernel.attach(gateway, self._settings, kernel_id)
            )
        return None

    async def enter_fork(self, kernel: Kernel, record: Record, options: ExecutionOptions) -> Ready:
        """Give a fork its own $ARTIFACTS. It stays in its origin's cwd and env."""
        ready = Ready(kernel)
        await self._enter(ready, record, "", {}, options)
        return ready

    async def end(self, record: Record, kernel: Kernel | None) -> None:
        """End a session's kernel, whether or not this process is connected to it."""
        if kernel:
            kernel.connection.close()
        gateway = kernel.gateway if kernel else None
        if not gateway and record.kernel and record.gateway:
            with suppress(GatewayError):
                gateway = await self.backend.reach(record.gateway)
        if gateway and record.kernel:
            await gateway.end_kernel(record.kernel)
            if not gateway.can(Capability.ARTIFACTS):
                shutil.rmtree(gateway.outbox / record.outbox, ignore_errors=True)
                (gateway.outbox / f"{record.outbox}.json").unlink(missing_ok=True)

    async def abandon(self, record: Record) -> None:
        """Have the gateway end a session's kernel once its job has ended."""
        with suppress(GatewayError):  # Its lease then sees to it.
            if gateway := await self.backend.reach(record.gateway):
                await gateway.abandon_kernel(str(record.kernel))

    def prepare_spare(self) -> asyncio.Task[Kernel | None] | None:
        """Begin to start the spare kernel, if one is kept and there is none."""

        async def prepare(gateway: Gateway) -> Kernel | None:
            try:
                return await self._blank(gateway)
            except (GatewayError, OSError) as error:
                logger.debug("No spare kernel was started: %s", error)
                return None

        gateway = self.backend.gateway
        if self._keeps_spare and not self._spare and gateway and not gateway.api.is_silent:
            self._spare = asyncio.create_task(prepare(gateway))
        return self._spare

    async def drop_spare(self, *, for_good: bool = False) -> None:
        """End the spare kernel, waiting for one that is starting. `for_good` allows no other."""
        if for_good:
            self._keeps_spare = False
        await to_the_end(self._take_spare(None))

    async def _take_spare(self, gateway: Gateway | None) -> Kernel | None:
        spare, self._spare = self._spare, None
        kernel = await spare if spare else None
        if kernel and not (kernel.gateway is gateway and kernel.connection.is_usable):
            await kernel.end()
            return None
        return kernel

    async def _twice(self, attempt: Callable[[Gateway], Awaitable[T]]) -> T:
        """No cell has been sent yet, so after a 5xx or a dead gateway it is safe to try again."""
        gateway = await self.backend.acquire()
        try:
            return await attempt(gateway)
        except (KernelGone, OutOfDescriptors):
            raise
        except GatewayError:
            self.backend.invalidate()
            return await attempt(await self.backend.acquire())

    async def _blank(self, gateway: Gateway, name: str | None = None) -> Kernel:
        with log.phase("kernel"):
            kernel = await Kernel.start(gateway, self._settings, name)
        try:
            with log.phase("prelude"):
                await self._run(kernel, prelude.installation())
        except GatewayError:
            await kernel.end()
            raise
        return kernel

    async def _configure(
        self, kernel: Kernel, record: Record, modules: list[Module]
    ) -> Ready | None:
        """None if a module took the kernel down. That one is then left out of the next try."""
        is_contained = kernel.gateway.can(Capability.CONTAINED)
        root = MOUNT_POINT if is_contained else self.backend.workspace.root
        cwd = str(PurePosixPath(root, record.cwd))
        env = self.backend.environment(record.cwd) | record.env
        ready, options = Ready(kernel), options_for(record)
        with log.phase("session"):
            for _ in range(MAX_FRESH_STARTS):
                report = await self._enter(ready, record, cwd, env, options)
                if not report.get("is_stale"):
                    break
                await self._run(kernel, prelude.installation())
            else:
                raise GatewayError("A new kernel could not be set up: it starts again and again.")
            for index, module in enumerate(modules):
                if not module.problem:
                    modules[index] = module._replace(problem=await self._load(kernel, module))
                    if not kernel.connection.is_usable:
                        return None
        if not report.get("has_cwd"):
            text = f"The gateway does not have {cwd}, so code runs in the gateway's own folder."
            ready.notices.append(Notice("cwd_missing", sanitise(text)))
        for name, _, problem in modules:
            if problem:
                text = sanitise(f"The extension module {name} failed: {problem}"[:500])
                ready.notices.append(Notice("module_failed", text, module=sanitise(name)))
        return ready

    async def _enter(
        self,
        ready: Ready,
        record: Record,
        cwd: str,
        env: dict[str, str],
        options: ExecutionOptions,
    ) -> dict[str, Any]:
        """Hand the kernel to the session, and return the prelude's report on that."""
        kernel = ready.kernel
        outbox = str(kernel.gateway.outbox / record.outbox)
        if kernel.gateway.can(Capability.ARTIFACTS):
            outbox = f"{protocol.OUTBOX}/{kernel.model.scratch_id}/{record.outbox}"
        started = datetime.fromtimestamp(record.started, UTC).isoformat()
        session = {"name": record.name, "cwd": record.cwd, "started": started}
        code = prelude.call("enter", cwd=cwd, env=env, outbox=outbox, session=session)
        execution, outputs = await self._run(kernel, code, options)
        ready.sender = execution.sender
        report: dict[str, Any] = {}
        for output in outputs:
            sent = output.data.get(prelude.SETUP_REPORT) if isinstance(output, Shown) else None
            if isinstance(sent, dict):
                report.update(sent)
        return report

    async def _load(self, kernel: Kernel, module: Module) -> str | None:
        """Returns what went wrong, if anything did."""
        with Stop().after(self._settings.timeout) as stop:
            code = prelude.call("load", name=module.name, source=module.source)
            cell = await kernel.send(code, stop, silent=True)
            await cell.drain()
        if stop.reason:
            return f"it did not finish in {self._settings.timeout:g} seconds"
        return _problem(cell.execution)

    async def _run(
        self, kernel: Kernel, code: str, options: ExecutionOptions | None = None
    ) -> tuple[Execution, list[Output]]:
        """Run code of our own, whose failure is a `GatewayError`."""
        with Stop().after(self._settings.start_timeout) as stop:
            cell = await kernel.send(code, stop, options, silent=True)
            outputs = await cell.drain()
        if problem := _problem(cell.execution):
            kind = OutOfDescriptors if OutOfDescriptors.is_cause_of(problem) else GatewayError
            raise kind(sanitise(f"A new kernel could not be set up: {problem}"[:500]))
        return cell.execution, outputs


def options_for(record: Record) -> ExecutionOptions:
    """An unnamed session keeps the gateway's short lease, and so ends soon after its controller.

    A named one has two clocks. The sweep ends it at its idle timeout and can say so; the lease, of
    the same length, ends it even when no controller is left to sweep.
    """
    lease = record.idle_timeout if record.is_named else None
    return ExecutionOptions(lease=lease, outbox=record.outbox)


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


def _problem(execution: Execution) -> str | None:
    if execution.death or execution.disconnected:
        return f"the kernel died ({execution.death or 'the connection was lost'})"
    return f"{execution.error.name}: {execution.error.value}" if execution.error else None

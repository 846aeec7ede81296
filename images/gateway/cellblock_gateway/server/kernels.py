"""The gateway's table of kernels, behind the methods that Jupyter's REST handlers call."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, override

from jupyter_server.services.kernels.kernelmanager import MappingKernelManager
from tornado.web import HTTPError

from cellblock_gateway.fork_requests import ForkKernel, RemoveFolders
from cellblock_gateway.server.commands import CommandServerClient
from cellblock_gateway.server.forks import ForkRefused, ForkServerClient
from cellblock_gateway.server.kernel import KernelHandle
from cellblock_gateway.server.link import Link


class Kernels(MappingKernelManager):
    """Jupyter's own per-kernel manager is left out: it polls, sleeps, and restarts a dead kernel
    empty, all around ZeroMQ sockets that these kernels do not have."""

    server: ForkServerClient
    commands: CommandServerClient

    def __init__(self, **options: Any) -> None:
        super().__init__(root_dir="/", **options)
        # Whoever is starting the gateway needs time to send a first call.
        self.last_ended = time.monotonic() + 10
        self._commands_running = 0
        self._kept_folders: list[str] = []  # A scratch id for each job that needs its folders.

    @property
    def is_in_use(self) -> bool:
        """Whether there is a kernel, a command or a job."""
        return bool(self._kernels or self._commands_running)

    @contextmanager
    def keeping_awake(self) -> Iterator[None]:
        """The gateway does not end as idle while the block runs."""
        self._commands_running += 1
        try:
            yield
        finally:
            self._commands_running -= 1
            self.last_ended = max(self.last_ended, time.monotonic())

    @contextmanager
    def keeping_folders(self, scratch_id: str) -> Iterator[None]:
        """A kernel's folders stay while the block runs, even if the kernel ends."""
        self._kept_folders.append(scratch_id)
        try:
            yield
        finally:
            self._kept_folders.remove(scratch_id)
            self._remove_folders_if_unused(scratch_id)

    @override
    async def start_kernel(self, kernel_name: str, **_: Any) -> str:  # type: ignore[override]
        try:
            request = ForkKernel(uuid.uuid4().hex[:16], skips_preload=kernel_name == "python3-now")
            return await self._add(self.server.link, request)
        except (ForkRefused, OSError) as error:
            raise HTTPError(500, f"No kernel could be forked: {error}") from None

    async def fork_kernel(self, origin: KernelHandle) -> KernelHandle:
        """A new kernel with the variables and the folders of `origin`. Raises `ForkRefused`."""
        name = ""  # No client can give a checkpoint this name.
        await origin.checkpoint(name, is_for_new_session=True)
        try:
            copy = origin.checkpoints.find(name).fork
            request = ForkKernel(origin.scratch_id, is_new_session=True)
            return self.find(await self._add(copy.link, request))
        finally:
            origin.checkpoints.drop(name)

    @override
    async def shutdown_kernel(self, kernel_id: str, **_: Any) -> None:  # type: ignore[override]
        kernel = self.find(kernel_id)
        del self._kernels[kernel_id]
        self.last_ended = time.monotonic()
        await kernel.end()
        self._remove_folders_if_unused(kernel.scratch_id)

    @override
    async def interrupt_kernel(self, kernel_id: str) -> None:  # type: ignore[override]
        await self.find(kernel_id).interrupt()

    @override
    async def restart_kernel(self, kernel_id: str, **_: Any) -> None:  # type: ignore[override]
        await self.find(kernel_id).restart()

    @override
    def kernel_model(self, kernel_id: str) -> dict[str, Any]:
        return asdict(self.find(kernel_id).model())

    def find(self, kernel_id: str) -> KernelHandle:
        """Raises an `HTTPError` of 404 if there is no such kernel."""
        self._check_kernel_id(kernel_id)
        kernel: KernelHandle = self._kernels[kernel_id]
        return kernel

    async def enforce_leases(self) -> None:
        """End each kernel that is abandoned, and kill the process of each that is overdue."""
        for kernel in list(self._kernels.values()):
            if kernel.is_abandoned and kernel.kernel_id in self:
                await self.shutdown_kernel(kernel.kernel_id)
            elif kernel.is_overdue:
                await kernel.process.kill()

    def _remove_folders_if_unused(self, scratch_id: str) -> None:
        in_use = [*self._kept_folders, *(kernel.scratch_id for kernel in self._kernels.values())]
        if scratch_id not in in_use:
            self.server.ask(RemoveFolders(scratch_id))

    async def _add(self, template: Link, request: ForkKernel) -> str:
        kernel = KernelHandle(str(uuid.uuid4()), request.scratch_id, self.server)
        kernel.process = await kernel.launch(template, request)
        self._kernels[kernel.kernel_id] = kernel
        return kernel.kernel_id

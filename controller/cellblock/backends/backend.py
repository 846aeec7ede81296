"""What the three backends have in common."""

import asyncio
import hashlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from cellblock import log
from cellblock.backends.environment import filtered
from cellblock.backends.guard import Guard
from cellblock.errors import GatewayError
from cellblock.gateway.api import REQUEST_SECONDS, Api
from cellblock.gateway.gateway import Gateway, read_about
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.workspace import Workspace

T = TypeVar("T")


class PythonUnusable(GatewayError):
    """The `local` backend's preflight failed. `bash` still works."""


class Backend(ABC):
    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        self.settings, self.workspace = settings, workspace
        self.gateway: Gateway | None = None  # The last that answered.
        self._is_doubted = False
        self._connecting: asyncio.Task[Gateway] | None = None

    @abstractmethod
    def policy(self) -> object:
        """All that two processes must agree on, beside the workspace, to share a gateway."""

    @abstractmethod
    async def health(self) -> Gateway | None:
        """The gateway, if it is there and answers. This starts nothing."""

    @abstractmethod
    async def _provide(self) -> Gateway:
        """A gateway that is fit for calls."""

    @abstractmethod
    async def shutdown(self) -> bool:
        """Stop the gateway for every process that uses it. False if none was running."""

    @abstractmethod
    async def logs(self) -> str: ...

    @cached_property
    def key(self) -> str:
        identity = (self.settings.backend, self.settings.home, self.workspace.root, self.policy())
        return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]

    @cached_property
    def folder(self) -> Path:
        return private_folder(private_folder(self.settings.home / "gateways") / self.key)

    @cached_property
    def volume_folder(self) -> Path | None:
        """For the records of the sandbox's copy of the workspace. None if it has no copy."""
        return None

    @cached_property
    def guard(self) -> Guard:
        return Guard(self.workspace, self.folder, lenient=bool(self.settings.runtime))

    async def acquire(self) -> Gateway:
        """Every call comes through here, so the usual case does no more than a few `stat`s."""
        if self.gateway and not self._is_doubted and self.guard.is_undisturbed():
            return self.gateway
        if not self._connecting or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting)

    async def preflight(self) -> None:  # noqa: B027
        """Raises `PythonUnusable`."""

    async def can_stop_code(self) -> bool:
        """For a gateway that has fallen silent: whether waiting for it, or replacing it, would
        stop a cell that is running. If not, the cell's caller is not kept waiting."""
        return True

    def doubt(self) -> None:
        """Have the next `acquire` check the gateway again."""
        self._is_doubted = True

    async def kernel_name(self, cwd: str) -> str | None:
        """The kernel spec for a session in `cwd`, if it is not the gateway's default."""
        return None

    def environment(self, cwd: str = ".") -> dict[str, str]:
        return filtered(os.environ, self.settings.pass_env, on_the_host=False)

    async def close(self) -> None:
        """Let go of the gateway, which goes on running."""
        if self._connecting and not self._connecting.done():
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        if self.gateway:
            await self.gateway.api.close()

    async def _connect(self) -> Gateway:
        self._is_doubted = True
        with log.phase("gateway"):
            gateway = await self._provide()
        self._is_doubted = False
        return gateway

    async def _greet(self, url: str, token: str | None, outbox: Path) -> Gateway:
        """The health check. One gateway stays one `Gateway` object for as long as it lives."""
        known = self.gateway
        api = known.api if known and known.api.is_for(url, token) else Api(url, token)
        seconds = min(REQUEST_SECONDS, self.settings.start_timeout)
        try:
            about = read_about(await api.request("GET", "/api/kernelspecs", seconds=seconds))
        except (GatewayError, asyncio.CancelledError):
            if not known or api is not known.api:
                await api.close()
            raise
        return await self._adopt(Gateway(api, about, outbox))

    async def _adopt(self, gateway: Gateway) -> Gateway:
        known = self.gateway
        if known and known.api.is_for(gateway.api.url, gateway.api.token):
            if known.api is not gateway.api:  # Two checks overlapped.
                await gateway.api.close()
                gateway.api = known.api
            if known.about.instance == gateway.about.instance:
                known.about = gateway.about
                return known
        self.gateway = gateway
        if known and known.api is not gateway.api:
            await known.api.close()
        return gateway


async def in_background(work: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, but Ctrl-C need not wait for an image to finish building."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return await asyncio.wrap_future(outcome)

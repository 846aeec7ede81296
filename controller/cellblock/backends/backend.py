"""What sessions ask of whoever runs the gateway."""

import asyncio
import hashlib
import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

from cellblock import log
from cellblock.backends.environment import filtered
from cellblock.errors import GatewayError
from cellblock.gateway.api import REQUEST_SECONDS, Api
from cellblock.gateway.gateway import Gateway, read_about
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.sync.sync import Sync
from cellblock.workspace import Workspace


class PythonUnusable(GatewayError):
    """The `local` backend's preflight failed. `bash` still works."""


def gateway_key(settings: Settings, policy: object) -> str:
    """Names a gateway. `policy` is all else that two processes must agree on, to share one."""
    identity = (settings.backend, settings.home, settings.workspace, policy)
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]


def gateway_folder(home: Path, key: str) -> Path:
    """For one gateway's records. It is made if it is missing."""
    return private_folder(private_folder(home / "gateways") / key)


class Backend(ABC):
    """The way to one workspace's gateway.

    `acquire` hands out the last gateway that answered without asking it again, until `invalidate`
    is called. One run of a gateway stays one `Gateway` object, so `is` tells of a replacement.
    """

    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        self.settings, self.workspace = settings, workspace
        self.gateway: Gateway | None = None  # The last that answered.
        self._needs_check = False
        self._connecting: asyncio.Task[Gateway] | None = None

    @property
    @abstractmethod
    def key(self) -> str:
        """The `gateway_key` of these settings, which a session's record keeps."""

    @cached_property
    def folder(self) -> Path:
        """Where in CELLBLOCK_HOME this gateway's records are. It is made on first use."""
        return gateway_folder(self.settings.home, self.key)

    @property
    def volume_folder(self) -> Path | None:
        """For the records of the sandbox's copy of the workspace. None if it has no copy."""
        return None

    @cached_property
    def sync(self) -> Sync:
        """What keeps the host's folder and this gateway's volume in step, if it has one."""
        return Sync(self.workspace, self.settings, self.volume_folder, self._reconnect)

    @property
    def is_ready(self) -> bool:
        """Whether `acquire` would return at once."""
        return self.gateway is not None and not self._needs_check

    async def acquire(self) -> Gateway:
        """A gateway for calls, started if need be. Raises `GatewayError`."""
        if self.gateway and self.is_ready:
            return self.gateway
        if not self._connecting or self._connecting.done():
            # A task, so that a start goes on for the others when one caller is cancelled.
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting)

    def invalidate(self) -> None:
        """Have the next `acquire` check the gateway again."""
        self._needs_check = True

    @abstractmethod
    async def health(self) -> Gateway | None:
        """The gateway, if it is there and answers. This starts nothing."""

    async def reach(self, key: str) -> Gateway | None:
        """As `health`, for the gateway with that key, whatever the settings are by now."""
        return await self.health() if key == self.key else None

    async def has_ended(self, key: str) -> bool:
        """For a gateway that does not answer: whether it is known to be gone, and not just slow."""
        return key != self.key

    def others(self) -> list["Backend"]:
        """One for each gateway that this workspace was given under other settings."""
        return []

    async def can_stop_code(self) -> bool:
        """For a gateway that has fallen silent: whether waiting for it, or replacing it, would
        stop a cell that is running. If not, the cell's caller is not kept waiting."""
        return True

    @abstractmethod
    async def shutdown(self) -> bool:
        """Stop the gateway for every process that uses it. False if none was running."""

    @abstractmethod
    async def logs(self) -> str:
        """The end of the gateway's log. It is untrusted."""

    async def preflight(self) -> None:  # noqa: B027
        """Raises `PythonUnusable`."""

    async def kernel_name(self, cwd: str) -> str | None:
        """The kernel spec for a session in `cwd`, if it is not the gateway's default."""
        return None

    def environment(self, cwd: str = ".") -> dict[str, str]:
        """What a session in `cwd` gets of this process's variables."""
        return filtered(os.environ, self.settings.pass_env, on_the_host=False)

    async def close(self) -> None:
        """Let go of the gateway, which goes on running."""
        if self._connecting and not self._connecting.done():
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        if "sync" in vars(self):
            await self.sync.close()
        if self.gateway:
            await self.gateway.api.close()

    @abstractmethod
    async def _find_or_start(self) -> Gateway:
        """What `acquire` does when it cannot trust the last gateway."""

    async def _connect(self) -> Gateway:
        self._needs_check = True
        self.sync.prepare()
        with log.phase("gateway"):
            gateway = await self._find_or_start()
        with log.phase("workspace"):
            await self.sync.attach(gateway)
        self._needs_check = False
        return gateway

    async def _reconnect(self) -> None:
        self.invalidate()
        await self.acquire()

    async def _probe(self, url: str, token: str | None) -> Gateway:
        """The health check. Raises `GatewayError`."""
        known = self.gateway
        api = known.api if known and known.api.is_for(url, token) else Api(url, token)
        seconds = min(REQUEST_SECONDS, self.settings.start_timeout)
        try:
            about = read_about(await api.request("GET", "/api/kernelspecs", seconds=seconds))
        except (GatewayError, asyncio.CancelledError):
            if not known or api is not known.api:
                await api.close()
            raise
        return await self._remember(Gateway(api, about, self.folder / "outbox"))

    async def _remember(self, gateway: Gateway) -> Gateway:
        """Returns the object that already stands for this run of the gateway, if there is one."""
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

"""Lets every process with one workspace and policy share one gateway."""

import asyncio
import logging
import secrets
from pathlib import Path

from typing_extensions import override

from cellblock.backends.backend import Backend
from cellblock.backends.provisioner import RECORD_NAME, GatewayRecord, Provisioner, State
from cellblock.errors import GatewayError
from cellblock.gateway.api import OutOfDescriptors
from cellblock.gateway.gateway import Gateway, VersionMismatch
from cellblock.gateway.protocol import Capability
from cellblock.settings import Settings
from cellblock.storage import locked
from cellblock.workspace import Workspace

logger = logging.getLogger(__name__)

# How long a gateway that is still running may stay silent before it is replaced.
SILENT_SECONDS = 30


def provisioner_for(
    backend: str, settings: Settings, workspace: Workspace, key: str | None = None
) -> Provisioner:
    if backend == "local":
        from cellblock.backends.local.provisioner import LocalProvisioner

        return LocalProvisioner(settings, workspace, key)
    from cellblock.backends.docker.provisioner import DockerProvisioner

    return DockerProvisioner(settings, workspace, key)


class SharedBackend(Backend):
    """A gateway that cellblock starts, and that `gateway.json` tells other processes about.

    Anyone may read the record. Only the holder of `gateway.lock` starts or removes a gateway.
    """

    def __init__(self, provisioner: Provisioner) -> None:
        super().__init__(provisioner.settings, provisioner.workspace)
        self._provisioner = provisioner
        self._others: dict[str, Backend] = {}

    @property
    @override
    def key(self) -> str:
        return self._provisioner.key

    @property
    @override
    def volume_folder(self) -> Path | None:
        return self._provisioner.volume_folder

    @override
    async def health(self) -> Gateway | None:
        record = GatewayRecord.read(self.folder)
        return await self._answering(record) if record else None

    @override
    async def reach(self, key: str) -> Gateway | None:
        backend = self if key == self.key else self._other(key)
        return await backend.health() if backend else None

    @override
    async def has_ended(self, key: str) -> bool:
        if key != self.key:
            other = self._other(key)
            return not other or await other.has_ended(key)
        record = GatewayRecord.read(self.folder)
        return not record or await self._provisioner.state(record) is State.ENDED

    @override
    def others(self) -> list[Backend]:
        keys = sorted(folder.name for folder in self.folder.parent.iterdir())
        found = (self._other(key) for key in keys if key != self.key)
        return [backend for backend in found if backend]

    async def can_stop_code(self) -> bool:
        """Nothing runs in a paused container, and whoever paused it wants it kept."""
        record = GatewayRecord.read(self.folder)
        return not record or await self._provisioner.state(record) is not State.PAUSED

    @override
    async def shutdown(self) -> bool:
        if self.volume_folder:
            await self.sync.finish_before_stop(self.health)
        async with locked(self.folder / "gateway.lock"):
            return await self._remove()

    @override
    async def logs(self) -> str:
        return await self._provisioner.logs(GatewayRecord.read(self.folder))

    @override
    async def close(self) -> None:
        await super().close()
        self._provisioner.close()
        for other in self._others.values():
            await other.close()

    def _other(self, key: str) -> Backend | None:
        record = GatewayRecord.read(self.folder.parent / key)
        if not record or record.workspace != str(self.workspace.root):
            return None
        if key not in self._others:
            provisioner = provisioner_for(record.backend, self.settings, self.workspace, key)
            self._others[key] = SharedBackend(provisioner)
        return self._others[key]

    async def _find_or_start(self) -> Gateway:
        if gateway := await self.health():
            return gateway
        async with locked(self.folder / "gateway.lock"):
            # Whoever held the lock before us may have started one, or it may only have been slow.
            record = GatewayRecord.read(self.folder)
            if record and (gateway := await self._wait_if_running(record)):
                return gateway
            await self._remove()
            return await self._start()

    async def _answering(self, record: GatewayRecord) -> Gateway | None:
        try:
            return await self._probe(self._provisioner.address(record), record.token)
        except (OutOfDescriptors, VersionMismatch):
            raise  # Starting another would not help, and others may be using this one.
        except GatewayError:
            return None

    async def _wait_if_running(self, record: GatewayRecord) -> Gateway | None:
        """Removing a gateway ends every process's sessions, so a slow one is given time."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + min(SILENT_SECONDS, self.settings.start_timeout)
        while (state := await self._provisioner.state(record)) is not State.ENDED:
            if state is State.PAUSED:
                raise GatewayError(
                    f"The sandbox's container is paused. Run `docker unpause {record.handle[:12]}`,"
                    " or end it with `cellblock gateway stop`."
                )
            if gateway := await self._answering(record):
                return gateway
            if clock() > deadline:
                logger.warning("the gateway has stopped answering, and is being replaced")
                break
            await asyncio.sleep(0.1)
        return None

    async def _start(self) -> Gateway:
        record = GatewayRecord(
            secrets.token_hex(32), backend=self.settings.backend, workspace=str(self.workspace.root)
        )
        try:
            await self._provisioner.start(record)
            gateway = await self._wait_for_start(record)
            if self._provisioner.is_contained and not gateway.can(Capability.CONTAINED):
                raise GatewayError(
                    "The `image` setting must name an image built on cellblock's own."
                )
        except GatewayError:
            await self._provisioner.remove()
            raise
        finally:
            self._provisioner.finish_start()
        record.write(self.folder)
        return gateway

    async def _wait_for_start(self, record: GatewayRecord) -> Gateway:
        clock = asyncio.get_running_loop().time
        deadline, next_look = clock() + self.settings.start_timeout, clock() + 1
        while not (gateway := await self._answering(record)):
            if clock() > next_look:
                if await self._provisioner.state(record) is State.ENDED:
                    log = await self._provisioner.logs(record)
                    raise GatewayError(f"The gateway ended as it started. It said:\n{log[-2000:]}")
                next_look = clock() + 0.25
            if clock() > deadline:
                raise GatewayError(
                    f"The gateway did not answer within {self.settings.start_timeout:g} seconds "
                    "(the `start_timeout` setting)."
                )
            await asyncio.sleep(0.01)
        return gateway

    async def _remove(self) -> bool:
        self.invalidate()
        was_running = await self._provisioner.remove()
        (self.folder / RECORD_NAME).unlink(missing_ok=True)
        return was_running

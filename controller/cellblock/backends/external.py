"""The `external` backend: a gateway that someone else runs, as under compose."""

import asyncio
from contextlib import suppress
from pathlib import Path

from cellblock.backends.backend import Backend
from cellblock.errors import InvalidRequest, Refused
from cellblock.gateway.api import Unreachable
from cellblock.gateway.gateway import Gateway
from cellblock.storage import private_folder

RESTART_SECONDS = 15


class ExternalBackend(Backend):
    def policy(self) -> object:
        return self.settings.gateway_url

    async def health(self) -> Gateway | None:
        with suppress(Unreachable):
            return await self._reach()
        return None

    async def _provide(self) -> Gateway:
        gateway = await self._wait_for_restart() if self._door else await self._reach()
        if breaches := await asyncio.to_thread(self.guard.breaches, gateway.about):
            raise Refused(
                f"The gateway does not protect {', '.join(map(repr, breaches[:5]))} in the "
                "workspace, so it takes no calls. Run scripts/up, which makes the mounts."
            )
        return gateway

    async def can_stop_code(self) -> bool:
        return False

    async def shutdown(self) -> bool:
        raise InvalidRequest(self._not_ours("stop gateway"))

    async def logs(self) -> str:
        raise InvalidRequest(self._not_ours("logs gateway"))

    @property
    def _door(self) -> Path | None:
        url = str(self.settings.gateway_url)
        return Path(url.removeprefix("unix://")).parent if url.startswith("unix://") else None

    async def _reach(self) -> Gateway:
        token = self.settings.gateway_token
        outbox = (
            self._door.parent / "outbox" if self._door else private_folder(self.folder / "outbox")
        )
        if self._door and not token:
            with suppress(OSError):
                token = (self._door / "token").read_text().strip()
        return await self._greet(str(self.settings.gateway_url), token, outbox)

    async def _wait_for_restart(self) -> Gateway:
        """Docker restarts compose's gateway when it ends, and when it has lost a mount."""
        deadline = asyncio.get_running_loop().time() + RESTART_SECONDS
        while self._door and self._door.is_dir() and asyncio.get_running_loop().time() < deadline:
            if (gateway := await self.health()) and not gateway.about.lost_mounts:
                return gateway
            await asyncio.sleep(0.05)
        return await self._reach()

    def _not_ours(self, command: str) -> str:
        return (
            f"The gateway at {self.settings.gateway_url} is run by someone else. "
            f"Under compose, use: docker compose {command}"
        )

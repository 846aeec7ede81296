"""The `external` backend: a gateway that someone else runs, as under compose."""

import asyncio
from functools import cached_property
from pathlib import Path

from typing_extensions import override

from cellblock.backends.backend import Backend, gateway_key
from cellblock.errors import InvalidRequest
from cellblock.gateway.api import Unreachable
from cellblock.gateway.gateway import Gateway
from cellblock.storage import private_folder, stored_token

RESTART_SECONDS = 15


class ExternalBackend(Backend):
    """It has no lock and no record, and starts and stops nothing."""

    @cached_property
    @override
    def key(self) -> str:
        return gateway_key(self.settings, self.settings.gateway_url)

    @cached_property
    def volume_folder(self) -> Path | None:
        """cellblock's own gateway, which has a volume, listens only on a Unix socket."""
        return private_folder(self.folder / "volume") if self._socket else None

    @override
    async def health(self) -> Gateway | None:
        try:
            return await self._ask()
        except Unreachable:
            return None

    @override
    async def can_stop_code(self) -> bool:
        return False

    @override
    async def shutdown(self) -> bool:
        raise self._run_by_someone_else("stop gateway")

    @override
    async def logs(self) -> str:
        raise self._run_by_someone_else("logs gateway")

    async def _find_or_start(self) -> Gateway:
        """Docker restarts compose's gateway when it ends, and its socket's folder stays."""
        if self._socket and self._socket.parent.is_dir():
            clock = asyncio.get_running_loop().time
            deadline = clock() + RESTART_SECONDS
            while clock() < deadline:
                if gateway := await self.health():
                    return gateway
                await asyncio.sleep(0.05)
        return await self._ask()

    async def _ask(self) -> Gateway:
        private_folder(self.folder / "outbox")
        return await self._probe(str(self.settings.gateway_url), self._token)

    @property
    def _socket(self) -> Path | None:
        url = str(self.settings.gateway_url)
        return Path(url.removeprefix("unix://")) if url.startswith("unix://") else None

    @cached_property
    def _token(self) -> str | None:
        """Compose's gateway is given no token, and keeps to the first that it is shown."""
        if self._socket and not self.settings.gateway_token:
            return stored_token(self.folder / "token")
        return self.settings.gateway_token

    def _run_by_someone_else(self, command: str) -> InvalidRequest:
        return InvalidRequest(
            f"The gateway at {self.settings.gateway_url} is run by someone else. "
            f"Under compose, use: docker compose {command}"
        )

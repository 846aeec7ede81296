"""`AsyncSandbox`, from which the rest of the SDK hangs."""

import secrets
from contextlib import suppress
from typing import Any, Self, Unpack

from cellblock import log
from cellblock.client.transport import transport_for
from cellblock.errors import CellblockError, InvalidSetting
from cellblock.frontends.sdk.arguments import AnyPath
from cellblock.frontends.sdk.session import AsyncSession
from cellblock.frontends.sdk.stores import AsyncArtifacts, AsyncFiles, AsyncNotebooks
from cellblock.frontends.tools import AsyncTools
from cellblock.models import operations as ops
from cellblock.models.base import Nothing
from cellblock.models.gateways import GatewayStatus
from cellblock.models.sessions import SessionInfo
from cellblock.settings import SettingKeywords, Settings


class AsyncSandbox:
    """Any setting can be a keyword. Nothing starts until the first call, or `warm_up`."""

    def __init__(
        self, workspace: AnyPath | None = None, **settings: Unpack[SettingKeywords]
    ) -> None:
        self.transport = transport_for(_settings({"workspace": workspace, **settings}))
        self.artifacts = AsyncArtifacts(self.transport)
        self.files = AsyncFiles(self.transport)
        self.notebooks = AsyncNotebooks(self.transport)
        self._unnamed: set[AsyncSession] = set()
        self._own = self.session()
        self.tools = AsyncTools(self.transport, self._own.name)
        self.run, self.stream, self.bash = self._own.run, self._own.stream, self._own.bash
        self.interrupt, self.checkpoint = self._own.interrupt, self._own.checkpoint
        self.restore, self.fork = self._own.restore, self._own.fork

    @classmethod
    def connect(cls, url: str, token: str | None = None) -> Self:
        """The same interface, against a controller that is running."""
        return cls(url=url or "", token=token)

    def session(
        self,
        name: str | None = None,
        *,
        cwd: AnyPath | None = None,
        env: dict[str, str] | None = None,
    ) -> AsyncSession:
        """A named session outlives this sandbox. One with no name is closed with it."""
        if name is not None:
            return AsyncSession(self.transport, name, cwd, env, set())
        return AsyncSession(self.transport, f"~{secrets.token_hex(8)}", cwd, env, self._unnamed)

    async def sessions(self) -> list[SessionInfo]:
        return (await self.transport.perform(ops.LIST_SESSIONS, Nothing())).sessions

    async def warm_up(self) -> None:
        """Start the gateway and a spare kernel, so that the first call need not."""
        await self.transport.perform(ops.WARM_UP, Nothing())

    async def gateway_status(self) -> GatewayStatus:
        return await self.transport.perform(ops.GATEWAY_STATUS, Nothing())

    async def stop_gateway(self) -> None:
        """End the workspace's gateway, and so every session on it, in any process."""
        await self.transport.perform(ops.STOP_GATEWAY, Nothing())

    async def close(self) -> None:
        await self.tools.close()
        for session in list(self._unnamed):
            with suppress(CellblockError):  # A controller that is out of reach ends them in time.
                await session.close()
        await self.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _settings(keywords: dict[str, Any]) -> Settings:
    """A running controller has its own workspace and policy, and would ignore these in silence.

    So a keyword that describes a sandbox outranks CELLBLOCK_URL, as keywords outrank variables.
    """
    settings = Settings.load(**keywords)
    log.configure(settings)
    given = {name for name, value in keywords.items() if value is not None}
    if not (own := sorted(given - {"url", "token", "home"})):
        return settings
    if "url" in given:
        raise InvalidSetting(
            f"The controller at {settings.url} has its own settings. "
            f"Leave out url, or set {', '.join(own)} where it is started."
        )
    return settings.model_copy(update={"url": None})

"""`AsyncSandbox`, from which the rest of the SDK hangs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

from cellblock import log
from cellblock.client.transport import transport_for
from cellblock.errors import CellblockError, InvalidSetting
from cellblock.frontends.sdk.arguments import AnyPath, as_command, as_text
from cellblock.frontends.sdk.jobs import AsyncJobs
from cellblock.frontends.sdk.session import AsyncSession, AsyncSessionMethods
from cellblock.frontends.sdk.stores import AsyncArtifacts, AsyncFiles, AsyncNotebooks
from cellblock.frontends.tools import AsyncTools
from cellblock.models import operations as ops
from cellblock.models.base import Nothing
from cellblock.models.gateways import GatewayStatus
from cellblock.models.jobs import ExecRequest, ExecResult
from cellblock.models.sessions import SessionInfo
from cellblock.settings import SettingKeywords, Settings


class AsyncSandbox(AsyncSessionMethods):
    """A place to run code, with `workspace` (by default the current folder) as its files.

        async with AsyncSandbox("project", memory="2g") as box:
            print((await box.run("6 * 7")).text)

    `run` and the like use a session of the sandbox's own, and `session` gives others. Any setting
    can be a keyword. Nothing starts until the first call, or `warm_up`. Raises `InvalidSetting`.
    """

    def __init__(
        self, workspace: AnyPath | None = None, **settings: Unpack[SettingKeywords]
    ) -> None:
        transport = transport_for(_settings({"workspace": workspace, **settings}))
        super().__init__(transport, None, None, None, set())
        self.artifacts = AsyncArtifacts(transport)
        self.files = AsyncFiles(transport)
        self.jobs = AsyncJobs(transport)
        self.notebooks = AsyncNotebooks(transport)
        self.tools = AsyncTools(transport, self._ref.session)

    @classmethod
    def connect(cls, url: str, token: str | None = None) -> Self:
        """The same interface, against the server at `url`. `token` defaults to the setting."""
        return cls(url=url or "", token=token)

    def session(
        self,
        name: str | None = None,
        *,
        cwd: AnyPath | None = None,
        env: dict[str, str] | None = None,
    ) -> AsyncSession:
        """A named session outlives this sandbox. One with no name is closed with it."""
        return AsyncSession(self.transport, name, cwd, env, self._unnamed_in_use)

    async def exec(
        self,
        command: str | Sequence[AnyPath],
        *,
        stdin: bytes | str = b"",
        env: dict[str, str] | None = None,
        cwd: AnyPath | None = None,
        timeout: float | None = None,
    ) -> ExecResult:
        """Run a program with its arguments, or text for bash, and return exactly what it wrote.

        It belongs to no session. A command that fails or times out gives a result too.
        """
        request = ExecRequest.of(
            command=as_command(command),
            stdin=stdin.encode() if isinstance(stdin, str) else stdin,
            env=env,
            cwd=as_text(cwd),
            timeout=timeout,
        )
        return await self.transport.perform(ops.EXEC, request)

    async def sessions(self) -> list[SessionInfo]:
        """The live sessions: the named ones of any process, and this controller's unnamed."""
        return (await self.transport.perform(ops.LIST_SESSIONS, Nothing())).sessions

    async def warm_up(self) -> None:
        """Start the gateway and a spare kernel, so that the first call need not."""
        await self.transport.perform(ops.WARM_UP, Nothing())

    async def gateway_status(self) -> GatewayStatus:
        """Whether the gateway is running, and what it can do. This starts nothing."""
        return await self.transport.perform(ops.GATEWAY_STATUS, Nothing())

    async def stop_gateway(self) -> None:
        """End the workspace's gateway, and so every session on it, in any process."""
        await self.transport.perform(ops.STOP_GATEWAY, Nothing())

    async def close(self) -> None:
        """Stop running calls and end the unnamed sessions. Named ones, and the gateway, go on."""
        await self.tools.close()
        for session in list(self._unnamed_in_use):
            with suppress(CellblockError):  # A controller that is out of reach ends them in time.
                await session._close_session()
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

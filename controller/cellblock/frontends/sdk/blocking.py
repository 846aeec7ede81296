"""The sync SDK: each class is its async twin, across a bridge."""

import atexit
from collections.abc import Generator
from typing import Self, Unpack

from cellblock.frontends.sdk.arguments import AnyPath, Cells
from cellblock.frontends.sdk.bridge import Blocking, Bridge, blocking
from cellblock.frontends.sdk.sandbox import AsyncSandbox
from cellblock.frontends.sdk.session import AsyncSession
from cellblock.frontends.sdk.stores import AsyncArtifacts, AsyncFiles, AsyncNotebooks
from cellblock.frontends.tools import AsyncTools
from cellblock.models.calls import Progress, Result
from cellblock.settings import SettingKeywords


class Session(Blocking[AsyncSession]):
    run = blocking(AsyncSession.run)
    bash = blocking(AsyncSession.bash)
    interrupt = blocking(AsyncSession.interrupt)
    checkpoint = blocking(AsyncSession.checkpoint)
    restore = blocking(AsyncSession.restore)
    close = blocking(AsyncSession.close)

    @property
    def name(self) -> str:
        return self._inner.name

    def stream(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> Generator[Progress | Result, None, None]:
        return self._bridge.iterate(self._inner.stream(cells, timeout=timeout, reset=reset))

    def fork(self, name: str) -> "Session":
        return Session(blocking(AsyncSession.fork)(self, name), self._bridge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Artifacts(Blocking[AsyncArtifacts]):
    read = blocking(AsyncArtifacts.read)
    page = blocking(AsyncArtifacts.page)
    download = blocking(AsyncArtifacts.download)
    delete = blocking(AsyncArtifacts.delete)
    list = blocking(AsyncArtifacts.list)


class Files(Blocking[AsyncFiles]):
    put = blocking(AsyncFiles.put)
    get = blocking(AsyncFiles.get)
    download = blocking(AsyncFiles.download)
    list = blocking(AsyncFiles.list)


class Notebooks(Blocking[AsyncNotebooks]):
    edit = blocking(AsyncNotebooks.edit)
    read = blocking(AsyncNotebooks.read)
    create = blocking(AsyncNotebooks.create)
    run = blocking(AsyncNotebooks.run)


class Tools(Blocking[AsyncTools]):
    definitions = blocking(AsyncTools.definitions)
    call = blocking(AsyncTools.call)


class Sandbox(Blocking[AsyncSandbox]):
    """`AsyncSandbox` for sync code. Any thread may call it, even inside a running event loop."""

    sessions = blocking(AsyncSandbox.sessions)
    warm_up = blocking(AsyncSandbox.warm_up)
    gateway_status = blocking(AsyncSandbox.gateway_status)
    stop_gateway = blocking(AsyncSandbox.stop_gateway)

    def __init__(
        self, workspace: AnyPath | None = None, **settings: Unpack[SettingKeywords]
    ) -> None:
        super().__init__(AsyncSandbox(workspace, **settings), Bridge())
        self.artifacts = Artifacts(self._inner.artifacts, self._bridge)
        self.files = Files(self._inner.files, self._bridge)
        self.notebooks = Notebooks(self._inner.notebooks, self._bridge)
        self.tools = Tools(self._inner.tools, self._bridge)
        own = Session(self._inner._own, self._bridge)
        self.run, self.stream, self.bash = own.run, own.stream, own.bash
        self.interrupt, self.checkpoint = own.interrupt, own.checkpoint
        self.restore, self.fork = own.restore, own.fork
        atexit.register(self.close)

    @classmethod
    def connect(cls, url: str, token: str | None = None) -> Self:
        return cls(url=url or "", token=token)

    def session(
        self,
        name: str | None = None,
        *,
        cwd: AnyPath | None = None,
        env: dict[str, str] | None = None,
    ) -> Session:
        return Session(self._inner.session(name, cwd=cwd, env=env), self._bridge)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._bridge.is_open:
            try:
                self._bridge.wait_for(self._inner.close)
            finally:
                self._bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""`AsyncSandbox` and what hangs from it."""

import io
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from cellblock.errors import CellblockError, InvalidRequest, InvalidSetting, NotFound, StorageError
from cellblock.frontends.tools import AsyncTools
from cellblock.frontends.transport import Transport, transport_for
from cellblock.models import operations as ops
from cellblock.models.artifacts import Artifact, ArtifactPage, ArtifactRead, ArtifactRef
from cellblock.models.base import Nothing
from cellblock.models.calls import BashRequest, Cell, ExecuteRequest, Progress, Result
from cellblock.models.files import FileInfo, FileRef
from cellblock.models.gateways import GatewayStatus
from cellblock.models.notebooks import (
    Action,
    CellType,
    NotebookCreate,
    NotebookEdit,
    NotebookEdited,
    NotebookRan,
    NotebookRead,
    NotebookRun,
    NotebookView,
)
from cellblock.models.sessions import CheckpointRequest, SessionInfo, SessionRef
from cellblock.settings import Settings

Cells = str | Cell | Sequence[str | Cell]
AnyPath = str | os.PathLike[str]

BLOCK = 1 << 20


def _text(path: AnyPath | None) -> Any:
    """Anything that is no path is left for the request's model to refuse."""
    return os.fspath(path) if isinstance(path, os.PathLike) else path


class AsyncSession:
    """A name, a cwd and an env. The kernel starts with the first call."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        cwd: AnyPath | None,
        env: dict[str, str] | None,
        in_use: set["AsyncSession"],
    ) -> None:
        self.name, self.transport = name, transport
        self._ref = SessionRef.of(session=name, cwd=_text(cwd))
        self._env, self._in_use = env, in_use

    async def run(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> Result:
        """Run one cell or several. Code that fails gives a result too."""
        return await self.transport.perform(ops.EXECUTE, self._request(cells, timeout, reset))

    def stream(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> AsyncGenerator[Progress | Result, None]:
        """Chunks, displays and cell states, and last the `Result`. Closing it stops the call."""
        return self.transport.stream(ops.EXECUTE, self._request(cells, timeout, reset))

    async def bash(self, command: str, *, timeout: float | None = None) -> Result:
        request = BashRequest.of(command=command, timeout=timeout, **self._use())
        return await self.transport.perform(ops.BASH, request)

    async def interrupt(self) -> None:
        """Stop the running call, which then returns as `cancelled`."""
        with suppress(NotFound):
            await self.transport.perform(ops.INTERRUPT, self._own_ref())

    async def checkpoint(self, name: str) -> None:
        await self.transport.perform(ops.CHECKPOINT, self._naming(name))

    async def restore(self, name: str) -> None:
        await self.transport.perform(ops.RESTORE, self._naming(name))

    async def fork(self, name: str) -> "AsyncSession":
        """A second session, which starts with the variables of this one."""
        await self.transport.perform(ops.FORK, self._naming(name))
        return AsyncSession(self.transport, name, self._ref.cwd, self._env, set())

    async def close(self) -> None:
        self._in_use.discard(self)
        with suppress(NotFound):
            await self.transport.perform(ops.CLOSE_SESSION, self._own_ref())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _request(self, cells: Cells, timeout: float | None, reset: bool) -> ExecuteRequest:
        several = (
            cells if isinstance(cells, Sequence) and not isinstance(cells, str | bytes) else [cells]
        )
        listed = [{"code": cell} if isinstance(cell, str) else cell for cell in several]
        return ExecuteRequest.of(cells=listed, timeout=timeout, reset=reset, **self._use())

    def _use(self) -> dict[str, Any]:
        self._in_use.add(self)
        return {"session": self.name, "cwd": self._ref.cwd, "env": self._env}

    def _own_ref(self) -> SessionRef:
        return SessionRef(session=self.name, cwd=self._ref.cwd or ".")

    def _naming(self, name: str) -> CheckpointRequest:
        return CheckpointRequest.of(name=name, **self._use() | vars(self._own_ref()))


class AsyncArtifacts:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def read(
        self,
        id: str,
        offset: int = 1,
        limit: int = 200,
        *,
        column: int = 1,
        search: str | None = None,
    ) -> str:
        """Lines as text, at most a result's worth. `page` also tells where to go on."""
        return (await self.page(id, offset, limit, column=column, search=search)).text

    async def page(
        self,
        id: str,
        offset: int = 1,
        limit: int = 200,
        *,
        column: int = 1,
        search: str | None = None,
    ) -> ArtifactPage:
        request = ArtifactRead.of(id=id, offset=offset, limit=limit, column=column, search=search)
        return await self._transport.perform(ops.READ_ARTIFACT, request)

    async def download(self, id: str, path: AnyPath) -> Path:
        return await _save(self._transport.download(ArtifactRef.of(id=id)), Path(path))

    async def delete(self, id: str) -> None:
        await self._transport.perform(ops.DELETE_ARTIFACT, ArtifactRef.of(id=id))

    async def list(self) -> list[Artifact]:
        return (await self._transport.perform(ops.LIST_ARTIFACTS, Nothing())).artifacts


class AsyncFiles:
    """Paths are relative to the workspace."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def put(self, path: AnyPath, content: bytes | str | BinaryIO) -> FileInfo:
        try:
            data = content.encode() if isinstance(content, str) else content
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"content: {error}") from None
        if isinstance(data, bytearray | memoryview):
            data = bytes(data)
        if not isinstance(data, bytes) and (
            isinstance(data, io.TextIOBase) or not hasattr(data, "read")
        ):
            raise InvalidRequest("content: should be bytes, text, or a file opened with 'rb'")

        async def blocks() -> AsyncIterator[bytes]:
            if isinstance(data, bytes):
                for start in range(0, len(data), BLOCK):
                    yield data[start : start + BLOCK]
            else:
                while block := data.read(BLOCK):
                    yield block

        size = len(data) if isinstance(data, bytes) else 0
        return await self._transport.upload(FileRef.of(path=_text(path)), blocks(), size)

    async def get(self, path: AnyPath) -> bytes:
        return b"".join(
            [block async for block in self._transport.download(FileRef.of(path=_text(path)))]
        )

    async def download(self, path: AnyPath, to: AnyPath) -> Path:
        return await _save(self._transport.download(FileRef.of(path=_text(path))), Path(to))

    async def list(self, path: AnyPath = ".") -> list[FileInfo]:
        return (await self._transport.perform(ops.LIST_FILES, FileRef.of(path=_text(path)))).files


class AsyncNotebooks:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def edit(
        self,
        path: AnyPath,
        action: Action = "edit",
        *,
        cell_index: int | None = None,
        cell_id: str | None = None,
        content: str | None = None,
        cell_type: CellType | None = None,
        if_revision: str | None = None,
        cwd: AnyPath | None = None,
    ) -> NotebookEdited:
        return await self._transport.perform(
            ops.EDIT_NOTEBOOK, NotebookEdit.of(**_fields(locals()))
        )

    async def read(
        self,
        path: AnyPath,
        *,
        cell_index: int | None = None,
        cell_id: str | None = None,
        count: int | None = None,
        outline: bool | None = None,
        cwd: AnyPath | None = None,
    ) -> NotebookView:
        return await self._transport.perform(
            ops.READ_NOTEBOOK, NotebookRead.of(**_fields(locals()))
        )

    async def create(self, path: AnyPath, *, cwd: AnyPath | None = None) -> NotebookView:
        return await self._transport.perform(
            ops.CREATE_NOTEBOOK, NotebookCreate.of(**_fields(locals()))
        )

    async def run(
        self,
        path: AnyPath,
        *,
        output: AnyPath | None = None,
        session: str | None = None,
        timeout: float | None = None,
        env: dict[str, str] | None = None,
        cwd: AnyPath | None = None,
    ) -> NotebookRan:
        return await self._transport.perform(ops.RUN_NOTEBOOK, NotebookRun.of(**_fields(locals())))


class AsyncSandbox:
    """Any setting can be a keyword. Nothing starts until the first call, or `warm_up`."""

    def __init__(self, workspace: AnyPath | None = None, **settings: Any) -> None:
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
    given = {name for name, value in keywords.items() if value is not None}
    if not (own := sorted(given - {"url", "token", "home"})):
        return settings
    if "url" in given:
        raise InvalidSetting(
            f"The controller at {settings.url} has its own settings. "
            f"Leave out url, or set {', '.join(own)} where it is started."
        )
    return settings.model_copy(update={"url": None})


def _fields(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: _text(value) for name, value in arguments.items() if name != "self"}


async def _save(blocks: AsyncGenerator[bytes, None], path: Path) -> Path:
    """Whatever is at `path` stays until all of the download has come."""
    draft = path.parent / f".cellblock-{secrets.token_hex(8)}.tmp"
    try:
        async with aclosing(blocks):
            with draft.open("wb") as file:
                async for block in blocks:
                    file.write(block)
        return draft.replace(path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()

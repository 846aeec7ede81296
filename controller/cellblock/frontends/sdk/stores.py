"""A sandbox's `artifacts`, `files` and `notebooks`."""

import io
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, BinaryIO

from cellblock.client.transport import Transport
from cellblock.errors import InvalidRequest, StorageError
from cellblock.frontends.sdk.arguments import AnyPath, as_text
from cellblock.frontends.sdk.jobs import AsyncJob
from cellblock.models import operations as ops
from cellblock.models.artifacts import Artifact, ArtifactPage, ArtifactRead, ArtifactRef
from cellblock.models.base import Nothing
from cellblock.models.files import (
    MAX_DIFF_BYTES,
    ApplyRequest,
    Changed,
    Diff,
    DiffRequest,
    FileInfo,
    FileRef,
    FileSource,
    HeldPaths,
    HistoryEntry,
    HistoryRequest,
    UndoRequest,
)
from cellblock.models.jobs import NotebookJob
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

BLOCK = 1 << 20


class AsyncArtifacts:
    """The stored outputs and files of this workspace. An unknown id raises `NotFound`."""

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
        """As `read`, with where the page lies in the artifact and where the next one starts."""
        request = ArtifactRead.of(id=id, offset=offset, limit=limit, column=column, search=search)
        return await self._transport.perform(ops.READ_ARTIFACT, request)

    async def download(self, id: str, path: AnyPath) -> Path:
        """Save the whole artifact to `path` on this machine, and return that path."""
        return await _save(self._transport.download(ArtifactRef.of(id=id)), Path(path))

    async def delete(self, id: str) -> None:
        """Remove the artifact from the store for good."""
        await self._transport.perform(ops.DELETE_ARTIFACT, ArtifactRef.of(id=id))

    async def list(self) -> list[Artifact]:
        """The id, name, type and size of each artifact that is still stored."""
        return (await self._transport.perform(ops.LIST_ARTIFACTS, Nothing())).artifacts


class AsyncFiles:
    """The workspace's files as code sees them, and what has been changed in them.

    Paths are relative to the workspace. Nothing here needs a kernel or Docker.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def put(self, path: AnyPath, content: bytes | str | BinaryIO) -> FileInfo:
        """Write a file, and make the folders above it.

        The old version goes into the history. Where `review` covers the path, the change is held,
        and the answer says so. Raises `Refused` for a path that is hidden or read-only.
        """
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
        return await self._transport.upload(FileRef.of(path=as_text(path)), blocks(), size)

    async def get(self, path: AnyPath, *, entry: int | None = None) -> bytes:
        """A file's bytes, or with `entry` the version that this entry of the history saved.

        A hidden file reads as empty. Raises `NotFound`.
        """
        source = FileSource.of(path=as_text(path), entry=entry)
        return b"".join([block async for block in self._transport.download(source)])

    async def download(self, path: AnyPath, to: AnyPath, *, entry: int | None = None) -> Path:
        """As `get`, but streamed into the file `to`."""
        source = FileSource.of(path=as_text(path), entry=entry)
        return await _save(self._transport.download(source), Path(to))

    async def history(self, limit: int = 20, *, before: int | None = None) -> list[HistoryEntry]:
        """The calls, uploads, edits, applies and undos that changed files, newest first."""
        request = HistoryRequest.of(limit=limit, before=before)
        return (await self._transport.perform(ops.FILE_HISTORY, request)).entries

    async def diff(
        self, path: AnyPath | None = None, *, since: int | None = None, held: bool = False
    ) -> str:
        """A unified diff of the newest entry, of all entries after `since`, or of what is `held`.

        `path` narrows it to a file or a folder. Raises `NotFound` if `since` is no longer kept.
        """
        return (await self._diff(path=as_text(path), since=since, held=held)).text

    async def held(self) -> Diff:
        """The `changes` that wait to be applied, with their diff's `text` and its `revision`."""
        return await self._diff(held=True)

    async def undo(
        self,
        paths: AnyPath | Iterable[AnyPath] | None = None,
        *,
        to: int | None = None,
        skip_changed: bool = False,
    ) -> Changed:
        """Put back what the newest entry that still stands changed, or all entries after `to`.

        `paths` narrows it to these files or folders. If the host has changed one of the files
        since, this raises `Conflict` and changes nothing, unless `skip_changed` is true. Raises
        `NotFound` if there is nothing to undo.
        """
        request = UndoRequest.of(paths=_listed(paths), to=to, skip_changed=skip_changed)
        return await self._transport.perform(ops.UNDO_FILES, request)

    async def apply(
        self, paths: AnyPath | Iterable[AnyPath] | None = None, *, if_revision: int | None = None
    ) -> Changed:
        """Write held changes to the host: those to `paths`, or all of them.

        Raises `Conflict`, and writes nothing, if the host has changed one of those files meanwhile,
        or if one of the changes is newer than `if_revision`, which `held` gives.
        """
        request = ApplyRequest.of(paths=_listed(paths), if_revision=if_revision)
        return await self._transport.perform(ops.APPLY_FILES, request)

    async def discard(self, paths: AnyPath | Iterable[AnyPath] | None = None) -> Changed:
        """Drop held changes for good: those to `paths`, or all. Code sees the host's again."""
        return await self._transport.perform(ops.DISCARD_FILES, HeldPaths.of(paths=_listed(paths)))

    async def list(self, path: AnyPath = ".") -> list[FileInfo]:
        """The first 2,000 entries of a folder, by name."""
        return (await self._transport.perform(ops.LIST_FILES, FileRef.of(path=as_text(path)))).files

    async def _diff(self, **fields: Any) -> Diff:
        request = DiffRequest.of(max_output_bytes=MAX_DIFF_BYTES, **fields)
        return await self._transport.perform(ops.DIFF_FILES, request)


class AsyncNotebooks:
    """`.ipynb` files in the workspace. Only `run` needs a kernel. Cells count from 0."""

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
        to_index: int | None = None,
        if_revision: str | None = None,
        cwd: AnyPath | None = None,
    ) -> NotebookEdited:
        """Change the cell that `cell_index` or `cell_id` names.

        `edit` sets its `content`, its `cell_type` or both. `insert` adds one, at the end unless a
        place is given. `delete` removes it, `move` puts it at `to_index`, and `clear_outputs`
        empties it, or every cell if none is named. Raises `Conflict` if the file is no longer at
        `if_revision`.
        """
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
        """An outline or, from a cell that is named, `count` whole cells with their images."""
        return await self._transport.perform(
            ops.READ_NOTEBOOK, NotebookRead.of(**_fields(locals()))
        )

    async def create(self, path: AnyPath, *, cwd: AnyPath | None = None) -> NotebookView:
        """Make an empty Python notebook. Raises `Conflict` if the file exists."""
        return await self._transport.perform(
            ops.CREATE_NOTEBOOK, NotebookCreate.of(**_fields(locals()))
        )

    async def run(
        self,
        path: AnyPath,
        *,
        cell_index: int | None = None,
        cell_id: str | None = None,
        from_index: int | None = None,
        to_index: int | None = None,
        parameters: dict[str, Any] | None = None,
        output: AnyPath | None = None,
        keep: bool = False,
        session: str | None = None,
        timeout: float | None = None,
        env: dict[str, str] | None = None,
        cwd: AnyPath | None = None,
    ) -> NotebookRan:
        """Run the code cells and save their outputs, in place or at `output`.

        The whole notebook runs in a new kernel, whose variables stay if `keep` is set. One cell,
        or the cells from `from_index` to `to_index`, go on with the variables that were kept.
        `parameters` override those of the cell tagged `parameters`. A cell that fails gives a
        result too. Raises `InvalidRequest` for a notebook in another language.
        """
        return await self._transport.perform(ops.RUN_NOTEBOOK, NotebookRun.of(**_fields(locals())))

    async def start(
        self,
        path: AnyPath,
        *,
        cell_index: int | None = None,
        cell_id: str | None = None,
        from_index: int | None = None,
        to_index: int | None = None,
        parameters: dict[str, Any] | None = None,
        output: AnyPath | None = None,
        keep: bool = False,
        session: str | None = None,
        timeout: float | None = None,
        env: dict[str, str] | None = None,
        cwd: AnyPath | None = None,
    ) -> AsyncJob:
        """As `run`, in the background. `timeout` is for all of the cells, and the outputs are saved
        when the job has ended."""
        request = NotebookJob.of(**_fields(locals()))
        return AsyncJob(self._transport, await self._transport.perform(ops.START_NOTEBOOK, request))


def _listed(paths: AnyPath | Iterable[AnyPath] | None) -> object:
    if isinstance(paths, str | os.PathLike):
        return [as_text(paths)]
    return [as_text(path) for path in paths] if isinstance(paths, Iterable) else paths


def _fields(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: as_text(value) for name, value in arguments.items() if name != "self"}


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

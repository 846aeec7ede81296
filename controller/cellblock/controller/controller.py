"""What all operations go through: errors, the audit of refusals, streaming and transfers."""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from typing import BinaryIO, cast

from typing_extensions import override

from cellblock import audit
from cellblock.artifacts.pages import BLOCK
from cellblock.cancellation import to_the_end
from cellblock.controller.files import is_in_the_sandbox
from cellblock.controller.parts import Parts
from cellblock.controller.table import HANDLERS
from cellblock.errors import CellblockError, InvalidRequest, NotFound, StorageError
from cellblock.models.artifacts import ArtifactRef
from cellblock.models.calls import Progress, Result, Status
from cellblock.models.files import FileInfo, FileRef, FileSource
from cellblock.models.jobs import ExecResult
from cellblock.models.notebooks import NotebookRan
from cellblock.models.operations import Operation, RequestT, ResponseT
from cellblock.output.events import EventBuffer
from cellblock.settings import Settings


class Controller(Parts):
    """It starts nothing until it is asked to run something.

    A command that makes one call and exits has no use for a spare kernel. `on_result` hears the
    status of each call and notebook run.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        keeps_spare: bool = True,
        on_result: Callable[[Status], object] = lambda _: None,
    ) -> None:
        super().__init__(settings, keeps_spare=keeps_spare)
        self._on_result, self._is_closed = on_result, False

    async def perform(
        self,
        operation: Operation[RequestT, ResponseT],
        request: RequestT,
        events: EventBuffer | None = None,
    ) -> ResponseT:
        """Cancelling this stops whatever code is running, and waits until it has stopped."""
        with self._handling(operation.name):
            handler = HANDLERS[operation.name]
            if not operation.streams:
                return cast(ResponseT, await handler(self, request))
            ran: Result | NotebookRan | ExecResult = await handler(self, request, events)
            self._on_result(ran.status)
            if not isinstance(ran, ExecResult) and ran.artifacts and self.store.needs_pruning:
                await asyncio.to_thread(self.store.prune, [each.id for each in ran.artifacts])
            return cast(ResponseT, ran)

    async def stream(
        self, operation: Operation[RequestT, ResponseT], request: RequestT
    ) -> AsyncGenerator[Progress | ResponseT, None]:
        """Progress, and last the response. Closing the generator is a cancellation."""
        events = EventBuffer()
        task = asyncio.create_task(self.perform(operation, request, events))
        task.add_done_callback(lambda _: events.close())
        try:
            while event := await events.get():
                yield event
            yield task.result()
        finally:
            events.close()
            if task.cancel():
                await to_the_end(asyncio.wait([task]))
            if not task.cancelled():
                task.exception()

    async def download(self, source: ArtifactRef | FileRef) -> AsyncGenerator[bytes, None]:
        """The bytes of an artifact or a file, in blocks. Raises `NotFound`."""
        if is_in_the_sandbox(self, source):
            assert isinstance(source, FileRef)
            with self._handling("download"):
                await self.commands.gateway()
            async with aclosing(self.outside.read(source.path)) as blocks:
                async for block in blocks:
                    yield block
            return
        with self._handling("download"):
            file, left = await asyncio.to_thread(self._open, source)
        with file:
            while block := await asyncio.to_thread(file.read, min(BLOCK, left)):
                left -= len(block)
                yield block

    async def upload(
        self, target: FileRef, blocks: AsyncIterable[bytes], size: int = 0
    ) -> FileInfo:
        """Write a file whole or not at all. With its `size`, one too large is refused at once."""
        if is_in_the_sandbox(self, target):
            with self._handling("upload"):
                self.audit.require("file_write", path=target.path, cwd=None)
                return await self.outside.write(target.path, blocks, size)
        with self._handling("upload"), ExitStack() as stack:
            # Opening may walk the workspace, and closing waits for the disk and the history's lock.
            writing = self.workspace.writing(target, size)
            file = await to_the_end(asyncio.to_thread(stack.enter_context, writing))
            self.audit.require("file_write", path=target.path, cwd=target.cwd)
            async for block in blocks:
                file.write(block)
            await to_the_end(asyncio.to_thread(stack.close))
        return await asyncio.to_thread(self.workspace.info, target)

    @override
    async def close(self) -> None:
        """Stop what is running and end the unnamed sessions. The gateway goes on."""
        if self._is_closed:
            return
        self._is_closed = True
        await super().close()

    @contextmanager
    def _handling(self, operation: str) -> Iterator[None]:
        if self._is_closed:
            raise InvalidRequest("This sandbox has been closed. Open a new one.")
        outer = audit.request_id.set(audit.request_id.get() or audit.new_request_id())
        try:
            try:
                yield
            except OSError as error:
                place = f" ({error.filename})" if error.filename else ""
                raise StorageError(
                    f"{operation} failed: {error.strerror or error}{place}."
                ) from error
        except CellblockError as error:
            if not isinstance(error, NotFound):
                self.audit.note(
                    "refusal", operation=operation, code=error.code, reason=str(error)[:2000]
                )
            raise
        finally:
            audit.request_id.reset(outer)

    def _open(self, source: ArtifactRef | FileRef) -> tuple[BinaryIO, int]:
        """A file, and how much of it to read."""
        if isinstance(source, FileSource) and source.entry is not None:
            folder = self.workspace.folder(source.cwd)
            return self.changes.open_saved(source.entry, os.path.join(folder, source.path))
        if isinstance(source, FileRef):
            return self.workspace.open(source), sys.maxsize
        facts, file = self.store.open(source.id)
        return file, facts.size

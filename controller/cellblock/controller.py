"""The controller: the one way in for every front door."""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from cellblock import audit
from cellblock.artifacts.pages import BLOCK
from cellblock.artifacts.store import Store
from cellblock.backends import Backend, backend_for
from cellblock.backends.backend import PythonUnusable
from cellblock.cancellation import to_the_end
from cellblock.errors import CellblockError, InvalidRequest, NotFound, Refused, StorageError
from cellblock.gateway.protocol import About, Capability
from cellblock.injected import prelude
from cellblock.jobs.paths import is_elsewhere
from cellblock.jobs.record import JobStore
from cellblock.models import operations as ops
from cellblock.models.artifacts import ArtifactList, ArtifactPage, ArtifactRead, ArtifactRef
from cellblock.models.base import Done, Nothing, Request
from cellblock.models.calls import BashRequest, ExecuteRequest, Progress, Result, Status
from cellblock.models.files import (
    ApplyRequest,
    Changed,
    Diff,
    DiffRequest,
    FileHistory,
    FileInfo,
    FileList,
    FileRef,
    FileSource,
    HeldPaths,
    HistoryRequest,
    UndoRequest,
)
from cellblock.models.gateways import Description, GatewayStatus
from cellblock.models.jobs import (
    CellsJob,
    CommandJob,
    ExecRequest,
    ExecResult,
    JobList,
    JobRead,
    JobReport,
    JobWait,
    JobWrite,
    NotebookJob,
)
from cellblock.models.notebooks import (
    NotebookCreate,
    NotebookEdit,
    NotebookEdited,
    NotebookExported,
    NotebookRan,
    NotebookRead,
    NotebookRun,
    NotebookView,
    SessionExport,
)
from cellblock.models.notices import Notice, WithNotices
from cellblock.models.operations import Answer, Asked, Operation
from cellblock.models.sessions import CheckpointRequest, RestoreRequest, SessionList, SessionRef
from cellblock.output.events import EventBuffer
from cellblock.runs.call import Call
from cellblock.runs.service import Destination, Runs
from cellblock.sanitiser import sanitise
from cellblock.sessions.checkpoints import Checkpoints
from cellblock.sessions.service import Sessions
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.workspace import Workspace
from cellblock.workspace.changes import Changes
from cellblock.workspace.opener import shown

if TYPE_CHECKING:
    from cellblock.jobs.commands import Commands
    from cellblock.jobs.outside import OutsideFiles
    from cellblock.jobs.service import Jobs
    from cellblock.jobs.start import Starter
    from cellblock.notebook.editor import NotebookEditor
    from cellblock.notebook.runner import Runner

Saved = TypeVar("Saved", NotebookView, NotebookEdited, NotebookRan, NotebookExported)
Handler = Callable[["Controller", Asked], Awaitable[Answer]]
StreamingHandler = Callable[["Controller", Asked, EventBuffer | None], Awaitable[Answer]]

# The method for each operation, by its name. The decorators let mypy check that the two fit.
_HANDLERS: dict[str, Callable[..., Awaitable[Any]]] = {}


def handles(operation: Operation[Asked, Answer]) -> Callable[[Handler[Asked, Answer]], object]:
    return partial(_HANDLERS.setdefault, operation.name)


def streams(
    operation: Operation[Asked, Answer],
) -> Callable[[StreamingHandler[Asked, Answer]], object]:
    return partial(_HANDLERS.setdefault, operation.name)


class Controller:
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
        self.settings, self._on_result = settings, on_result
        self.workspace = Workspace(settings)
        self.audit = audit.AuditLog(settings.home, settings.backend, settings.workspace)
        self.store = Store(settings)
        self._job_store = JobStore(settings)
        self._keeps_spare, self._is_closed = keeps_spare, False
        try:
            if private_folder(settings.home).stat().st_mode & 0o077:
                settings.home.chmod(0o700)
        except OSError as error:
            raise StorageError(
                f"Cannot use {settings.home} as CELLBLOCK_HOME: {error.strerror}."
            ) from None

    async def perform(
        self, operation: Operation[Asked, Answer], request: Asked, events: EventBuffer | None = None
    ) -> Answer:
        """Cancelling this stops whatever code is running, and waits until it has stopped."""
        with self._handling(operation.name):
            handler = _HANDLERS[operation.name]
            if not operation.streams:
                return cast(Answer, await handler(self, request))
            ran: Result | NotebookRan | ExecResult = await handler(self, request, events)
            self._on_result(ran.status)
            if not isinstance(ran, ExecResult) and ran.artifacts and self.store.needs_pruning:
                await asyncio.to_thread(self.store.prune, [each.id for each in ran.artifacts])
            return cast(Answer, ran)

    async def stream(
        self, operation: Operation[Asked, Answer], request: Asked
    ) -> AsyncGenerator[Progress | Answer, None]:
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
        if self._is_in_the_sandbox(source):
            assert isinstance(source, FileRef)
            with self._handling("download"):
                await self._commands.gateway()
            async with aclosing(self._outside.read(source.path)) as blocks:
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
        if self._is_in_the_sandbox(target):
            with self._handling("upload"):
                self.audit.require("file_write", path=target.path, cwd=None)
                return await self._outside.write(target.path, blocks, size)
        with self._handling("upload"), ExitStack() as stack:
            # Opening may walk the workspace, and closing waits for the disk and the history's lock.
            writing = self.workspace.writing(target, size)
            file = await to_the_end(asyncio.to_thread(stack.enter_context, writing))
            self.audit.require("file_write", path=target.path, cwd=target.cwd)
            async for block in blocks:
                file.write(block)
            await to_the_end(asyncio.to_thread(stack.close))
        return await asyncio.to_thread(self.workspace.info, target)

    async def close(self) -> None:
        """Stop what is running and end the unnamed sessions. The gateway goes on."""
        if self._is_closed:
            return
        self._is_closed = True
        if "_jobs" in vars(self):
            await self._jobs.close()
        if "runs" in vars(self):
            self.runs.interrupt_without_session()
        if "sessions" in vars(self):
            await self.sessions.close()
        if "backend" in vars(self):
            await self.backend.close()
        self.workspace.close()

    def _follow_jobs(self) -> None:
        """Take up the jobs that earlier controllers started, so that their files keep arriving."""
        for job_id in self._job_store.unfinished():
            self._jobs.follow(job_id)

    @cached_property
    def backend(self) -> Backend:
        """Made on first use, as are the parts below, so that editing a notebook needs none."""
        return backend_for(self.settings, self.workspace)

    @cached_property
    def sessions(self) -> Sessions:
        """The pool of sessions. Its heartbeat and its sweep start with it."""
        return Sessions(self.backend, keeps_spare=self._keeps_spare)

    @cached_property
    def runs(self) -> Runs:
        """What takes a call or a notebook from its request to its result."""
        self._follow_jobs()
        return Runs(self.backend, self.sessions.pool, self.store, self.audit)

    @cached_property
    def _commands(self) -> "Commands":
        from cellblock.jobs.commands import Commands

        self._follow_jobs()
        return Commands(self.backend, self.audit)

    @cached_property
    def _outside(self) -> "OutsideFiles":
        from cellblock.jobs.outside import OutsideFiles

        return OutsideFiles(self._commands, self.backend.sync)

    @cached_property
    def _jobs(self) -> "Jobs":
        from cellblock.jobs.service import Jobs

        return Jobs(self._job_store, self.store, self.backend, self.audit)

    @cached_property
    def _starter(self) -> "Starter":
        from cellblock.jobs.start import Starter

        return Starter(self._job_store, self._commands, self.runs, self.backend, self.audit)

    @cached_property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.sessions, self.backend, self.audit)

    @cached_property
    def _changes(self) -> Changes:
        return Changes(self.workspace)

    @cached_property
    def _editor(self) -> "NotebookEditor":
        from cellblock.notebook.editor import NotebookEditor

        return NotebookEditor(self.workspace, self.settings)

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

    def _require_tool(self, tool: str, excluded_by: str) -> None:
        if self.settings.tool_mode == excluded_by:
            raise Refused(f"{tool} is not offered here: tool_mode is {excluded_by}.")

    def _settings_for(self, request: Request) -> Settings:
        """The settings, with the bounds on output that this request lowers."""
        lowered = {}
        for name in ("max_output_bytes", "max_media_bytes"):
            asked = getattr(request, name, None)
            if asked is not None and asked < getattr(self.settings, name):
                lowered[name] = asked
        return self.settings.model_copy(update=lowered) if lowered else self.settings

    async def _call(
        self, request: ExecuteRequest | BashRequest, events: EventBuffer | None
    ) -> Result:
        call = Call(request, self._settings_for(request), self.store, events)
        return await self.runs.run(call, self._destination(request))

    def _destination(self, request: ExecuteRequest | BashRequest) -> Destination:
        cwd = self.workspace.folder(request.cwd)
        return Destination(request.session, cwd, request.env, request.reset, request.keep)

    @streams(ops.EXECUTE)
    async def _execute(self, request: ExecuteRequest, events: EventBuffer | None) -> Result:
        self._require_tool("Python", "bash-only")
        return await self._call(request, events)

    @streams(ops.BASH)
    async def _bash(self, request: BashRequest, events: EventBuffer | None) -> Result:
        try:
            if self.settings.tool_mode == "ipy-only":
                await self.backend.preflight()  # Without Python, bash is offered after all.
            self._require_tool("bash", "ipy-only")
            return await self._call(request, events)
        except PythonUnusable as problem:
            call = Call(request, self._settings_for(request), self.store, events)
            return await self.runs.run_on_host(call, self._destination(request), str(problem))

    @streams(ops.EXEC)
    async def _exec(self, request: ExecRequest, _: EventBuffer | None) -> ExecResult:
        return await self._commands.exec(request)

    @handles(ops.START_COMMAND)
    async def _start_command(self, request: CommandJob) -> JobReport:
        return self._jobs.started(await self._starter.command(request))

    @handles(ops.START_CELLS)
    async def _start_cells(self, request: CellsJob) -> JobReport:
        self._require_tool("Python", "bash-only")
        asked = ExecuteRequest(**request.model_dump(exclude={"timeout"}))
        call = Call(asked, self.settings, self.store, None)
        record = self._starter.new_record("cells", call.summary, request.timeout)
        await self._starter.cells(record, call, self._destination(asked))
        return self._jobs.started(record)

    @handles(ops.START_NOTEBOOK)
    async def _start_notebook(self, request: NotebookJob) -> JobReport:
        record = self._starter.new_record("notebook", request.path, request.timeout)
        record.notebook = request.model_copy(update={"timeout": None})
        runner, destination = await self._notebook_runner(record.notebook, None)
        await self._starter.cells(record, runner, destination, runner.content)
        return self._jobs.started(record)

    @handles(ops.LIST_JOBS)
    async def _list_jobs(self, _: Nothing) -> JobList:
        return await self._jobs.listing()

    @handles(ops.READ_JOB)
    async def _read_job(self, request: JobRead) -> JobReport:
        return await self._jobs.read(request, self._settings_for(request).max_output_bytes)

    @handles(ops.WAIT_FOR_JOB)
    async def _wait_for_job(self, request: JobWait) -> JobReport:
        return await self._jobs.read(request, self._settings_for(request).max_output_bytes)

    @handles(ops.WRITE_TO_JOB)
    async def _write_to_job(self, request: JobWrite) -> Done:
        return await self._jobs.write(request)

    @handles(ops.KILL_JOB)
    async def _kill_job(self, request: JobRead) -> JobReport:
        await self._jobs.kill(request.id)
        return await self._jobs.read(request, self._settings_for(request).max_output_bytes)

    @handles(ops.LIST_SESSIONS)
    async def _list_sessions(self, _: Nothing) -> SessionList:
        return await self.sessions.live()

    @handles(ops.INTERRUPT)
    async def _interrupt(self, ref: SessionRef) -> Done:
        killed = [await self._jobs.kill(job_id) for job_id in self.sessions.jobs_of(ref)]
        had_call = self.runs.interrupt_without_session(ref.session) or self.sessions.interrupt(ref)
        if had_call or any(killed):
            return Done(text=f"Interrupted session {ref.session}.")
        return Done(text=f"Session {ref.session} is idle.")

    @handles(ops.CLOSE_SESSION)
    async def _close_session(self, ref: SessionRef) -> Done:
        return await self.sessions.close_session(ref)

    @handles(ops.CHECKPOINT)
    async def _checkpoint(self, request: CheckpointRequest) -> Done:
        return await self._checkpoints.take(request)

    @handles(ops.DELETE_CHECKPOINT)
    async def _delete_checkpoint(self, request: CheckpointRequest) -> Done:
        return await self._checkpoints.delete(request)

    @handles(ops.RESTORE)
    async def _restore(self, request: RestoreRequest) -> Done:
        return await self._checkpoints.restore(request)

    @handles(ops.FORK)
    async def _fork(self, request: CheckpointRequest) -> Done:
        return await self._checkpoints.fork(request)

    @handles(ops.LIST_ARTIFACTS)
    async def _list_artifacts(self, _: Nothing) -> ArtifactList:
        return ArtifactList(artifacts=await asyncio.to_thread(self.store.list))

    @handles(ops.READ_ARTIFACT)
    async def _read_artifact(self, request: ArtifactRead) -> ArtifactPage:
        page_bytes = self._settings_for(request).max_output_bytes
        return await asyncio.to_thread(self.store.read, request, page_bytes)

    @handles(ops.DELETE_ARTIFACT)
    async def _delete_artifact(self, ref: ArtifactRef) -> Done:
        self.audit.require("artifact_delete", id=ref.id)
        self.store.delete(ref.id)
        return Done(text=f"Deleted {ref.id.strip()}.")

    def _is_in_the_sandbox(self, ref: ArtifactRef | FileRef) -> bool:
        """With no sandbox, a path outside the workspace goes on, to be refused."""
        has_sandbox = self.settings.backend != "local"
        return has_sandbox and isinstance(ref, FileRef) and is_elsewhere(ref.path, self.workspace)

    def _open(self, source: ArtifactRef | FileRef) -> tuple[BinaryIO, int]:
        """A file, and how much of it to read."""
        if isinstance(source, FileSource) and source.entry is not None:
            folder = self.workspace.folder(source.cwd)
            return self._changes.open_saved(source.entry, os.path.join(folder, source.path))
        if isinstance(source, FileRef):
            return self.workspace.open(source), sys.maxsize
        facts, file = self.store.open(source.id)
        return file, facts.size

    @handles(ops.LIST_FILES)
    async def _list_files(self, ref: FileRef) -> FileList:
        if self._is_in_the_sandbox(ref):
            return await self._outside.list(ref.path)
        return await asyncio.to_thread(self.workspace.list, ref)

    @handles(ops.FILE_HISTORY)
    async def _file_history(self, request: HistoryRequest) -> FileHistory:
        return await asyncio.to_thread(self._changes.history, request)

    @handles(ops.DIFF_FILES)
    async def _diff_files(self, request: DiffRequest) -> Diff:
        max_bytes = request.max_output_bytes or self.settings.max_output_bytes
        return await asyncio.to_thread(self._changes.diff, request, max_bytes)

    @handles(ops.UNDO_FILES)
    async def _undo_files(self, request: UndoRequest) -> Changed:
        self.audit.require("undo", to=request.to, paths=request.paths)
        return await to_the_end(asyncio.to_thread(self._changes.undo, request))

    @handles(ops.APPLY_FILES)
    async def _apply_files(self, request: ApplyRequest) -> Changed:
        announce = partial(self.audit.require, "apply")
        return await to_the_end(asyncio.to_thread(self._changes.apply, request, announce))

    @handles(ops.DISCARD_FILES)
    async def _discard_files(self, request: HeldPaths) -> Changed:
        announce = partial(self.audit.require, "discard")
        return await to_the_end(asyncio.to_thread(self._changes.discard, request, announce))

    @handles(ops.READ_NOTEBOOK)
    async def _read_notebook(self, request: NotebookRead) -> NotebookView:
        return await asyncio.to_thread(self._editor.read, request)

    @handles(ops.CREATE_NOTEBOOK)
    async def _create_notebook(self, request: NotebookCreate) -> NotebookView:
        self.audit.require("notebook_write", action="create", path=request.path, cwd=request.cwd)
        return await self._saying_if_held(await asyncio.to_thread(self._editor.create, request))

    @handles(ops.EDIT_NOTEBOOK)
    async def _edit_notebook(self, request: NotebookEdit) -> NotebookEdited:
        self.audit.require("notebook_write", **request.model_dump(exclude_none=True))
        return await self._saying_if_held(await asyncio.to_thread(self._editor.edit, request))

    @streams(ops.RUN_NOTEBOOK)
    async def _run_notebook(self, request: NotebookRun, events: EventBuffer | None) -> NotebookRan:
        runner, destination = await self._notebook_runner(request, events)
        return await self._saying_if_held(await self.runs.run(runner, destination))

    async def _notebook_runner(
        self, request: NotebookRun, events: EventBuffer | None
    ) -> tuple["Runner", Destination]:
        from cellblock.notebook.runner import Runner

        self._require_tool("Python", "bash-only")
        runner = await asyncio.to_thread(
            Runner, request, self._editor.store, self.store, self.settings, events
        )
        destination = runner.destination(self.workspace)
        self.audit.require(
            "notebook_write", action="run", path=request.output or request.path, cwd=request.cwd
        )
        return runner, destination

    @handles(ops.EXPORT_SESSION)
    async def _export_session(self, request: SessionExport) -> NotebookExported:
        from cellblock.notebook.export import export

        entries = self.sessions.transcript(request).entries()
        self.audit.require(
            "notebook_write", action="export", path=request.path, session=request.session
        )
        return await self._saying_if_held(
            await asyncio.to_thread(export, entries, request, self._editor.store)
        )

    async def _saying_if_held(self, saved: Saved) -> Saved:
        if await asyncio.to_thread(self.workspace.held.get, tuple(saved.path.split("/"))):
            text = "The notebook is held for review: the user's folder gets it once they apply it."
            saved.text = f"{saved.text.rstrip()}\n{text}"
            if isinstance(saved, WithNotices):
                saved.notices.append(Notice("files_held", text, paths=[saved.path], count=1))
        return saved

    @handles(ops.DESCRIBE)
    async def _describe(self, _: Nothing) -> Description:
        settings, fallback = self.settings, None
        contained: bool | None = settings.backend == "docker"
        try:
            await self.backend.preflight()
        except PythonUnusable as problem:
            fallback = str(problem)
        if settings.backend == "external":
            contained = None
            with suppress(CellblockError):
                if gateway := await self.backend.health():
                    contained = gateway.can(Capability.CONTAINED)
        hidden, read_only, review = (
            await asyncio.to_thread(self.workspace.protected, 20) if contained else ({}, [], [])
        )
        return Description(
            contained=contained,
            tool_mode="bash-only" if fallback else settings.tool_mode,
            fallback=fallback,
            kernel_mode=settings.kernel_mode,
            timeout=settings.timeout_for(None),
            max_output_bytes=settings.max_output_bytes,
            allow_hosts=settings.allow_hosts,
            hidden=list(hidden),
            hidden_because=hidden,
            read_only=list(read_only),
            review=list(review),
            direct=[shown(folder) for folder in self.workspace.rules.direct],
            packages=settings.packages,
            memory=settings.memory if settings.backend == "docker" else None,
            helpers=prelude.describe_helpers(),
        )

    @handles(ops.GATEWAY_STATUS)
    async def _gateway_status(self, _: Nothing) -> GatewayStatus:
        backend = await self._running_backend()
        gateway = backend.gateway if backend else None
        about = gateway.about if gateway else About()
        return GatewayStatus(
            running=gateway is not None,
            has_other_settings=backend not in (None, self.backend),
            backend=self.settings.backend,
            workspace=str(self.workspace.root),
            url=gateway.api.url if gateway else None,
            capabilities=about.capabilities,
            landlock=about.landlock,
        )

    @handles(ops.GATEWAY_LOGS)
    async def _gateway_logs(self, _: Nothing) -> Done:
        backend = await self._running_backend() or self.backend
        return Done(text=sanitise(await backend.logs()))

    async def _running_backend(self) -> "Backend | None":
        """That of these settings, or else one that the workspace was given under earlier ones."""
        for backend in (self.backend, *self.backend.others()):
            if await backend.health():
                return backend
        return None

    @handles(ops.WARM_UP)
    async def _warm_up(self, _: Nothing) -> Done:
        self._follow_jobs()
        await self.sessions.warm_up()
        return Done(text="The gateway is ready.")

    @handles(ops.STOP_GATEWAY)
    async def _stop_gateway(self, _: Nothing) -> Done:
        self.audit.note("gateway_stop")
        stopped = [await each.shutdown() for each in (*self.backend.others(), self.backend)]
        await self.sessions.mark_sessions_lost()
        return Done(text="Stopped the gateway." if any(stopped) else "No gateway was running.")

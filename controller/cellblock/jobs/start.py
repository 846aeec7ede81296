"""Starts jobs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.cancellation import to_the_end
from cellblock.errors import Busy, Conflict
from cellblock.gateway import protocol
from cellblock.gateway.commands import GatewayJob
from cellblock.gateway.protocol import JobCell, JobRequest
from cellblock.jobs.commands import Commands, summary_of
from cellblock.jobs.messages import request_id
from cellblock.jobs.record import JobOutbox, JobRecord, JobStore, lists_in
from cellblock.kernel import wire
from cellblock.kernel.kernel import execute_request
from cellblock.models.jobs import CommandJob, JobKind
from cellblock.models.notices import Notice
from cellblock.runs.run import Run
from cellblock.runs.service import Destination, Runs
from cellblock.sessions.record import beginning_of
from cellblock.sessions.session import Session
from cellblock.storage import replace_file


class Starter:
    """A job's record is written before its code can run, so that no job goes unlisted."""

    def __init__(
        self,
        jobs: JobStore,
        commands: Commands,
        runs: Runs,
        backend: Backend,
        audit: AuditLog,
    ) -> None:
        self._jobs, self._commands, self._runs = jobs, commands, runs
        self._backend, self._settings = backend, backend.settings
        self._sync, self._audit = backend.sync, audit

    def new_record(self, kind: JobKind, summary: str, timeout: float | None) -> JobRecord:
        """One that is not yet saved. A `timeout` past the limit is clamped, with a notice."""
        limit = self._settings.max_job_seconds
        record = JobRecord(
            job_kind=kind,
            summary=beginning_of(summary),
            gateway=self._backend.key,
            lists=lists_in(self._settings),
            seconds=min(timeout or limit, limit),
            max_bytes=self._settings.max_artifact_bytes,
        )
        if timeout and timeout > limit:
            text = f"A job runs for at most {limit:g} seconds (the `max_job_seconds` setting)."
            record.notices.append(Notice("timeout_clamped", text, seconds=limit))
        return record

    async def command(self, request: CommandJob) -> JobRecord:
        """Start a command, with an $ARTIFACTS of its own. Returns once the gateway has it."""
        record = self.new_record("command", summary_of(request), request.timeout)
        command = self._commands.command(request)
        command.env.setdefault("ARTIFACTS", f"{protocol.OUTBOX}/{record.id}")
        record.outbox = JobOutbox(scratch_id=record.id)
        await self._commands.gateway()
        self._commands.audit("job", request, command, job=record.id)
        await self._sync.now(only_for_host=True)
        await to_the_end(self._start(record, command=command))
        return record

    async def cells(
        self, record: JobRecord, run: Run[Any], to: Destination, notebook: bytes = b""
    ) -> None:
        """`run` has the cells, and is not run here. `notebook` is the file that they are from."""
        await self._commands.gateway()
        async with self._runs.prepared(run, to) as session:
            self._audit.require("job", job=record.id, session=session.record.name)
            record.session = None if session.is_one_off else session.record.name
            record.notices += session.record.notices
            await to_the_end(self._hand_over(record, run, session, notebook))

    async def _hand_over(
        self, record: JobRecord, run: Run[Any], session: Session, notebook: bytes
    ) -> None:
        assert session.kernel
        record.outbox = JobOutbox(
            scratch_id=session.kernel.model.scratch_id,
            name=session.record.outbox,
            collected=session.record.collected,
        )
        cells = []
        for number, cell in enumerate(run.cells):
            options = session.job_options(number + 1, is_notebook=run.is_notebook)
            request = execute_request(run.code[cell.index], options)
            parts = wire.parts(request, request_id(record.id, number), record.id)
            cells.append(JobCell([part.decode() for part in parts], run.may_fail(cell)))
        await self._start(record, notebook, kernel_id=session.record.kernel, cells=cells)
        session.leave_to_job(record.id, list(run.code.values()))

    async def _start(self, record: JobRecord, notebook: bytes = b"", **what: Any) -> None:
        settings, gateway = self._settings, await self._commands.gateway()
        request = JobRequest(record.id, record.seconds, record.max_bytes, settings.max_jobs, **what)
        self._jobs.forget_oldest()
        async with self._jobs.lock(record.id):
            with self._removed_if_refused(record):
                self._jobs.path(record.id, "log").touch(0o600)
                if notebook:
                    replace_file(self._jobs.path(record.id, "ipynb"), notebook)
                self._jobs.save(record)
                await GatewayJob(gateway.api, record.id).start(request, settings.start_timeout)

    @contextmanager
    def _removed_if_refused(self, record: JobRecord) -> Iterator[None]:
        """After any other failure the job may be running, and its record stays."""
        try:
            yield
        except (Busy, Conflict, OSError) as refusal:
            self._jobs.remove(record.id)
            if isinstance(refusal, Busy):
                raise Busy(
                    f"Nothing was started: {self._settings.max_jobs} jobs are running (the "
                    "`max_jobs` setting). Wait for one, or kill one."
                ) from None
            raise

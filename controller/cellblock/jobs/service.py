"""The operations on a job that has been started: list, read, wait, write and kill."""

import asyncio
import io
import logging
from contextlib import suppress
from typing import BinaryIO

from cellblock.artifacts.store import Store
from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.cancellation import Stop, Stopped, unless_stopped
from cellblock.errors import CellblockError, Conflict, InvalidRequest, NotFound
from cellblock.gateway.api import JobGone
from cellblock.gateway.commands import GatewayJob
from cellblock.gateway.gateway import Gateway
from cellblock.gateway.protocol import Cause, Ending, JobModel
from cellblock.jobs import endings, output
from cellblock.jobs.fetch import Fetcher
from cellblock.jobs.record import JobRecord, JobStore, lists_in
from cellblock.models.base import Done
from cellblock.models.jobs import JobList, JobRead, JobReport, JobWait, JobWrite
from cellblock.models.notices import Notice
from cellblock.runs.network import refusal_notices

logger = logging.getLogger(__name__)

FOLLOW_SECONDS = 5
FORGOTTEN = JobModel(0, Ending(Cause.GATEWAY_ENDED, 137))


class Jobs:
    """The gateway runs a job, and needs no controller for that.

    While there is one, it follows each job: it keeps the workspace in step, and takes the output
    as it comes. Each operation also does both, so its answer does not depend on who has followed.
    """

    def __init__(self, jobs: JobStore, store: Store, backend: Backend, audit: AuditLog) -> None:
        self._jobs, self._store, self._backend = jobs, store, backend
        self._sync, self._audit = backend.sync, audit
        self._fetcher = Fetcher(jobs, store, backend, audit)
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._closing = Stop()

    def follow(self, job_id: str) -> None:
        """Until the job ends, or this is closed."""
        if job_id not in self._followers and not self._closing.reason:
            follower = self._followers[job_id] = asyncio.create_task(self._follow(job_id))
            follower.add_done_callback(lambda _: self._followers.pop(job_id))

    def started(self, record: JobRecord) -> JobReport:
        """Begin to follow a job that has just been started, and return its first report."""
        self.follow(record.id)
        return output.report(record, output.Page("", 0, 0), [])

    async def listing(self) -> JobList:
        """Every job, once the gateway has been asked about those that were running."""
        for job_id in self._jobs.unfinished():
            with suppress(CellblockError):
                await self._refresh(job_id)
        return JobList(jobs=[record.info() for record in self._jobs.newest_first()])

    async def read(self, request: JobRead, max_bytes: int) -> JobReport:
        """`max_bytes` is for a request that gives none."""
        wait = request if isinstance(request, JobWait) else None
        try:
            async with unless_stopped(self._closing):
                record = await self._refresh(request.id, wait)
        except Stopped:
            raise InvalidRequest("The sandbox was closed meanwhile. The job goes on.") from None
        notices = await refusal_notices(self._backend, self._audit, record.session)
        if request.max_bytes is not None:
            max_bytes = request.max_bytes
        async with self._jobs.lock(record.id):
            stored = self._jobs.load(record.id)
            if stored.status != "running":
                record = stored
            try:
                shown = self._page(stored, request.cursor, max_bytes)
            except NotFound as expired:
                shown = output.Page("", stored.size, stored.size)
                notices.append(Notice("job_output_expired", str(expired)))
            if request.cursor is None:
                if skipped := shown.start - stored.last_read:
                    text = (
                        f"{skipped} earlier bytes are left out; cursor={stored.last_read} has them."
                    )
                    notices.append(Notice("job_output_skipped", text, cursor=stored.last_read))
                stored.last_read = shown.end
                with suppress(OSError):  # The next read then repeats this one.
                    self._jobs.save(stored)
        record.size = stored.size
        return output.report(record, shown, notices)

    async def write(self, request: JobWrite) -> Done:
        """Send to a command's standard input. Raises `Conflict` for cells, or once it has ended."""
        record, data = self._jobs.load(request.id), request.data + request.input.encode()
        if record.job_kind != "command":
            raise Conflict(f"Job {record.id} runs cells, which have no standard input.")
        if record.status != "running":
            raise Conflict(f"Job {record.id} has ended.")
        self._audit.require("job_input", job=record.id, bytes=len(data))
        gateway = await self._gateway(record)
        if gateway is self._backend.gateway:
            await self._sync.now(only_for_host=True)  # The input may name a file that is new.
        try:
            await GatewayJob(gateway.api, record.id).write(data, request.close)
        except Conflict as refusal:
            raise Conflict(f"Job {record.id} did not take all of the input: {refusal}.") from None
        return Done(text=f"Wrote {len(data)} bytes to job {record.id}.")

    async def kill(self, job_id: str) -> bool:
        """With all that it has started. False if it was known to have ended."""
        record = self._jobs.load(job_id)
        if record.status != "running":
            return False
        self._audit.note("job_kill", job=job_id)
        with suppress(JobGone):
            await GatewayJob((await self._gateway(record)).api, job_id).kill()
        return True

    async def close(self) -> None:
        """Turn away those who wait. The jobs go on."""
        self._closing.set()
        followers = list(self._followers.values())
        for follower in followers:
            follower.cancel()
        await asyncio.gather(*followers, return_exceptions=True)

    async def _gateway(self, record: JobRecord) -> Gateway:
        """If the job's own is gone, any with the same lists has what it left. One with others
        would take the job for lost, and so that raises `Conflict`."""
        if record.gateway == self._backend.key:
            return await self._backend.acquire()
        if its_own := await self._backend.reach(record.gateway):
            return its_own
        ours = lists_in(self._backend.settings)
        theirs = {name: globs for name, globs in record.lists.items() if globs != ours.get(name)}
        if theirs:
            raise Conflict(
                f"The gateway of job {record.id} has ended, and what the job left waits in a "
                f"sandbox with other settings. Ask again with these: {theirs}."
            )
        return await self._backend.acquire()

    async def _refresh(self, job_id: str, wait: JobWait | None = None) -> JobRecord:
        record = self._jobs.load(job_id)
        if record.status != "running":
            return record
        seconds, past = 0.0, None
        if wait and wait.until == "end":
            seconds = wait.timeout
        elif wait and record.size <= (record.last_read if wait.cursor is None else wait.cursor):
            seconds, past = wait.timeout, record.fetched
        self.follow(job_id)
        gateway = await self._gateway(record)
        try:
            model = await GatewayJob(gateway.api, job_id).look(seconds, past)
        except JobGone:
            return await self._catch_up_with_unknown(record, gateway)
        except CellblockError:
            self._backend.invalidate()
            gateway = await self._gateway(record)
            model = await self._model_or_forgotten(gateway, job_id)
        if gateway is self._backend.gateway:  # Only its own controllers can fetch another's files.
            await self._sync.now()  # What the output tells of is then in the user's folder.
        return await self._catch_up(record, gateway, model)

    async def _catch_up_with_unknown(self, record: JobRecord, gateway: Gateway) -> JobRecord:
        """Another process may be just starting the job, or may just have finished with it."""
        async with self._jobs.lock(record.id):
            model = await self._model_or_forgotten(gateway, record.id)
        return await self._catch_up(record, gateway, model)

    async def _model_or_forgotten(self, gateway: Gateway, job_id: str) -> JobModel:
        try:
            return await GatewayJob(gateway.api, job_id).look()
        except JobGone:
            return FORGOTTEN

    async def _catch_up(self, record: JobRecord, gateway: Gateway, model: JobModel) -> JobRecord:
        try:
            return await self._fetcher.catch_up(
                record.id, None if model is FORGOTTEN else gateway, model
            )
        except OSError as error:
            text = (
                f"The job's latest output cannot be stored: {error.strerror}. The sandbox keeps "
                "it, and a read will have it once there is room."
            )
            record.notices.append(Notice("job_output_waiting", text))
            if model.ending:
                record.status = endings.status_of(model.ending)
                record.exit_code = model.ending.exit_code
            return record

    def _page(self, record: JobRecord, cursor: int | None, max_bytes: int) -> output.Page:
        if not max_bytes:
            start = record.last_read if cursor is None else cursor
            return output.Page("", start, start)
        file: BinaryIO
        if record.artifact:
            file = self._store.open(record.artifact)[1]
        else:
            file = io.FileIO(self._jobs.path(record.id, "log"))
        with file:
            is_final = record.status != "running"
            if cursor is None:
                return output.latest(file, record.size, record.last_read, max_bytes, is_final)
            return output.page(file, record.size, min(cursor, record.size), max_bytes, is_final)

    async def _follow(self, job_id: str) -> None:
        """It starts no gateway, and gives up at any failure: the next operation follows again."""
        kills: list[asyncio.Task[bool]] = []

        def kill() -> None:
            kills.append(asyncio.create_task(self.kill(job_id)))

        try:
            record = self._jobs.load(job_id)
            gateway = await self._backend.reach(record.gateway)
            if not gateway or record.gateway != self._backend.key:
                return
            job = GatewayJob((await self._backend.acquire()).api, job_id)
            async with self._sync.running(record.session, record.summary, kill) as activity:
                while not (model := await job.look(FOLLOW_SECONDS)).ending:
                    await self._catch_up(record, gateway, model)
            await asyncio.gather(*kills)
            await self._catch_up(record, gateway, model)
            await self._add_notices(job_id, activity.notices)
        except (CellblockError, OSError) as error:
            logger.debug("Job %s is no longer followed: %s", job_id, error)

    async def _add_notices(self, job_id: str, notices: list[Notice]) -> None:
        if notices:
            async with self._jobs.lock(job_id):
                record = self._jobs.load(job_id)
                record.notices += [notice for notice in notices if notice not in record.notices]
                self._jobs.save(record)

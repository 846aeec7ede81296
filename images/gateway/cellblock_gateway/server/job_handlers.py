"""The routes of jobs, and the table of those that this gateway has started."""

import asyncio
import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from tornado import web

from cellblock_gateway.commands.requests import CANNOT_RUN
from cellblock_gateway.protocol import Cause, Command, Ending, JobCell, JobModel, JobRequest
from cellblock_gateway.server import job_log, outbox
from cellblock_gateway.server.handlers import Handler
from cellblock_gateway.server.job_log import JobLog
from cellblock_gateway.server.jobs import CellsJob, CommandJob, Job

BLOCK = 1 << 20
INPUT_SECONDS = 5
KILL_SECONDS = 8
# How long an ended job's $ARTIFACTS, which would go with the container, waits for a controller.
OUTBOX_SECONDS = 24 * 3600

_JOBS: dict[str, Job] = {}  # Until a controller has taken what each left.
_RUNNING: set[str] = set()  # With those that are starting.
_TASKS: set[asyncio.Task[None]] = set()


class JobsHandler(Handler):
    """Where a job is started."""

    @web.authenticated
    async def post(self) -> None:
        """Start a command or some cells, under the id that the controller has chosen."""
        fields = self.get_json_body() or {}
        fields["command"] = fields["command"] and Command(**fields["command"])
        fields["cells"] = [JobCell(**cell) for cell in fields["cells"]]
        request = JobRequest(**fields)
        if len(_RUNNING) >= request.max_jobs:
            raise web.HTTPError(429)
        _RUNNING.add(request.id)
        try:
            job = _JOBS[request.id] = await self._start(request)
        except BaseException:
            _RUNNING.remove(request.id)
            job_log.remove(request.id)
            raise
        task = asyncio.create_task(self._run(request, job))
        _TASKS.add(task)
        task.add_done_callback(_TASKS.remove)
        await self.finish(asdict(job.log.model))

    async def _start(self, request: JobRequest) -> Job:
        kernel = self.kernels.find(request.kernel_id) if request.kernel_id else None
        log = None
        try:
            log = JobLog(request.id, request.max_bytes)
            if kernel:
                return CellsJob(log, request.id, kernel, request.cells)
            assert request.command
            process = await self.kernels.commands.spawn(request.command, request.id, streams=1)
        except OSError as error:
            if log:
                log.end(Ending(Cause.EXIT, CANNOT_RUN))
            raise web.HTTPError(500, f"The job could not be started: {error.strerror}.") from None
        return CommandJob(log, process)

    async def _run(self, request: JobRequest, job: Job) -> None:
        with self.kernels.keeping_awake(), self.kernels.keeping_folders(job.scratch_id):
            try:
                await job.run(request.seconds)
            finally:
                _RUNNING.remove(request.id)
            if outbox.may_hold_files(job.scratch_id):
                with suppress(TimeoutError):
                    await asyncio.wait_for(job.released.wait(), OUTBOX_SECONDS)


class JobHandler(Handler):
    """One job: how it stands, and the end of what is kept of it."""

    @web.authenticated
    async def get(self, job_id: str) -> None:
        """With `wait`, it answers once the job has ended, or its log is larger than `past`."""
        if job := _JOBS.get(job_id):
            past = self.get_argument("past", None)
            await job.log.wait(float(self.get_argument("wait", "0")), int(past) if past else None)
        await self.finish(asdict(_model(job_id)))

    @web.authenticated
    async def delete(self, job_id: str) -> None:
        """Forget a job that has ended, with its log. One that is running is left alone."""
        if _model(job_id).ending:
            job_log.remove(job_id)
            if job := _JOBS.pop(job_id, None):
                job.release()
        await self.finish({})


class LogHandler(Handler):
    """A job's output, as it was written."""

    @web.authenticated
    async def get(self, job_id: str) -> None:
        """Send the bytes from `start` to `end`."""
        start, end = (int(self.get_argument(name)) for name in ("start", "end"))
        with open(job_log.path_of(job_id), "rb") as log:
            for offset in range(start, end, BLOCK):
                self.write(os.pread(log.fileno(), min(BLOCK, end - offset), offset))
                await self.flush()


class KillHandler(Handler):
    """Stops a job."""

    @web.authenticated
    async def post(self, job_id: str) -> None:
        """Answers once it has ended. One that had already ended is left alone."""
        if job := _JOBS.get(job_id):
            job.stop(Cause.KILLED)
            await job.log.wait(KILL_SECONDS, None)
        await self.finish(asdict(_model(job_id)))


class InputHandler(Handler):
    """The standard input of a job that is a command."""

    @web.authenticated
    async def post(self, job_id: str) -> None:
        """The body goes to the job's standard input, which `close` then closes."""
        job, refusal = _JOBS.get(job_id), None
        try:
            async with asyncio.timeout(INPUT_SECONDS):
                if not (isinstance(job, CommandJob) and await job.process.write(self.request.body)):
                    refusal = "its standard input is closed"
                elif self.get_argument("close", None):
                    await job.process.close_stdin()
        except TimeoutError:
            refusal = f"it has not read its input for {INPUT_SECONDS} seconds"
        self.set_status(409 if refusal else 200)
        await self.finish({"message": refusal})


def _model(job_id: str) -> JobModel:
    if job_id in _JOBS:
        return _JOBS[job_id].log.model
    try:
        return job_log.stored_model(job_id)
    except FileNotFoundError:
        raise web.HTTPError(404) from None


ROUTES: list[Any] = [
    (r"/api/cellblock/jobs", JobsHandler),
    (r"/api/cellblock/jobs/(\w+)", JobHandler),
    (r"/api/cellblock/jobs/(\w+)/log", LogHandler),
    (r"/api/cellblock/jobs/(\w+)/kill", KillHandler),
    (r"/api/cellblock/jobs/(\w+)/input", InputHandler),
]

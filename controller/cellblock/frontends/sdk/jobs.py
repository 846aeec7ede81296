"""`AsyncJob` and `AsyncJobs`: code that runs in the background."""

import time
from collections.abc import Sequence

from cellblock.client.transport import Transport
from cellblock.frontends.sdk.arguments import AnyPath, as_command, as_text
from cellblock.models import operations as ops
from cellblock.models.base import Nothing
from cellblock.models.jobs import (
    MAX_INPUT_BYTES,
    MAX_READ_BYTES,
    CommandJob,
    JobInfo,
    JobRead,
    JobReport,
    JobWait,
    JobWrite,
)

WAIT_STEP_SECONDS = 30  # A proxy may give up on a request that is silent for much longer.


class AsyncJob:
    """A handle on a job, which goes on whether or not anyone has one.

    `report` is how the job stood at this handle's latest request, and `running` and `exit_code`
    are from that. Each handle reads the output from its start.
    """

    def __init__(self, transport: Transport, report: JobReport) -> None:
        self.id, self.report = report.id, report
        self._transport, self._cursor = transport, 0

    @property
    def running(self) -> bool:
        """As of the latest `read`, `wait`, `kill` or `refresh`."""
        return self.report.status == "running"

    @property
    def exit_code(self) -> int | None:
        """None while it runs. For cells it is 0, or 1 if one failed."""
        return self.report.exit_code

    async def refresh(self) -> JobReport:
        """Ask how it stands now, without reading any output."""
        request = JobRead(id=self.id, cursor=self._cursor, max_bytes=0)
        self.report = await self._transport.perform(ops.READ_JOB, request)
        return self.report

    async def read(self) -> str:
        """The output that is new since this handle last read, up to 16 MiB. It does not wait."""
        request = JobRead(id=self.id, cursor=self._cursor, max_bytes=MAX_READ_BYTES)
        self.report = await self._transport.perform(ops.READ_JOB, request)
        self._cursor = self.report.cursor
        return self.report.output

    async def wait(self, timeout: float | None = None) -> bool:
        """Wait for the job to end, for at most `timeout` seconds. True if it has."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            step = min(max(deadline - time.monotonic(), 0), WAIT_STEP_SECONDS)
            request = JobWait.of(id=self.id, cursor=self._cursor, max_bytes=0, timeout=step)
            self.report = await self._transport.perform(ops.WAIT_FOR_JOB, request)
            if not self.running or step < WAIT_STEP_SECONDS:
                return not self.running

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Write to a command's standard input, and with `close`, end it.

        Raises `Conflict` if the job has ended, or does not read its input.
        """
        if isinstance(data, str):
            data = data.encode()
        for start in range(0, len(data) or 1, MAX_INPUT_BYTES):
            end = start + MAX_INPUT_BYTES
            request = JobWrite.of(
                id=self.id, data=data[start:end], close=close and end >= len(data)
            )
            await self._transport.perform(ops.WRITE_TO_JOB, request)

    async def kill(self) -> None:
        """Stop it, with all that it has started. Cells are interrupted, as by a timeout."""
        request = JobRead(id=self.id, cursor=self._cursor, max_bytes=0)
        self.report = await self._transport.perform(ops.KILL_JOB, request)


class AsyncJobs:
    """`AsyncSandbox.jobs`: the workspace's jobs, whichever process started them."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def start(
        self,
        command: str | Sequence[AnyPath],
        *,
        cwd: AnyPath | None = None,
        env: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> AsyncJob:
        """Start a program with its arguments, or text for bash, in no session's way.

        `timeout` lowers `max_job_seconds`. Raises `Busy` if `max_jobs` are running.
        """
        request = CommandJob.of(
            command=as_command(command), cwd=as_text(cwd), env=env, timeout=timeout
        )
        return AsyncJob(self._transport, await self._transport.perform(ops.START_COMMAND, request))

    async def get(self, id: str) -> AsyncJob:
        """A handle on the job with this id. Raises `NotFound`."""
        request = JobRead.of(id=id, cursor=0, max_bytes=0)
        return AsyncJob(self._transport, await self._transport.perform(ops.READ_JOB, request))

    async def list(self) -> list[JobInfo]:
        """Those that are running and the last 200 that have ended, the newest first."""
        return (await self._transport.perform(ops.LIST_JOBS, Nothing())).jobs

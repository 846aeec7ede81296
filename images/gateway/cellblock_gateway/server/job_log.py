"""A job's output and its ending, on a volume, so that they wait for a controller to come by."""

import asyncio
import fcntl
import os
from contextlib import suppress
from pathlib import Path

import orjson

from cellblock_gateway.protocol import Cause, Ending, JobModel

FOLDER = Path("/run/cellblock/jobs")  # Only the gateway's user can get there.
KILLED_EXIT_CODE = 137


class JobLog:
    """The writer's end. Its lock tells any gateway on this volume that the job is running."""

    def __init__(self, job_id: str, max_bytes: int) -> None:
        self.model = JobModel(0)
        self._id, self._max_bytes = job_id, max_bytes
        self._file = os.open(path_of(job_id), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._changed = asyncio.Event()

    def append(self, data: bytes, *, may_cut: bool) -> Cause | None:
        """Returns why the job has to be stopped, if not all of `data` could be kept."""
        room = self._max_bytes - self.model.size
        if len(data) > room and not may_cut:
            return Cause.OVERFLOW
        try:
            written = os.pwrite(self._file, data[:room], self.model.size)
        except OSError:
            return Cause.STORAGE
        if written < min(len(data), room):
            return Cause.STORAGE
        self.model.size += written
        self._changed.set()
        return Cause.OVERFLOW if len(data) > room else None

    def end(self, ending: Ending) -> None:
        """Save how the job ended, give up the lock, and wake whoever waits."""
        self.model.ending = ending
        with suppress(OSError):  # It is still known for as long as this gateway runs.
            _model_path(self._id).write_bytes(orjson.dumps(self.model))
        os.close(self._file)
        self._changed.set()

    async def wait(self, seconds: float, for_size_past: int | None) -> None:
        """Until the job has ended, or its log has passed a size."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.model.ending:
                    if for_size_past is not None and self.model.size > for_size_past:
                        return
                    self._changed.clear()
                    await self._changed.wait()


def path_of(job_id: str) -> Path:
    return FOLDER / f"{job_id}.log"


def stored_model(job_id: str) -> JobModel:
    """Of a job that another gateway, or an earlier one, ran. Raises FileNotFoundError."""
    with open(path_of(job_id), "rb") as log:
        size = os.fstat(log.fileno()).st_size
        try:
            fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return JobModel(size)
    with suppress(FileNotFoundError, ValueError):
        stored = orjson.loads(_model_path(job_id).read_bytes())
        return JobModel(stored["size"], Ending(**stored["ending"]))
    return JobModel(size, Ending(Cause.GATEWAY_ENDED, KILLED_EXIT_CODE))


def remove(job_id: str) -> None:
    path_of(job_id).unlink(missing_ok=True)
    _model_path(job_id).unlink(missing_ok=True)


def _model_path(job_id: str) -> Path:
    return FOLDER / f"{job_id}.json"

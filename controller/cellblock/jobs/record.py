"""What the host keeps of each job. docs/jobs.md describes it as a stored format."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from cellblock.errors import NotFound, StorageError
from cellblock.models.artifacts import Artifact
from cellblock.models.jobs import JobInfo, JobKind, JobStatus, NotebookJob
from cellblock.models.notices import WithNotices
from cellblock.sessions.record import CollectedFile
from cellblock.settings import Settings
from cellblock.storage import locked, private_folder, replace_file, workspace_folder

FORMAT = 1
MAX_REMEMBERED = 200

_ID = re.compile(r"[0-9a-f]{16}")


def lists_in(settings: Settings) -> dict[str, list[str]]:
    """The workspace's four lists. Gateways share their volumes if they agree on these."""
    return settings.model_dump(include={"hide", "read_only", "review", "direct"})


class JobOutbox(BaseModel):
    """Where a job's $ARTIFACTS is, and which files there its session had stored before it began."""

    scratch_id: str
    name: str = "."
    collected: dict[str, CollectedFile] = {}


class JobRecord(WithNotices):
    """While `status` is `running`, the gateway has the truth, and this is how far we have read."""

    format: int = FORMAT
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    job_kind: JobKind
    summary: str
    session: str | None = None
    gateway: str
    lists: dict[str, list[str]] = {}  # As `lists_in` gave them.
    seconds: float
    max_bytes: int
    notebook: NotebookJob | None = None
    outbox: JobOutbox | None = None

    status: JobStatus = "running"
    exit_code: int | None = None
    started: float = Field(default_factory=time.time)
    ended: float | None = None

    fetched: int = 0  # How much of the gateway's log has been turned into output.
    size: int = 0  # Of that output. Anything past it in the file is from a fetch that was killed.
    last_read: int = 0  # Where the latest read without a cursor ended.
    artifact: str | None = None
    artifacts: list[Artifact] = []

    def info(self) -> JobInfo:
        """The part of it that a caller is shown."""
        fields = self.model_dump(include=set(JobInfo.model_fields))
        fields["started"] = datetime.fromtimestamp(self.started, UTC)
        fields["ended"] = self.ended and datetime.fromtimestamp(self.ended, UTC)
        return JobInfo(**fields)


class JobStore:
    """A workspace's jobs, which all processes share. A record is changed only under `lock`."""

    def __init__(self, settings: Settings) -> None:
        self._folder = workspace_folder(settings.home / "jobs", settings.workspace)

    def path(self, job_id: str, suffix: str) -> Path:
        """One of a job's files: its record, its log, its notebook or its lock."""
        return self._folder / f"{job_id}.{suffix}"

    def lock(self, job_id: str) -> AbstractAsyncContextManager[None]:
        """A context manager that waits until no other task or process has the job."""
        private_folder(self._folder)
        return locked(self.path(job_id, "lock"))

    def load(self, job_id: str) -> JobRecord:
        """Raises `NotFound`."""
        try:
            if not _ID.fullmatch(job_id):
                raise FileNotFoundError
            record = JobRecord.model_validate_json(self.path(job_id, "json").read_bytes())
        except FileNotFoundError:
            raise NotFound(f"There is no job {job_id!r}. The list of jobs has the ids.") from None
        except ValidationError:
            record = None
        if record is None or record.format != FORMAT:
            raise StorageError(f"Job {job_id} is damaged, or is from a newer cellblock.")
        return record

    def save(self, record: JobRecord) -> None:
        """Replace the record in one step, since others read it without the lock."""
        replace_file(self.path(record.id, "json"), record.model_dump_json().encode())

    def unfinished(self) -> list[str]:
        """The ids of those that are running, or are not yet tidied away. It reads no record."""
        return [name.removesuffix(".log") for name in self._names() if name.endswith(".log")]

    def newest_first(self) -> list[JobRecord]:
        """Every job's record, by when it started, whether or not it has ended."""
        return sorted(self._records(), key=lambda record: record.started, reverse=True)

    def remove(self, job_id: str) -> None:
        """Delete the job's files on the host. Its artifacts stay in the store."""
        for suffix in ("json", "log", "ipynb", "lock"):
            self.path(job_id, suffix).unlink(missing_ok=True)

    def forget_oldest(self) -> None:
        """Their artifacts stay."""
        ended = [record for record in self.newest_first() if record.status != "running"]
        for record in ended[MAX_REMEMBERED:]:
            self.remove(record.id)

    def _names(self) -> list[str]:
        return os.listdir(self._folder) if self._folder.is_dir() else []

    def _records(self) -> Iterator[JobRecord]:
        for name in self._names():
            if name.endswith(".json"):
                with suppress(NotFound, StorageError):
                    yield self.load(name.removesuffix(".json"))

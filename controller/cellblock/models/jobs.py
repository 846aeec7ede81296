"""Commands with exact bytes, and jobs that run in the background."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from cellblock.models.artifacts import Artifact
from cellblock.models.base import Argument, Binary, Env, PathText, Request, Response, SessionName
from cellblock.models.calls import MAX_CELLS, Cell, Status
from cellblock.models.files import Change
from cellblock.models.notebooks import NotebookRun
from cellblock.models.notices import WithNotices

MAX_STREAM_BYTES = 64 << 20  # Of each of an exec's three streams.
MAX_COMMAND_BYTES = 1 << 20  # Of its arguments and variables together.
MAX_INPUT_BYTES = 1 << 20  # Of one write to a job.
MAX_READ_BYTES = 16 << 20
MAX_WAIT_SECONDS = 600

JobKind = Literal["command", "cells", "notebook"]
JobStatus = Literal["running"] | Status
Argv = Annotated[list[Argument], Field(min_length=1, max_length=4096)]


class CommandRequest(Request):
    """What to run and where, as `exec` and a job of a command both take it."""

    command: Argument | Argv = Field(description="A program and its arguments, or text for bash.")
    cwd: PathText | None = Field(None, description="In the workspace, or an absolute path.")
    env: Env | None = None


class ExecRequest(CommandRequest):
    """Run a command, in no session, and wait for it."""

    stdin: Binary = Field(b"", max_length=MAX_STREAM_BYTES, repr=False)
    timeout: float | None = Field(None, description="Seconds, 1 to 600.")


class ExecResult(WithNotices):
    """How a command ended, and exactly what it wrote."""

    kind: Literal["exec"] = "exec"
    ok: bool = Field(description="Whether it ended by itself, with exit code 0.")
    status: Status
    exit_code: int = Field(description="As a shell gives it: 128 plus the number of a signal.")
    stdout: Binary = Field(repr=False)
    stderr: Binary = Field(repr=False)
    changes: list[Change] = Field([], description="As in the result of a call.")


class JobLimit(Request):
    """How long a job may run before it is stopped."""

    timeout: float | None = Field(None, gt=0, description="Seconds, up to `max_job_seconds`.")


class CommandJob(CommandRequest, JobLimit):
    """Start a command in the background. It belongs to no session."""


class CellsJob(JobLimit):
    """Start cells in the background. Their session is busy until they end."""

    cells: list[Cell] = Field(min_length=1, max_length=MAX_CELLS)
    cwd: PathText | None = Field(None, description="A folder inside the workspace.")
    reset: bool = Field(False, description="Start with a new kernel.")
    session: SessionName | None = Field(None, description="Without it, nothing is kept.")
    env: Env | None = None


class NotebookJob(NotebookRun):
    """Run a notebook in the background. Its outputs are saved when it ends."""

    timeout: float | None = Field(None, gt=0, description="Seconds for all of it.")


class JobRef(Request):
    """Names a job, which any process with this workspace may have started."""

    id: str = Field(pattern=r"^[\w-]{1,64}$", description="The job's id.")


class JobRead(JobRef):
    """Ask how a job stands, and for the output that is new."""

    cursor: int | None = Field(
        None,
        ge=0,
        le=2**53,
        description="0, or an earlier answer's. By default, where the last read without one ended.",
    )
    max_bytes: int | None = Field(None, ge=0, le=MAX_READ_BYTES, description="Of output.")
    max_output_bytes: int | None = Field(None, ge=256, le=2**53, description="Lowers the default.")


class JobWait(JobRead):
    """As a read, once the job has ended or `timeout` has passed."""

    timeout: float = Field(30, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait.")
    until: Literal["end", "output"] = Field("end", description="`output` also ends the wait.")


class JobWrite(JobRef):
    """Write to a command's standard input."""

    data: Binary = Field(b"", max_length=MAX_INPUT_BYTES)
    input: str = Field("", max_length=MAX_INPUT_BYTES, description="Text, written after `data`.")
    close: bool = Field(False, description="Then close it.")


class JobInfo(Response):
    """How a job stands."""

    id: str
    job_kind: JobKind
    summary: str = Field(description="How its code begins, or the notebook's path.")
    session: str | None
    status: JobStatus
    exit_code: int | None = Field(description="Null while it runs.")
    started: datetime
    ended: datetime | None
    artifact: str | None = Field(description="All of its output, once it has ended.")


class JobReport(JobInfo, WithNotices):
    """How a job stands, with a part of its output."""

    text: str = Field(description="All that a model needs to read.")
    output: str = Field(description="Sanitised, with standard error among standard output.")
    cursor: int = Field(description="Where the next read starts.")
    has_more: bool = Field(description="Whether there is output past the cursor already.")
    artifacts: list[Artifact] = Field(description="Its images, and what it put in $ARTIFACTS.")


class JobList(Response):
    """The jobs that are running, and those that have ended and are still remembered."""

    jobs: list[JobInfo] = Field(description="The newest first.")

"""Every operation: its name, its models, and its HTTP route."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from cellblock.models.artifacts import ArtifactList, ArtifactPage, ArtifactRead, ArtifactRef
from cellblock.models.base import Done, Nothing, Request, Response
from cellblock.models.calls import BashRequest, ExecuteRequest, Result
from cellblock.models.files import (
    ApplyRequest,
    Changed,
    Diff,
    DiffRequest,
    FileHistory,
    FileList,
    FileRef,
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
from cellblock.models.sessions import CheckpointRequest, RestoreRequest, SessionList, SessionRef

RequestT = TypeVar("RequestT", bound=Request)
ResponseT = TypeVar("ResponseT", bound=Response)


@dataclass(frozen=True)
class Operation(Generic[RequestT, ResponseT]):
    """One thing that a controller does, as every front door knows it.

    `route` is an HTTP method and a path. One that `streams` has progress before its response.
    """

    name: str
    route: str
    request: type[RequestT]
    response: type[ResponseT]
    streams: bool = False  # Whether progress can be followed on the way to the response.


EXECUTE = Operation("execute", "POST /v1/execute", ExecuteRequest, Result, streams=True)
BASH = Operation("bash", "POST /v1/bash", BashRequest, Result, streams=True)
EXEC = Operation("exec", "POST /v1/exec", ExecRequest, ExecResult, streams=True)

START_COMMAND = Operation("start_command", "POST /v1/jobs/command", CommandJob, JobReport)
START_CELLS = Operation("start_cells", "POST /v1/jobs/cells", CellsJob, JobReport)
START_NOTEBOOK = Operation("start_notebook", "POST /v1/jobs/notebook", NotebookJob, JobReport)
LIST_JOBS = Operation("list_jobs", "GET /v1/jobs", Nothing, JobList)
READ_JOB = Operation("read_job", "GET /v1/jobs/{id}", JobRead, JobReport)
WAIT_FOR_JOB = Operation("wait_for_job", "POST /v1/jobs/{id}/wait", JobWait, JobReport)
WRITE_TO_JOB = Operation("write_to_job", "POST /v1/jobs/{id}/input", JobWrite, Done)
KILL_JOB = Operation("kill_job", "POST /v1/jobs/{id}/kill", JobRead, JobReport)

LIST_SESSIONS = Operation("list_sessions", "GET /v1/sessions", Nothing, SessionList)
INTERRUPT = Operation("interrupt", "POST /v1/sessions/{session}/interrupt", SessionRef, Done)
CLOSE_SESSION = Operation("close_session", "DELETE /v1/sessions/{session}", SessionRef, Done)
CHECKPOINT = Operation(
    "checkpoint", "POST /v1/sessions/{session}/checkpoint", CheckpointRequest, Done
)
RESTORE = Operation("restore", "POST /v1/sessions/{session}/restore", RestoreRequest, Done)
DELETE_CHECKPOINT = Operation(
    "delete_checkpoint", "DELETE /v1/sessions/{session}/checkpoints/{name}", CheckpointRequest, Done
)
FORK = Operation("fork", "POST /v1/sessions/{session}/fork", CheckpointRequest, Done)
EXPORT_SESSION = Operation(
    "export_session", "POST /v1/sessions/{session}/export", SessionExport, NotebookExported
)

LIST_ARTIFACTS = Operation("list_artifacts", "GET /v1/artifacts", Nothing, ArtifactList)
READ_ARTIFACT = Operation("read_artifact", "GET /v1/artifacts/{id}", ArtifactRead, ArtifactPage)
DELETE_ARTIFACT = Operation("delete_artifact", "DELETE /v1/artifacts/{id}", ArtifactRef, Done)

LIST_FILES = Operation("list_files", "GET /v1/files", FileRef, FileList)
FILE_HISTORY = Operation("file_history", "GET /v1/files/history", HistoryRequest, FileHistory)
DIFF_FILES = Operation("diff_files", "GET /v1/files/diff", DiffRequest, Diff)
UNDO_FILES = Operation("undo_files", "POST /v1/files/undo", UndoRequest, Changed)
APPLY_FILES = Operation("apply_files", "POST /v1/files/apply", ApplyRequest, Changed)
DISCARD_FILES = Operation("discard_files", "POST /v1/files/discard", HeldPaths, Changed)

READ_NOTEBOOK = Operation("read_notebook", "GET /v1/notebooks", NotebookRead, NotebookView)
CREATE_NOTEBOOK = Operation("create_notebook", "POST /v1/notebooks", NotebookCreate, NotebookView)
EDIT_NOTEBOOK = Operation("edit_notebook", "POST /v1/notebooks/edit", NotebookEdit, NotebookEdited)
RUN_NOTEBOOK = Operation(
    "run_notebook", "POST /v1/notebooks/run", NotebookRun, NotebookRan, streams=True
)

DESCRIBE = Operation("describe", "GET /v1/description", Nothing, Description)
GATEWAY_STATUS = Operation("gateway_status", "GET /v1/gateway", Nothing, GatewayStatus)
GATEWAY_LOGS = Operation("gateway_logs", "GET /v1/gateway/logs", Nothing, Done)
WARM_UP = Operation("warm_up", "POST /v1/gateway", Nothing, Done)
STOP_GATEWAY = Operation("stop_gateway", "DELETE /v1/gateway", Nothing, Done)

OPERATIONS = [value for value in list(globals().values()) if isinstance(value, Operation)]

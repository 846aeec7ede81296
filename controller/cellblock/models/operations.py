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

Asked = TypeVar("Asked", bound=Request)
Answer = TypeVar("Answer", bound=Response)


@dataclass(frozen=True)
class Operation(Generic[Asked, Answer]):
    name: str
    route: str
    request: type[Asked]
    response: type[Answer]
    streams: bool = False  # Whether progress can be followed on the way to the response.


EXECUTE = Operation("execute", "POST /v1/execute", ExecuteRequest, Result, streams=True)
BASH = Operation("bash", "POST /v1/bash", BashRequest, Result, streams=True)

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

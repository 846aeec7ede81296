"""A call: the cells that go in, the events on the way, and the result."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from cellblock.errors import CallFailed, InvalidRequest, explain
from cellblock.models.artifacts import Artifact, OutputBound
from cellblock.models.base import (
    Argument,
    Binary,
    Env,
    PathText,
    Request,
    Response,
    SessionName,
    Text,
)
from cellblock.models.files import Change
from cellblock.models.notices import WithNotices

MAX_CELLS = 1000
# Even when each character takes six bytes in JSON, a cell fits a gateway's 10 MiB message.
MAX_CODE_CHARS = 1_500_000

Status = Literal["ok", "error", "timeout", "cancelled", "died"]
CellStatus = Literal["pending", "running", "complete", "error", "skipped"]
State = Literal["kept", "restored", "lost"]


class Cell(Request):
    """A piece of Python to run. Its `title` heads its output in a call of several cells."""

    code: Text = Field(max_length=MAX_CODE_CHARS)
    title: Text | None = Field(None, max_length=200)

    def __init__(self, code: str | None = None, title: str | None = None, **unknown: Any) -> None:
        try:
            super().__init__(**{"code": code, "title": title, **unknown})
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None

    # Without this flag, pydantic would route every validation through the `__init__` above.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]


class CallRequest(Request):
    """Where and for how long something runs."""

    timeout: float | None = Field(None, description="Seconds for the whole call, 1 to 600.")
    cwd: PathText | None = Field(None, description="A folder inside the workspace.")
    reset: bool = Field(False, description="Start with a new kernel.")
    session: SessionName | None = Field(None, description="Without it, nothing is kept.")
    keep: bool = Field(True, description="If false, the session ends with this call.")
    env: Env | None = None
    max_media_bytes: int | None = Field(
        None, ge=0, le=2**53, description="Lowers that setting for this call."
    )
    max_output_bytes: OutputBound | None = None


class ExecuteRequest(CallRequest):
    """Run cells in order in one kernel, under one timeout, until one of them fails."""

    cells: list[Cell] = Field(min_length=1, max_length=MAX_CELLS)


class BashRequest(CallRequest):
    """Run a command with bash, in the session's cwd and env."""

    command: Argument


class CellError(Response):
    """The exception that ended a call: its class's name, its message and its traceback."""

    name: str
    value: str
    traceback: str
    cell: int = Field(description="The cell's index, from 0.")


class CellResult(Response):
    """How one cell of a call went. `index` is from 0, and `duration` in seconds."""

    index: int
    title: str | None = None
    status: CellStatus = "pending"
    text: str = ""
    duration: float = 0.0


class Image(Response):
    """A picture that a cell displayed. In JSON, `data` is base64."""

    mime: Literal["image/png", "image/jpeg"]
    data: Binary = Field(repr=False, description="Base64 in JSON.")


class Truncation(Response):
    """How much of a long output is shown: its first `head_lines`, and then its last lines."""

    total_lines: int
    total_bytes: int
    head_lines: int = 0
    output_lines: int = Field(description="The lines that are shown, of the head and the tail.")
    output_bytes: int
    artifact: str | None = Field(description="Null only when the store could not be written.")


class Result(WithNotices):
    """All that came of a call. Code that fails gives one of these too, with `ok` false.

    `text` is for a model or a person, and the other fields for a program. `state` says whether the
    variables from earlier calls were kept, restored to an earlier point, or lost.
    """

    kind: Literal["result"] = "result"
    ok: bool
    status: Status
    text: str = Field(description="All that a model needs to read, notices included.")
    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    error: CellError | None = None
    cells: list[CellResult] = []
    images: list[Image] = []
    json_outputs: list[Any] = []
    status_events: list[dict[str, Any]] = []
    artifacts: list[Artifact] = []
    changes: list[Change] = Field(
        [], description="To the workspace: the first 200, held ones first."
    )
    truncation: Truncation | None = None
    cancelled: bool = False
    stdin_requested: bool = False
    call: int = Field(0, description="Its number in the session, from 1; 0 if it never began.")
    state: State = "kept"

    def raise_for_status(self) -> Self:
        """Return the result if it is `ok`. Otherwise raise `CallFailed`, with its text."""
        if not self.ok:
            raise CallFailed(self.text)
        return self


class Chunk(Response):
    """Sanitised text. `display` is a value or a rich output, and `error` a traceback."""

    kind: Literal["chunk"] = "chunk"
    cell: int
    stream: Literal["stdout", "stderr", "display", "error"]
    text: str


class Display(Response):
    """One structured output: an image, a JSON value or a status event."""

    kind: Literal["display"] = "display"
    cell: int
    image: Image | None = None
    json_output: Any = None
    status_event: dict[str, Any] | None = None


class CellState(Response):
    """The event of a cell's beginning, ending or being skipped."""

    kind: Literal["cell"] = "cell"
    cell: int
    title: str | None = None
    status: CellStatus
    duration: float = 0.0


Progress = Chunk | Display | CellState

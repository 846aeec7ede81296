"""What a controller and cellblock's gateway say to each other, beyond Jupyter's own protocol.

Neither package can import the other, so each has this file, and a test keeps the two the same.
It needs only the standard library. The controller validates all that it receives.
"""

from dataclasses import dataclass, field
from enum import StrEnum

# Raised with any change here that an older peer would misread. Both sides must have the same.
VERSION = 1

# The key in Jupyter's metadata: a kernel spec's for `About`, a request's for `ExecutionOptions`,
# and that of the `idle` which ends a cell for its `CellReport`.
METADATA_KEY = "cellblock"
# Where a session's $ARTIFACTS folder is, below its scratch id.
OUTBOX = "/outbox"
MAX_OUTBOX_FILES = 1000


class Capability(StrEnum):
    """Something that a stock gateway lacks."""

    CONTAINED = "contained"  # Code runs in the sandbox, and sees the workspace at /workspace.
    KILL = "kill"  # A kernel's process can be killed while its id lives on.
    LEASES = "leases"  # A kernel ends by itself once its controller has gone.
    CHECKPOINTS = "checkpoints"
    # It lists its kernels, knows which are busy, never restarts one by itself, and tells of a
    # death only after all that the kernel had said.
    EXACT_STATE = "exact_state"
    JOBS = "jobs"  # It runs commands, and jobs.
    ARTIFACTS = "artifacts"  # It sends the files in $ARTIFACTS.


@dataclass
class About:
    """How a gateway describes itself. The defaults describe a stock one."""

    protocol: int = VERSION
    instance: str = ""  # New each time that it starts.
    capabilities: list[str] = field(default_factory=list)
    landlock: int = 0
    is_in_use: bool = True  # Whether it has a kernel, a command or a job just now.


@dataclass
class Position:
    """A point in a session's history: just after this cell of this call."""

    call: int = 0  # From 1. With 0, nothing has run.
    cell: int = 0  # How many of the call's cells had been sent.


@dataclass
class KernelModel:
    """Jupyter's model of a kernel. A stock gateway gives only the first two fields."""

    id: str
    execution_state: str = ""
    cause_of_death: str | None = None
    scratch_id: str = ""  # Names the session's private folders, which its forks share.
    checkpoints: list[str] = field(default_factory=list)
    position: Position = field(default_factory=Position)  # That of its variables.
    job: str | None = None  # The one that is running cells in it.
    is_rescue_due: bool = False  # A rescue copy is planned, or is being taken.
    rescue_obstacle: str = ""  # Why the rescue copy is not newer, if one was refused.


@dataclass
class ExecutionOptions:
    """What a controller asks of the gateway, with each cell."""

    position: Position = field(default_factory=Position)
    lease: float | None = None  # Seconds that the kernel outlives its last client.
    kill_after: float | None = None  # Seconds, in case the client can no longer stop the cell.
    rescue: bool = False  # Whether to keep a rescue copy of the variables that the cell leaves.
    notebook: bool = False  # The cell is a notebook's, and fails only where it would in Jupyter.
    outbox: str | None = None  # The name of the session's $ARTIFACTS folder.


@dataclass
class RescueStopped:
    """A rescue copy was refused, for the first time since one was last taken."""

    obstacle: str
    copy: Position | None = None  # That of the older copy, if there is one.


@dataclass
class CellReport:
    """What the gateway saw as a cell ended."""

    outbox_stamp: str = ""  # Changes whenever a file in $ARTIFACTS does.
    volume_mark: int | None = None  # Changes whenever the workspace does. None if that is unsure.
    rescue_stopped: RescueStopped | None = None  # It happened before this cell began.


@dataclass
class Refusals:
    """What the proxy has refused since a controller last asked."""

    hosts: list[str] = field(default_factory=list)  # Each is `host:port`.


@dataclass
class OutboxRequest:
    """Asks for the files in $ARTIFACTS. The answer is a run of `OutboxEntry` lines."""

    outbox: str
    known: dict[str, tuple[int, int]]  # The size and change time of those that are not wanted.
    max_bytes: int  # For all of the content together.


@dataclass
class OutboxEntry:
    """One line of JSON, then `follows` bytes of the file. A long file takes several entries."""

    name: str
    size: int
    changed: int
    follows: int = 0
    is_sent: bool = False  # False for a file that is known, or is past `max_bytes`.


class Cause(StrEnum):
    """Why a command or a job ended."""

    EXIT = "exit"  # By itself, well or badly.
    TIMEOUT = "timeout"
    KILLED = "killed"  # At a controller's request.
    OVERFLOW = "overflow"  # Its output passed the limit.
    STORAGE = "storage"  # Its output could not be written.
    DIED = "died"  # The kernel that ran its cells is gone.
    GATEWAY_ENDED = "gateway_ended"


@dataclass
class Ending:
    """How a command or a job ended."""

    cause: Cause
    exit_code: int  # As a shell gives it: 128 plus the number of a signal.
    volume_mark: int | None = None  # As in a `CellReport`.


@dataclass
class Command:
    """A process of the sandbox's own, which belongs to no session."""

    argv: list[str]
    cwd: str
    env: dict[str, str]


@dataclass
class ExecRequest:
    """The first message on an exec's WebSocket. Standard input follows, and then an empty message.

    Each message back starts with a byte: STDOUT, STDERR, or last ENDING, for an `Ending` in JSON.
    """

    id: str
    command: Command
    seconds: float


ENDING, STDOUT, STDERR = b"0", b"1", b"2"


@dataclass
class JobCell:
    """One of a job's cells."""

    request: list[str]  # The four parts of its `execute_request`.
    may_fail: bool = False


@dataclass
class JobRequest:
    """Either a command, or cells for a kernel.

    A command's log is its standard output and error. That of cells is their messages, each after
    its length in `FRAME_HEAD_BYTES`, least first, and in Jupyter's binary WebSocket form.
    """

    id: str
    seconds: float
    max_bytes: int
    max_jobs: int
    command: Command | None = None
    kernel_id: str | None = None
    cells: list[JobCell] = field(default_factory=list)


FRAME_HEAD_BYTES = 4


@dataclass
class JobModel:
    """How a job stands."""

    size: int  # Of its log so far.
    ending: Ending | None = None

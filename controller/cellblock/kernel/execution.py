"""The state of one cell. Messages go in and outputs come out; there is no I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from cellblock.kernel.wire import MALFORMED, Message, new_id
from cellblock.models.notices import Notice
from cellblock.sanitiser import sanitise

UNEXPLAINED = "this gateway does not say why"
_RATE_LIMIT = re.compile(r"IOPub (data|message) rate exceeded\.\n")
_MALFORMED_NOTICE = Notice(
    "malformed_message", "The kernel sent a malformed message, which was ignored."
)
_RATE_LIMIT_NOTICE = Notice(
    "rate_limited",
    "The gateway's rate limit dropped some output. Start the gateway with "
    "--ZMQChannelsWebsocketConnection.limit_rate=False.",
)

# A kernel raises a notice as display data of this type: an object with `code`, `text` and `fields`.
NOTICE_MIME = "application/x-cellblock-notice"
# The codes that it may use, and their fields. A cell can forge these, so none speaks of state.
KERNEL_NOTICES = {"stale_module": ("module", "path")}
MAX_KERNEL_NOTICES = 10  # For each cell.
MAX_NOTICE_CHARACTERS = 500


@dataclass(slots=True)
class Printed:
    """Text from one stream. It is not yet sanitised, and may begin and end in mid-line."""

    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(slots=True)
class Shown:
    """A display, with its `data` by MIME type. A "page" is help text for Jupyter's pager."""

    kind: Literal["execute_result", "display_data", "update_display_data", "page"]
    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None


@dataclass(slots=True)
class Cleared:
    """`clear_output`. With `wait`, the earlier outputs stay until there is a new one."""

    wait: bool


@dataclass(slots=True)
class Raised:
    """An exception that the kernel showed. The cell may have carried on after it."""

    name: str
    value: str
    traceback: list[str]


@dataclass(slots=True)
class Trouble:
    """A notice for the result, which is no part of the cell's own output."""

    notice: Notice


Output = Printed | Shown | Cleared | Raised | Trouble


def cause_of_death(message: Message) -> str | None:
    """A stock gateway's only sign of a death is that it is restarting the kernel."""
    state = message.content.get("execution_state") if message.kind == "status" else None
    if state not in ("dead", "restarting"):
        return None
    return str(message.metadata.get("cause") or UNEXPLAINED)[:500]


@dataclass
class Execution:
    """What is known so far of one request. `id` is the request's, which its answers name."""

    id: str = field(default_factory=new_id)
    started: bool = False
    error: Raised | None = None
    execution_count: int | None = None
    sender: str | None = None
    stdin_requested: bool = False
    death: str | None = None  # The cause.
    disconnected: bool = False
    was_stopped: bool = False
    killed: bool = False  # By us, because it would not stop.
    awaits_interrupt_reply: bool = False
    _replied: bool = False
    _idle: bool = False
    _kernel_notices: int = 0
    _is_in_widget: bool = False

    @property
    def answered(self) -> bool:
        """Whether both the reply and `idle` have come, in either order."""
        return self._replied and self._idle

    @property
    def done(self) -> bool:
        """Whether there is nothing more to wait for, though a cell that was cut off may run on."""
        # Until an interrupt is confirmed, it could still land in the next cell.
        settled = self.answered and not self.awaits_interrupt_reply
        return settled or self.disconnected or self.death is not None

    def receive(self, message: Message) -> list[Output]:
        """Output is taken whichever request it names, since a thread outlives its cell."""
        try:
            return list(self._receive(message, message.content))
        except (LookupError, TypeError):
            return [Trouble(_MALFORMED_NOTICE)]

    def _receive(self, message: Message, content: dict[str, Any]) -> Iterator[Output]:
        is_ours = message.parent == self.id
        match message.kind:
            case "stream":
                text = _typed(content["text"], str)
                yield Printed("stderr" if content["name"] == "stderr" else "stdout", text)
                if content["name"] == "stderr" and _RATE_LIMIT.match(text):
                    yield Trouble(_RATE_LIMIT_NOTICE)
            case "status":
                self.death = self.death or cause_of_death(message)
                self._idle |= is_ours and content["execution_state"] == "idle"
            case "execute_input" if is_ours:
                self.started = True
            case "display_data" if NOTICE_MIME in content["data"]:
                self._kernel_notices += 1
                if self._kernel_notices <= MAX_KERNEL_NOTICES:
                    yield Trouble(_kernel_notice(content["data"][NOTICE_MIME]))
            case "execute_result" | "display_data" | "update_display_data" as kind:
                display_id = _typed(content.get("transient") or {}, dict).get("display_id")
                metadata = _typed(content.get("metadata") or {}, dict)
                data = _typed(content["data"], dict)
                yield Shown(kind, data, metadata, str(display_id) if display_id else None)
            case "comm_msg":
                # This is how ipywidgets' `Output` begins and ends taking a cell's output.
                match content:
                    case {"data": {"state": {"msg_id": str(request)}}}:
                        self._is_in_widget = bool(request)
            case "clear_output" if not self._is_in_widget:  # A widget clears only its own area.
                yield Cleared(bool(content.get("wait")))
            case "error":
                raised = _raised(content)
                if is_ours and not (self._replied and self.error is None):
                    self.error = raised
                yield raised
            case "input_request":
                self.stdin_requested = True
            case "interrupt_reply":
                self.awaits_interrupt_reply = False
            case "execute_reply" | "kernel_info_reply" if is_ours:
                yield from self._reply(message, content)
            case kind if kind == MALFORMED:
                yield Trouble(_MALFORMED_NOTICE)

    def _reply(self, message: Message, content: dict[str, Any]) -> Iterator[Output]:
        self.started = self._replied = True  # Our gateway does not announce a quick cell's start.
        self.sender = message.sender
        if isinstance(count := content.get("execution_count"), int):
            self.execution_count = count
        if content.get("status") == "ok":
            self.error = None  # Code may show a traceback and carry on.
        elif self.error is None:
            self.error = Raised(
                str(content.get("ename", "Error")), str(content.get("evalue", "")), []
            )
        for payload in content.get("payload", ()):
            if payload["source"] == "page":
                yield Shown("page", _typed(payload["data"], dict))


def _kernel_notice(sent: Any) -> Notice:
    """Raises LookupError or TypeError unless it is one of `KERNEL_NOTICES`, with its fields."""
    fields = {name: _one_line(sent["fields"][name]) for name in KERNEL_NOTICES[sent["code"]]}
    return Notice(sent["code"], _one_line(sent["text"]), **fields)


def _one_line(text: Any) -> str:
    return " ".join(sanitise(_typed(text, str)[:MAX_NOTICE_CHARACTERS]).splitlines())


def _raised(content: dict[str, Any]) -> Raised:
    lines = [str(line) for line in _typed(content["traceback"], list)]
    return Raised(str(content["ename"]), str(content["evalue"]), lines)


def _typed(value: Any, expected: type) -> Any:
    if not isinstance(value, expected):
        raise TypeError
    return value

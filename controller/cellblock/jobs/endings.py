"""How a command or a job ended, as a status and in words."""

from cellblock.gateway.protocol import Cause, Ending
from cellblock.models.calls import Status
from cellblock.models.notices import Notice

_STATUSES: dict[Cause, Status] = {
    Cause.TIMEOUT: "timeout",
    Cause.KILLED: "cancelled",
    Cause.OVERFLOW: "cancelled",
    Cause.STORAGE: "cancelled",
    Cause.DIED: "died",
    Cause.GATEWAY_ENDED: "died",
}


def status_of(ending: Ending) -> Status:
    return _STATUSES.get(ending.cause, "error" if ending.exit_code else "ok")


def job_notices(ending: Ending, seconds: float, max_bytes: int) -> list[Notice]:
    """None for a job that ended by itself."""
    why = {
        Cause.TIMEOUT: f"It was stopped after {seconds:g} seconds, which was its limit.",
        Cause.KILLED: "It was killed.",
        Cause.OVERFLOW: (
            f"It was stopped: its output passed {max_bytes} bytes (the `max_artifact_bytes` "
            "setting)."
        ),
        Cause.STORAGE: "It was stopped: the sandbox's disk has no room for its output.",
        Cause.DIED: "Its kernel died. The session's next call says why, and what it has kept.",
        Cause.GATEWAY_ENDED: "It ended with its gateway, which was stopped or replaced.",
    }.get(ending.cause)
    return [Notice("job_stopped", why, cause=ending.cause.value)] if why else []

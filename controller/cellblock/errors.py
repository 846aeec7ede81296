"""Everything that cellblock raises. A failing cell is a `Result`, not one of these."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from pydantic import ValidationError


class CellblockError(Exception):
    """The root of the tree. `code` and `http_status` are how the error crosses HTTP."""

    code: ClassVar[str] = "internal"
    http_status: ClassVar[int] = 500


class InvalidRequest(CellblockError):
    """An argument is wrong. Nothing ran and nothing was changed."""

    code = "invalid_request"
    http_status = 400


class InvalidSetting(InvalidRequest):
    """A setting has a value that it does not accept, or does not exist."""

    code = "invalid_setting"


class NotFound(InvalidRequest):
    """No such file, artifact, session or checkpoint."""

    code = "not_found"
    http_status = 404


class Conflict(InvalidRequest):
    """The request does not fit the present state of a session or a file."""

    code = "conflict"
    http_status = 409


class TooLarge(InvalidRequest):
    """An input is past a stated limit."""

    code = "too_large"
    http_status = 413


class Refused(InvalidRequest):
    """The containment policy forbids the request."""

    code = "refused"
    http_status = 403


class Unauthorized(CellblockError):
    """The controller's token is missing or wrong."""

    code = "unauthorized"
    http_status = 401


class Busy(CellblockError):
    """The call waited for a session for as long as it may. Nothing ran."""

    code = "busy"
    http_status = 429


class GatewayError(CellblockError):
    """Docker, the gateway or a kernel could not be started or reached."""

    code = "gateway"
    http_status = 503


class StorageError(CellblockError):
    """A file that cellblock has to write or read is out of reach, as on a full disk."""

    code = "storage"
    http_status = 507


class CallFailed(CellblockError):
    """Raised by `Result.raise_for_status()`. The message is the result's text."""

    code = "call_failed"


def explain(error: "ValidationError", names: Mapping[str, str] | None = None) -> str:
    """Name each field that pydantic rejected and why, without repeating its value.

    `names` has the caller's own name for each field that it spells otherwise.
    """
    problems = []
    for problem in error.errors()[:5]:
        field = ".".join((names or {}).get(part, part) for part in map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {reason}" if field else reason)
    return "; ".join(problems)

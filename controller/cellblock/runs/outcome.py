"""How a cell ended, and the words for it."""

import re

from cellblock.cancellation import Stop
from cellblock.kernel.execution import Execution, Raised
from cellblock.models.calls import CellError, Status
from cellblock.models.notices import Notice
from cellblock.output.excerpt import bounded
from cellblock.output.sink import traceback_text
from cellblock.sanitiser import sanitise
from cellblock.settings import Settings
from cellblock.settings.sessions import MAX_TIMEOUT

MAX_ARTIFACTS_LISTED = 100
RUN_AS_A_JOB = "start it as a job, in the background."
STDIN_REQUESTED = Notice(
    "stdin_requested",
    "The code asked for input, which nobody can give. Pass the data in the code.",
)
# Libraries raise a plain ImportError for an optional package, and tell the reader to install it.
_ASKS_FOR_A_PACKAGE = re.compile(r"\b(pip|conda|install(ed)?|optional dependency)\b", re.IGNORECASE)


def status_of(execution: Execution, stop: Stop) -> Status:
    if execution.was_stopped or stop.reason == "overflow":
        return stopped_status(stop)
    if execution.death or execution.disconnected:
        return "died"
    return "error" if execution.error or execution.stdin_requested else "ok"


def stopped_status(stop: Stop) -> Status:
    return "timeout" if stop.reason == "timeout" else "cancelled"


def describe_error(execution: Execution, cell: int, settings: Settings) -> CellError:
    error = execution.error or Raised("EOFError", STDIN_REQUESTED, [])
    return CellError(
        name=sanitise(error.name[:200]),
        value=bounded(error.value, settings.max_output_bytes),
        traceback=bounded(traceback_text(error), settings.max_output_bytes),
        cell=cell,
    )


def notices(
    status: Status, execution: Execution, stop: Stop, seconds: float, settings: Settings
) -> list[Notice]:
    """Of a run that ended with `status`, and whose last cell was `execution`."""
    found = []
    if status == "timeout":
        found += timeout_notices(seconds)
    elif stop.reason == "overflow":
        limit = settings.max_artifact_bytes
        text = f"The cell was stopped: its output passed {limit} bytes"
        found.append(Notice("overflow", f"{text} (the `max_artifact_bytes` setting).", limit=limit))
    elif status == "cancelled":
        found.append(Notice("cancelled", "The call was cancelled."))
    if status != "ok" and execution.stdin_requested:
        found.append(STDIN_REQUESTED)
    if status == "error" and execution.error and _lacks_a_package(execution.error):
        found.append(Notice("missing_package", _how_to_add_a_package(settings)))
    return found


def timeout_notices(seconds: float) -> list[Notice]:
    longer = f"To run longer, {RUN_AS_A_JOB}"
    if seconds < MAX_TIMEOUT:
        longer = f"To run longer, raise `timeout`, up to {MAX_TIMEOUT}; or {RUN_AS_A_JOB}"
    return [
        Notice("timeout", f"Command timed out after {seconds:g} seconds", seconds=seconds),
        Notice("run_longer", longer),
    ]


def clamp_notices(asked: float | None, seconds: float) -> list[Notice]:
    """If a call was given less time than it asked for."""
    if asked is None or asked <= seconds:
        return []
    text = (
        f"`timeout` was cut to {seconds:g} seconds, the most for a call. For more, {RUN_AS_A_JOB}"
    )
    return [Notice("timeout_clamped", text, seconds=seconds)]


def _lacks_a_package(error: Raised) -> bool:
    if error.name == "ImportError":
        return _ASKS_FOR_A_PACKAGE.search(error.value[:2000]) is not None
    return error.name == "ModuleNotFoundError"


def _how_to_add_a_package(settings: Settings) -> str:
    if settings.backend == "local":
        return "To add a package, run `%pip install NAME`."
    by_owner = "have its owner list it in the `packages` setting (CELLBLOCK_PACKAGES=NAME)."
    if settings.allow_hosts:
        return f"To add a package to the sandbox, run `%pip install NAME`, or {by_owner}"
    return f"pip has no network here. To add a package to the sandbox, {by_owner}"

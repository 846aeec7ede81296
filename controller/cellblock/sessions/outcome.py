"""How a cell ended, and the words for it. A call and a notebook run share these."""

import re

from cellblock.cancellation import Stop
from cellblock.kernel.execution import Execution, Raised
from cellblock.models.calls import CellError, Status
from cellblock.output.sink import bounded, traceback_text
from cellblock.sanitiser import sanitise
from cellblock.settings import Settings

MAX_ARTIFACTS_LISTED = 100
STDIN_NOTICE = "The code asked for input, which nobody can give. Pass the data in the code."


def status_of(execution: Execution, stop: Stop) -> Status:
    if execution.was_stopped or stop.reason == "overflow":
        return stopped_status(stop)
    if execution.death or execution.disconnected:
        return "died"
    return "error" if execution.error or execution.stdin_requested else "ok"


def describe_error(
    status: Status, execution: Execution, cell: int, settings: Settings
) -> CellError | None:
    if status != "error":
        return None
    error = execution.error or Raised("EOFError", STDIN_NOTICE, [])
    return CellError(
        name=sanitise(error.name[:200]),
        value=bounded(error.value, settings.max_output_bytes),
        traceback=bounded(traceback_text(error), settings.max_output_bytes),
        cell=cell,
    )


def outcome_notices(
    status: Status, execution: Execution, stop: Stop, seconds: float, settings: Settings
) -> list[str]:
    notices = []
    if status == "timeout":
        notices.append(f"Command timed out after {seconds:g} seconds")
    elif stop.reason == "overflow":
        notices.append(
            f"The cell was stopped: its output passed {settings.max_artifact_bytes} bytes "
            "(the `max_artifact_bytes` setting)."
        )
    elif status == "cancelled":
        notices.append("The call was cancelled.")
    if execution.stdin_requested:
        notices.append(STDIN_NOTICE)
    if status == "error" and execution.error and (hint := _hint(execution.error, settings)):
        notices.append(hint)
    return notices


def stopped_status(stop: Stop) -> Status:
    return "timeout" if stop.reason == "timeout" else "cancelled"


def _hint(error: Raised, settings: Settings) -> str | None:
    if error.name == "ModuleNotFoundError":
        if settings.backend == "local":
            return "To add a package, run `%pip install NAME`."
        by_pip = "run `%pip install NAME`, or " if settings.allow_hosts else ""
        return (
            f"To add a package to the sandbox, {by_pip}have its owner list it in the `packages` "
            "setting (CELLBLOCK_PACKAGES=NAME)."
        )
    if error.name == "PermissionError" and re.search(r"'/tmp[/']", error.value[:500]):
        return (
            "Each session has a temporary folder of its own. Use `tempfile` or $TMPDIR, not /tmp."
        )
    if error.name == "RuntimeError" and error.value.startswith("asyncio.run() cannot be called"):
        return "Cells run in an event loop already. Write `await main()` instead."
    return None

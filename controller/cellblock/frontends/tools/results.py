"""An operation's response, in words for a model."""

from dataclasses import dataclass, field
from typing import Any

from cellblock.models.artifacts import ArtifactPage
from cellblock.models.base import Request, Response
from cellblock.models.calls import ExecuteRequest, Image, Result
from cellblock.models.jobs import JobList
from cellblock.models.notices import Notice
from cellblock.models.sessions import SessionList

MAX_JOBS = 30  # In a list.


@dataclass(frozen=True)
class ToolResult:
    """`text` and `images` are for the model. `response` is absent if the call was refused."""

    text: str
    is_error: bool = False
    images: list[Image] = field(default_factory=list)
    response: Response | None = None


def result_of(request: Request, response: Any, own: str | None) -> ToolResult:
    """`own` is the client's session. Most responses have their own `text`, `ok` and `images`."""
    if isinstance(response, SessionList):
        response.sessions = [
            info for info in response.sessions if info.name == own or info.name[0] != "~"
        ]
        return ToolResult(_sessions(response, own), response=response)
    if isinstance(response, JobList):
        lines = [f"{job.id}: {job.status}, {job.summary!r}" for job in response.jobs[:MAX_JOBS]]
        return ToolResult("\n".join(lines) or "There are no jobs.", response=response)
    if isinstance(response, ArtifactPage):
        return ToolResult(_page(response), response=response)
    if isinstance(request, ExecuteRequest) and (notice := _on_variables(request, response)):
        response.text = f"{response.text.rstrip()}\n\n{notice}\n".lstrip("\n")
        response.notices.append(notice)
    return ToolResult(
        response.text or "(no output)",
        is_error=not getattr(response, "ok", True),
        images=getattr(response, "images", []),
        response=response,
    )


def _on_variables(request: ExecuteRequest, result: Result) -> Notice | None:
    """A model expects its variables to last, and cannot see how its client connects."""
    if request.session is None:
        return Notice(
            "nothing_kept",
            "No variables were kept. To keep them, pass the same `session` name in each call.",
        )
    is_first_call = result.call == 1 and result.state == "kept"
    if is_first_call and result.error and result.error.name == "NameError":
        return Notice(
            "new_session",
            "This was the first call of a new session, so it had no variables. If an earlier call "
            "set that name, this client has connected anew since: pass the same `session` name in "
            "each call, or have the user run `cellblock mcp --session NAME` (over HTTP, "
            "/mcp?session=NAME).",
        )
    return None


def _sessions(listing: SessionList, own: str | None) -> str:
    lines = [
        f"{info.name}{' (your own)' if info.name == own else ''}: "
        f"{'busy' if info.busy else 'idle'}, cwd {info.cwd}, {info.calls} calls, "
        f"checkpoints: {', '.join(info.checkpoints) or 'none'}"
        for info in listing.sessions
    ]
    return "\n".join(lines) or "No session is running."


def _page(page: ArtifactPage) -> str:
    if page.is_binary:
        return page.text
    onward = "End"
    if page.next_offset:
        onward = f"Read on with offset={page.next_offset}"
        if page.next_column > 1:
            onward += f", column={page.next_column}"
    text = page.text.removesuffix("\n") if page.text else "(nothing found)"
    return f"{text}\n[{page.total_lines} lines. {onward}.]"

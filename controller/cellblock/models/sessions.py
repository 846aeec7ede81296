"""Sessions and their checkpoints."""

from datetime import datetime

from pydantic import Field

from cellblock.models.base import Env, Name, PathText, Request, Response, SessionName


class SessionRef(Request):
    """Names a session."""

    session: SessionName
    cwd: PathText | None = Field(None, description="Needed only if the name has several kernels.")


class CheckpointRequest(SessionRef):
    """Take or delete a checkpoint of a session's variables, or fork the session."""

    name: Name = Field(description="The checkpoint, or for a fork the new session.")
    env: Env | None = Field(None, description="Used if the session has yet to start.")


class RestoreRequest(CheckpointRequest):
    """Put a session's variables back as they were at a checkpoint, which is kept."""

    files: bool = Field(False, description="Undo the changes to files since, too.")
    refuse_review: bool = Field(False, description="As in an undo.")


class SessionInfo(Response):
    """A session that has a kernel. `last_used` is when its last call ended."""

    name: str
    cwd: str = Field(description="Relative to the workspace.")
    busy: bool
    calls: int
    started: datetime
    last_used: datetime
    checkpoints: list[str]


class SessionList(Response):
    """The sessions that have a kernel, by name and then by cwd."""

    sessions: list[SessionInfo]

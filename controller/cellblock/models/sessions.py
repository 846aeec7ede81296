"""Sessions and their checkpoints."""

from datetime import datetime

from pydantic import Field

from cellblock.models.base import Env, Name, PathText, Request, Response, SessionName


class SessionRef(Request):
    session: SessionName
    cwd: PathText | None = Field(None, description="Needed only if the name has several kernels.")


class CheckpointRequest(SessionRef):
    name: Name = Field(description="The checkpoint, or for a fork the new session.")
    env: Env | None = Field(None, description="Used if the session has yet to start.")


class RestoreRequest(CheckpointRequest):
    files: bool = Field(False, description="Undo the changes to files since, too.")
    refuse_review: bool = Field(False, description="As in an undo.")


class SessionInfo(Response):
    name: str
    cwd: str = Field(description="Relative to the workspace.")
    busy: bool
    calls: int
    started: datetime
    last_used: datetime
    checkpoints: list[str]


class SessionList(Response):
    sessions: list[SessionInfo]

"""Files in the workspace."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from cellblock.models.base import PathText, Request, Response

MAX_FILE_BYTES = 1 << 30
MAX_LISTED = 2000

FileKind = Literal["file", "folder", "symlink", "other"]
ChangeKind = Literal["created", "modified", "deleted"]
EntrySource = Literal["call", "put", "notebook", "apply", "undo"]


class FileRef(Request):
    path: PathText = Field(description="Relative to `cwd`, or absolute and inside the workspace.")
    cwd: PathText | None = Field(None, description="A folder inside the workspace.")


class FileInfo(Response):
    path: str = Field(description="Relative to the workspace.")
    kind: FileKind
    size: int = Field(description="In bytes; 0 for a hidden file and for all but files.")
    modified: datetime
    read_only: bool = Field(description="Whether `read_only` or `hide` covers it.")
    hidden: bool


class Change(Response):
    path: str = Field(description="Relative to the workspace.")
    kind: ChangeKind
    held: bool = Field(False, description="Whether it waits for the owner to apply it.")


class FileList(Response):
    path: str
    files: list[FileInfo] = Field(description=f"The first {MAX_LISTED} by name.")
    total: int

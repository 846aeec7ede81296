"""Files in the workspace."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from cellblock.errors import TooLarge
from cellblock.models.base import PathText, Request, Response

MAX_FILE_BYTES = 1 << 30
MAX_LISTED = 2000
MAX_CHANGES = 1000
MAX_ENTRY_CHANGES = 100
MAX_DIFF_BYTES = 16 << 20

FileKind = Literal["file", "folder", "symlink", "other"]
ChangeKind = Literal["created", "modified", "deleted"]
EntrySource = Literal["call", "put", "notebook", "apply", "undo"]
EntryId = Annotated[int, Field(ge=0, le=1 << 53)]
Paths = Annotated[list[PathText], Field(min_length=1, max_length=MAX_CHANGES)]


def check_size(path: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"{path} would pass the limit of {limit >> 20} MiB. Nothing was written.")


class FileRef(Request):
    """A path in the workspace. One that leads out of it, even by a symlink, is refused."""

    path: PathText = Field(description="Relative to `cwd`, or absolute and inside the workspace.")
    cwd: PathText | None = Field(None, description="A folder inside the workspace.")


class FileSource(FileRef):
    """A file to read: as it is now, or as the history saved it."""

    entry: EntryId | None = Field(
        None, description="Read the version that this entry of the history saved."
    )


class FileInfo(Response):
    """One file, folder or symlink, and which of the workspace's rules cover it."""

    path: str = Field(description="Relative to the workspace.")
    kind: FileKind
    size: int = Field(description="In bytes; 0 for a hidden file and for all but files.")
    modified: datetime
    read_only: bool = Field(description="Whether a write to it would be refused.")
    hidden: bool
    held: bool = Field(False, description="Whether this version waits for the owner to apply it.")


class Change(Response):
    """A path that was created, modified or deleted."""

    path: str = Field(description="Relative to the workspace.")
    kind: ChangeKind
    held: bool = Field(False, description="Whether it waits for the owner to apply it.")


class FileList(Response):
    """What is directly in a folder. `total` also counts what is not listed."""

    path: str
    files: list[FileInfo] = Field(description=f"The first {MAX_LISTED} by name.")
    total: int


class HistoryRequest(Request):
    """Ask for the newest entries of the history, or with `before` for older ones."""

    limit: int = Field(20, ge=1, le=1000)
    before: EntryId | None = Field(None, description="Only entries with a lower id.")


class HistoryEntry(Response):
    """The files that one call, write or undo changed. `total` also counts those not listed."""

    id: int
    time: datetime
    source: EntrySource
    session: str | None
    summary: str = Field(description="How the call's code began, or what was written or undone.")
    changes: list[Change] = Field(description=f"The first {MAX_ENTRY_CHANGES} by path.")
    total: int
    conflicts: list[str] = Field(
        description="Paths that both sides changed. The entry has the sandbox's version."
    )
    undone: bool

    def label(self) -> str:
        """Its source and the start of its summary."""
        return f"{self.source} `{self.summary[:60]}{'...' if self.summary[60:] else ''}`"

    def line(self) -> str:
        """The entry in one line, for people and models."""
        named = [f"{change.kind} {change.path}" for change in self.changes[:3]]
        if self.total > len(named):
            named.append(f"{self.total - len(named)} more")
        named += [f"conflict in {path}" for path in self.conflicts[:3]]
        state = " (undone)" if self.undone else ""
        began = f"{self.time.astimezone():%F %T}  {self.label()}"
        return f"{self.id}  {began}{state}: {', '.join(named)}"


class FileHistory(Response):
    """A page of the history."""

    entries: list[HistoryEntry] = Field(description="Newest first.")
    held: int = Field(description="How many changes wait for the owner. They are in no entry.")

    @property
    def text(self) -> str:
        """A line for each entry, and one for the changes that are held."""
        lines = [entry.line() for entry in self.entries] or ["No file has been changed."]
        if self.held:
            lines.append(f"Changes that are held for the owner to apply: {self.held}.")
        return "\n".join(lines)


class DiffRequest(Request):
    """Ask what the newest entry changed, or those after `since`, or what is `held`."""

    since: EntryId | None = Field(None, description="All entries after this one.")
    held: bool = False
    path: PathText | None = None
    max_output_bytes: int | None = Field(
        None, ge=256, le=MAX_DIFF_BYTES, description="By default, the setting of that name."
    )


class Diff(Response):
    """Changes as text and as a list. `total` also counts those that are not listed."""

    text: str = Field(description="A unified diff.")
    truncated: bool = False
    changes: list[Change] = Field(description=f"The first {MAX_CHANGES} by path.")
    total: int
    revision: int = Field(description="Of the held changes. `apply` takes it as `if_revision`.")


class UndoRequest(Request):
    """Put back what the newest entry changed, or all the entries after `to`."""

    to: EntryId | None = Field(None, description="Undo all entries after this one.")
    paths: Paths | None = None
    skip_changed: bool = False
    refuse_review: bool = Field(
        False, description="Refuse what `review` covers, as the tools for models do."
    )


class HeldPaths(Request):
    """Some or all of the changes that wait for the owner."""

    paths: Paths | None = Field(None, description="Files or folders. By default, all that is held.")


class ApplyRequest(HeldPaths):
    """Write held changes to the owner's folder."""

    if_revision: EntryId | None = Field(
        None, description="Refuse a change that was held after the diff with this `revision`."
    )


class Changed(Response):
    """What an undo, an apply or a discard did."""

    text: str
    changes: list[Change] = Field(description=f"The first {MAX_CHANGES} by path.")
    total: int
    skipped: list[str] = Field(description="The paths that `skip_changed` left as they are.")

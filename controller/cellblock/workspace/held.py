"""Changes that wait for the owner: code sees them, and the host does not have them yet."""

import errno
import os
import secrets
import time
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from cellblock.storage import replace_file
from cellblock.workspace.history import History
from cellblock.workspace.history_database import (
    MAX_INLINE_BYTES,
    DiskFull,
    decode,
    encode,
)
from cellblock.workspace.opener import Parts
from cellblock.workspace.versions import ABSENT, Version, look


class Draft(NamedTuple):
    """What a held change would put at its path."""

    kind: Literal["file", "symlink", "folder"]
    mode: int = 0
    file: BinaryIO | None = None
    target: str | None = None


class HeldChange(NamedTuple):
    """`base` is what the host had when the change was first held. `version` is None to delete."""

    serial: int
    reason: str
    version: Version | None
    by_host: bool
    base: Version


class Held:
    """At most one change for each path. They are never forgotten, and every method blocks.

    `signal` is rewritten whenever the host's side changes the table, so that whoever keeps the
    sandbox in step need not ask each time.
    """

    def __init__(self, history: History) -> None:
        self._history, self._database = history, history.database
        self.signal: Path = self._database.folder / "signal"

    def put(
        self, path: Parts, new: Draft | None, reason: str, *, by_host: bool = False
    ) -> int | None:
        """Hold a change in place of any earlier one. Returns its serial, or None if no room."""
        database, version = self._database, _version(new)
        with self._history.lock():
            earlier = self.get(path)
            try:
                base = earlier.base if earlier else look(self._history.root, path, MAX_INLINE_BYTES)
                with database.transaction(durable=by_host):
                    database.delete("held", "path = ?", encode(path))
                    row = database.execute(
                        "INSERT INTO held (path, reason, by_host, old, old_data, new, new_data) "
                        "VALUES (?, ?, ?, ?, ?, ?, ?)",
                        *(encode(path), reason, by_host, *base.stored(), *version.stored()),
                    ).lastrowid
                    if row and new and new.file and version.data is None:
                        database.save_large("held", row, new.file, version.size)
            except (OSError, DiskFull):
                return None
            if by_host:
                self.announce()
        return row

    def drop(self, *paths: Parts) -> None:
        """Forget the changes to these paths. One that has none is passed over."""
        with self._history.lock(), self._database.transaction():
            for path in paths:
                self._database.delete("held", "path = ?", encode(path))

    def revision(self) -> int:
        """The highest serial so far."""
        with self._history.lock():
            return self._database.one("SELECT seq FROM sqlite_sequence WHERE name = 'held'") or 0

    def announce(self) -> None:
        """Rewrite the file `signal`, by which other processes see that what is held has changed."""
        replace_file(self.signal, secrets.token_hex(8).encode())

    def paths(self) -> dict[Parts, HeldChange]:
        """Every held change, without its content."""
        if not self._database.exists():
            return {}
        query = "SELECT path, id, reason, by_host, old, new FROM held ORDER BY path"
        with self._history.lock():
            return {decode(path): _change(*rest) for path, *rest in self._database.execute(query)}

    def get(self, path: Parts) -> HeldChange | None:
        """The change to one path, with the content that is small enough to be at hand."""
        if not self._database.exists():
            return None
        query = "SELECT id, reason, by_host, old, new, old_data, new_data FROM held WHERE path = ?"
        with self._history.lock():
            row = self._database.execute(query, encode(path)).fetchone()
        return _change(*row) if row else None

    def open(self, path: Parts) -> BinaryIO:
        """The content that a held file would get."""
        with self._history.lock():
            change = self.get(path)
            if change is None or change.version is None or change.version.kind != "file":
                raise FileNotFoundError(errno.ENOENT, "No file is held", "/".join(path))
            return self._database.content("held", change.serial, change.version)


def _version(draft: Draft | None) -> Version:
    if draft is None:
        return ABSENT
    if draft.kind == "symlink":
        return Version("symlink", target=draft.target)
    if draft.file is None:
        return Version("folder", draft.mode & 0o777)
    size = draft.file.seek(0, os.SEEK_END)
    draft.file.seek(0)
    data = draft.file.read(size) if size <= MAX_INLINE_BYTES else None
    return Version("file", draft.mode & 0o777, size, time.time_ns(), data=data)


def _change(
    serial: int,
    reason: str,
    by_host: int,
    old: str,
    new: str,
    old_data: bytes | None = None,
    new_data: bytes | None = None,
) -> HeldChange:
    version = Version.restored(new, new_data)
    base = Version.restored(old, old_data)
    return HeldChange(serial, reason, None if version == ABSENT else version, bool(by_host), base)

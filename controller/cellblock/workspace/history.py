"""The history: what cellblock replaced or deleted on the host, saved before it did."""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cellblock.errors import StorageError
from cellblock.models.files import EntrySource
from cellblock.sanitiser import sanitise
from cellblock.workspace.history_database import (
    MAX_INLINE_BYTES,
    Database,
    DiskFull,
    decode,
    encode,
)
from cellblock.workspace.opener import Parts, shown
from cellblock.workspace.versions import Version, look, open_exactly

ROW_BYTES = 300  # About what a change takes in the database, besides its content.
MAX_SUMMARY = 200
# What an entry keeps of the text that it wrote, so that its diff outlives later edits on the host.
MAX_NEW_TEXT_BYTES = 8 << 20


class History:
    """A log of entries, each the changes of one call, bounded by size and age.

    A change is saved as pending, then made on the host, then completed with what is there now. All
    of that is under one lock, so a pending change that anyone else finds is a killed process's, and
    they complete it. Every method blocks.
    """

    def __init__(self, root: Path, folder: Path, max_bytes: int, days: float) -> None:
        self.root, self.max_bytes, self._days = root, max_bytes, days
        self.database = Database(folder)
        self._has_swept = False

    def entry(
        self, source: EntrySource, *, session: str | None = None, summary: str = ""
    ) -> "Entry":
        """A new entry. It costs nothing, and is not listed, until something changes in it."""
        return Entry(self, source, session, summary)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other threads and processes from changing the workspace through the history."""
        with self.database.lock() as is_outermost:
            if is_outermost:
                self._recover()
            yield

    def newest_id(self) -> int:
        """The id that names the present state of the files, for `undo(to=...)`."""
        with self.lock():
            return self.database.one("SELECT seq FROM sqlite_sequence WHERE name = 'entries'") or 0

    def mark_undone(self, paths: Iterable[Parts], first: int, last: int, revive: bool) -> None:
        """Note that the changes to these paths in these entries no longer stand.

        With `revive`, the earlier changes that these entries undid stand again.
        """
        database, undo = self.database, self.newest_id()
        with database.transaction():
            for path in map(encode, paths):
                if revive:
                    earlier = "path = ?1 AND entry < ?2 AND undone >= ?2"
                    database.execute(f"UPDATE changes SET undone = 0 WHERE {earlier}", path, first)
                these = "path = ? AND entry BETWEEN ? AND ? AND NOT undone"
                database.execute(
                    f"UPDATE changes SET undone = ? WHERE {these}", undo, path, first, last
                )

    def make_room(self, size: int, spared: int | None) -> bool:
        """Forget the oldest entries, up to `spared`, until `size` more bytes fit, if they can."""
        database = self.database
        excess = database.one("SELECT bytes FROM facts") + size - self.max_bytes
        if excess <= 0:
            return True
        oldest_first = "SELECT entry, bytes FROM changes WHERE entry < ? ORDER BY entry"
        for entry, freed in database.execute(oldest_first, spared or 1 << 62):
            excess -= freed
            if excess <= 0:
                self._forget_through(entry)
                return True
        return False

    def expire(self) -> None:
        """Forget the entries that are too old, and give their space back."""
        database = self.database
        too_old = time.time() - self._days * 86400
        oldest = database.one("SELECT time FROM entries ORDER BY id LIMIT 1")
        if oldest is not None and oldest < too_old:
            with database.transaction():
                last = database.one("SELECT max(id) FROM entries WHERE time < ?", too_old)
                self._forget_through(last)
        if database.one("PRAGMA freelist_count") > 1000:
            database.execute("PRAGMA incremental_vacuum").fetchall()

    def keep_for_a_while(self) -> None:
        """Note when all that is here will have expired, and empty other workspaces' that have.

        Nobody else would, for a workspace that is never opened again.
        """
        until = self.database.folder / "kept-until"
        until.touch()
        os.utime(until, (time.time() + self._days * 86400,) * 2)
        if self._has_swept:
            return
        self._has_swept = True
        for other in until.parents[2].glob(f"*/{until.parent.name}/{until.name}"):
            with suppress(OSError, StorageError):
                if other.stat().st_mtime < time.time():
                    History(self.root, other.parent, self.max_bytes, days=0)._empty(other)

    def _empty(self, until: Path) -> None:
        with closing(self.database), self.database.lock(wait=False):
            if until.stat().st_mtime < time.time():
                self.expire()
                until.unlink()

    def complete(self, row: int, now: Version) -> None:
        """Record what a pending change led to, or drop it if that is what was there before."""
        database = self.database
        query = "SELECT old, old_data, length(new_data) FROM changes WHERE id = ?"
        old, old_data, outdated_bytes = database.execute(query, row).fetchone()
        if now.is_same(Version.restored(old, old_data)):
            database.delete("changes", "id = ?", row)
            return
        growth = len(now.data or b"") - (outdated_bytes or 0)
        update = "SET pending = 0, new = ?, new_data = ?, bytes = bytes + ? WHERE id = ?"
        database.execute(f"UPDATE changes {update}", *now.stored(), growth, row)

    def drop_if_empty(self, entry: int) -> bool:
        """Delete an entry that has no changes. True if it was deleted."""
        is_empty = not self.database.one("SELECT 1 FROM changes WHERE entry = ?", entry)
        if is_empty:
            self.database.execute("DELETE FROM entries WHERE id = ?", entry)
        return is_empty

    def _forget_through(self, entry: int) -> None:
        self.database.delete("changes", "entry <= ?", entry)
        self.database.execute("DELETE FROM entries WHERE id <= ?", entry)
        self.database.execute("UPDATE facts SET forgotten_entry = max(forgotten_entry, ?)", entry)

    def _recover(self) -> None:
        database = self.database
        pending = database.execute("SELECT id, entry, path FROM changes WHERE pending").fetchall()
        if pending and self.root.is_dir():
            with suppress(DiskFull), database.transaction():
                for row, entry, path in pending:
                    self.complete(row, look(self.root, decode(path), MAX_INLINE_BYTES))
                    self.drop_if_empty(entry)


class Entry:
    """The changes of one call, one upload, or one undo. `id` is None while there are none."""

    def __init__(
        self, history: History, source: EntrySource, session: str | None, summary: str
    ) -> None:
        self.id: int | None = None
        self._history, self._database = history, history.database
        self._source, self._session, self._summary = source, session, summary
        self._new_text_bytes = 0

    @contextmanager
    def changing(
        self, paths: Iterable[Parts], appending: Collection[Parts] = ()
    ) -> Iterator["Batch"]:
        """Save what the host has at `paths`, so that the block may change them.

        The bytes of a path in `appending` stay where they are, as they do in an append or a chmod,
        and are not copied. Only a call is bound by the history's size: what the owner asks for is
        always saved, and the history shrinks again with the next call.
        """
        history, batch = self._history, Batch(self._history.root)
        paths = list(dict.fromkeys(paths))
        with history.lock():
            history.expire()
            replaces = any(
                path not in appending and os.path.lexists(history.root.joinpath(*path))
                for path in paths
            )
            try:
                with self._database.transaction(durable=replaces):
                    self._begin()
                    for path in paths:
                        if (row := self._save(path, path in appending)) is not None:
                            batch.rows[path] = row
            except DiskFull:
                batch.rows.clear()
            try:
                yield batch
            finally:
                self._finish(batch)
                self._drop_if_empty()

    def keep_conflict(self, path: Parts, file: BinaryIO, mode: int) -> bool:
        """Save the sandbox's version of a file that the host changed too. False means no room."""
        size = file.seek(0, os.SEEK_END)
        version = Version("file", mode & 0o777, size, time.time_ns())
        with self._history.lock():
            try:
                with self._database.transaction(durable=True):
                    self._begin()
                    is_kept = self._insert(path, "conflict", version, file) is not None
            except (OSError, DiskFull):
                is_kept = False
            self._drop_if_empty()
        return is_kept

    def _begin(self) -> None:
        # While a long call runs, others may have made room by forgetting its first changes.
        if self.id is None or not self._database.one("SELECT 1 FROM entries WHERE id = ?", self.id):
            summary = " ".join(sanitise(self._summary[: MAX_SUMMARY * 2]).split())[:MAX_SUMMARY]
            with suppress(OSError):  # On a full disk the change is refused for its own sake.
                self._history.keep_for_a_while()
            self.id = self._database.execute(
                "INSERT INTO entries (time, source, session, summary) VALUES (?, ?, ?, ?)",
                *(time.time(), self._source, self._session, summary),
            ).lastrowid

    def _drop_if_empty(self) -> None:
        with suppress(DiskFull), self._database.transaction():
            if self.id is not None and self._history.drop_if_empty(self.id):
                self.id = None

    def _save(self, path: Parts, is_append: bool) -> int | None:
        """The pending row that covers a path, or None if none can."""
        root = self._history.root
        try:
            old = look(root, path, -1 if is_append else MAX_INLINE_BYTES)
            if (row := self._own_last_change(path, old, is_append)) is not None:
                self._database.execute("UPDATE changes SET pending = 1 WHERE id = ?", row)
                return row
            if old.kind == "other":
                return None
            if old.kind != "file" or old.data is not None or is_append:
                how = "append" if is_append and old.kind == "file" else "replace"
                return self._insert(path, how, old)
            with open_exactly(root, path) as file:
                return self._insert(path, "replace", old, file)
        except OSError:
            return None

    def _own_last_change(self, path: Parts, now: Version, is_append: bool) -> int | None:
        """What this entry itself put on the host need not be saved before it changes it again."""
        last = self._database.execute(
            "SELECT id, entry, how, new, new_data, undone FROM changes "
            "WHERE path = ? AND how != 'conflict' ORDER BY id DESC LIMIT 1",
            encode(path),
        ).fetchone()
        if last is None or last[3] is None:
            return None
        row, entry, how, new, new_data, undone = last
        has_the_old_content = how == "replace" or is_append
        is_ours = entry == self.id and not undone and now.is_same(Version.restored(new, new_data))
        return int(row) if is_ours and has_the_old_content else None

    def _insert(
        self, path: Parts, how: str, old: Version, file: BinaryIO | None = None
    ) -> int | None:
        size = ROW_BYTES + (0 if how == "append" else old.size)
        if not self._history.make_room(size, spared=self.id) and self._source == "call":
            return None
        if file is not None and old.size <= MAX_INLINE_BYTES:
            file.seek(0)
            old, file = old._replace(data=file.read(old.size)), None
        row = self._database.execute(
            "INSERT INTO changes (entry, path, how, pending, bytes, old, old_data) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(self.id, encode(path), how, how != "conflict", size, *old.stored()),
        ).lastrowid
        assert row is not None
        if file is not None:
            try:
                self._database.save_large("changes", row, file, old.size)
            except OSError:
                self._database.delete("changes", "id = ?", row)
                raise
        return row

    def _finish(self, batch: "Batch") -> None:
        database = self._database
        try:
            with database.transaction():
                for path, row in batch.rows.items():
                    if path in batch.made:
                        self._history.complete(row, self._what_was_made(path, batch.made[path]))
                    else:
                        database.delete("changes", "id = ? AND new IS NULL", row)
                        database.execute("UPDATE changes SET pending = 0 WHERE id = ?", row)
        except DiskFull:
            pass  # The old versions are safe, and the rows are completed once there is room.

    def _what_was_made(self, path: Parts, made: Version) -> Version:
        """`made`, with its content if that is text and there is room for it."""
        room = min(
            MAX_INLINE_BYTES,
            MAX_NEW_TEXT_BYTES - self._new_text_bytes,
            self._history.max_bytes - self._database.one("SELECT bytes FROM facts"),
        )
        if made.kind != "file" or made.size > room:
            return made
        now = look(self._history.root, path, room)
        self._new_text_bytes += now.size
        is_text = now.data is not None and b"\0" not in now.data
        return now if is_text and now.is_same(made) else made


class Batch:
    """The paths of one `Entry.changing` block."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.rows: dict[Parts, int] = {}
        self.made: dict[Parts, Version] = {}

    def covers(self, path: Parts) -> bool:
        """Whether the host's version is saved. If not, the path must not be changed."""
        return path in self.rows

    def require(self, path: Parts) -> None:
        """Raises `StorageError` unless the path's present version is safe in the history."""
        if not self.covers(path):
            raise StorageError(
                f"{shown(path)} was left as it is, because its present version cannot be saved in "
                "the history. Check that it can be read, and that CELLBLOCK_HOME's disk has room."
            )

    def done(self, path: Parts) -> None:
        """Say that the path has just been changed."""
        self.made[path] = look(self._root, path)

"""Reading the history: its entries, and the versions that a path went through."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

from cellblock.errors import NotFound
from cellblock.models.files import MAX_ENTRY_CHANGES, Change, HistoryEntry
from cellblock.workspace.history import History
from cellblock.workspace.history_database import MAX_INLINE_BYTES, decode, encode
from cellblock.workspace.opener import Parts, shown
from cellblock.workspace.versions import ABSENT, Version, change_of, look, open_exactly

_SELECT = "SELECT id, path, how, old, new FROM changes WHERE how != 'conflict' AND NOT pending"


class Row(NamedTuple):
    """One saved change. Its versions come without their content, which `SavedChanges` fetches."""

    id: int
    path: Parts
    how: str
    old: Version
    new: Version


class SavedChanges:
    """Queries, for a caller who holds the history's lock."""

    def __init__(self, history: History) -> None:
        self._root, self._database = history.root, history.database

    def entries(self, limit: int, before: int | None) -> list[HistoryEntry]:
        """Newest first, and only those with an id below `before`, if that is given."""
        query = "SELECT id FROM entries WHERE id < ? ORDER BY id DESC LIMIT ?"
        ids = self._database.execute(query, before or 1 << 62, limit).fetchall()
        return [self.entry(entry) for (entry,) in ids]

    def entry(self, entry: int) -> HistoryEntry:
        """One that exists, with its net change to each path."""
        database = self._database
        query = "SELECT time, source, session, summary FROM entries WHERE id = ?"
        time, source, session, summary = database.execute(query, entry).fetchone()
        changes: list[Change] = []
        total = 0
        for rows in self.by_path(entry, entry):
            total += 1
            if total <= MAX_ENTRY_CHANGES:
                changes.append(change_of(rows[0].path, rows[0].old, rows[-1].new))
        remains = "SELECT 1 FROM changes WHERE entry = ? AND how != 'conflict' AND NOT undone"
        return HistoryEntry(
            id=entry,
            time=datetime.fromtimestamp(time, UTC),
            source=source,
            session=session,
            summary=summary,
            changes=changes,
            total=total,
            conflicts=[shown(path) for path in self.conflicts(entry, entry)[:MAX_ENTRY_CHANGES]],
            undone=total > 0 and not database.one(remains, entry),
        )

    def newest(self, is_chosen: Callable[[Parts], bool], *, standing: bool = False) -> int | None:
        """The newest entry that changed a chosen path.

        With `standing`, undos and what they undid are passed over, so that each undo in a row goes
        one step further back.
        """
        query = (
            "SELECT entry, path FROM changes JOIN entries ON entries.id = entry WHERE how != "
            "'conflict' AND NOT (? AND (undone OR source = 'undo')) ORDER BY entry DESC"
        )
        with closing(self._database.execute(query, standing)) as rows:
            return next((entry for entry, path in rows if is_chosen(decode(path))), None)

    def require_all_after(self, entry: int, newest: int) -> None:
        """Raise `NotFound` unless every change after this entry is still here."""
        if entry > newest:
            raise NotFound(f"The history has no entry {entry}. Its newest is {newest}.")
        forgotten = self._database.one("SELECT forgotten_entry FROM facts")
        if entry < forgotten:
            raise NotFound(
                f"The history no longer reaches back to entry {entry}, only to {forgotten}. "
                "max_history_bytes and history_days say how much it keeps."
            )

    def by_path(self, first: int, last: int) -> Iterator[list[Row]]:
        """The changes in these entries: a list for each path, oldest first."""
        query = f"{_SELECT} AND entry BETWEEN ? AND ? ORDER BY path, id"
        rows = map(_row, self._database.execute(query, first, last))
        return (list(group) for _, group in groupby(rows, lambda row: row.path))

    def conflicts(self, first: int, last: int) -> list[Parts]:
        """The paths that both sides changed, in the entries from `first` to `last`."""
        query = "SELECT DISTINCT path FROM changes WHERE entry BETWEEN ? AND ? AND how = 'conflict'"
        return [decode(path) for (path,) in self._database.execute(query, first, last)]

    def old(self, row: Row) -> Version:
        """The version before this change, with its content if that is in the database."""
        query = "SELECT old_data FROM changes WHERE id = ?"
        return row.old._replace(data=self._database.one(query, row.id))

    def new(self, row: Row) -> Version:
        """The version after this change, with its content if that is in the database."""
        query = "SELECT new_data FROM changes WHERE id = ?"
        return row.new._replace(data=self._database.one(query, row.id))

    def follows(self, earlier: Row, later: Row) -> bool:
        """Whether the host left the path alone between two changes."""
        return self.new(earlier).is_same(self.old(later))

    def open_old(self, row: Row) -> BinaryIO | None:
        """A file that starts with the old version's bytes, unless they are gone."""
        if row.how == "append":
            return self.open_new(row)
        return self._database.content("changes", row.id, self.old(row))

    def open_new(self, row: Row) -> BinaryIO | None:
        """The same for the new version. Unless it was saved, it is what the next change found."""
        while (new := self.new(row)).data is None:
            query = f"{_SELECT} AND path = ? AND id > ? ORDER BY id LIMIT 1"
            found = self._database.execute(query, encode(row.path), row.id).fetchone()
            if found is None:
                is_on_host = new.is_same(look(self._root, row.path))
                return open_exactly(self._root, row.path) if is_on_host else None
            if not self.follows(row, later := _row(found)):
                return None
            if later.how != "append":
                return self.open_old(later)
            row = later
        return self._database.content("changes", row.id, new)

    def saved_by(self, entry: int, path: Parts) -> tuple[Version, BinaryIO]:
        """The sandbox's side of a conflict in this entry, or else the file that it replaced."""
        found = self._database.execute(
            "SELECT id, path, how, old, new FROM changes WHERE entry = ? AND path = ? "
            "ORDER BY CASE how WHEN 'conflict' THEN -id ELSE id END",
            *(entry, encode(path)),
        ).fetchone()
        row = found and _row(found)
        file = self.open_old(row) if row and row.old.kind == "file" else None
        if file is None:
            raise NotFound(f"Entry {entry} of the history has no earlier version of {shown(path)}.")
        return row.old, file

    def on_host(self, path: Parts) -> Version:
        """The version that the host's folder has now, with its content if that is small."""
        return look(self._root, path, MAX_INLINE_BYTES)


def _row(columns: Sequence[Any]) -> Row:
    row, path, how, old, new = columns
    return Row(
        row, decode(path), how, Version.restored(old), Version.restored(new) if new else ABSENT
    )

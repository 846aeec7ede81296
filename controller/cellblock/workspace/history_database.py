"""Where the history and the held changes are stored. docs/files.md describes the format."""

import fcntl
import io
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from cellblock.errors import StorageError
from cellblock.workspace.opener import Parts
from cellblock.workspace.versions import Version, copy_bytes

FORMAT = 1
# Content of at most this size is in the database, and larger content in a file beside it.
MAX_INLINE_BYTES = 1 << 20

_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, source TEXT NOT NULL,
    session TEXT, summary TEXT NOT NULL);
CREATE TABLE changes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, entry INTEGER NOT NULL, path BLOB NOT NULL,
    how TEXT NOT NULL, pending INTEGER NOT NULL, undone INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL, old TEXT NOT NULL, new TEXT, old_data BLOB, new_data BLOB);
CREATE INDEX changes_by_entry ON changes (entry);
CREATE INDEX changes_by_path ON changes (path);
CREATE INDEX pending_changes ON changes (id) WHERE pending;
CREATE TABLE held (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB NOT NULL UNIQUE, reason TEXT NOT NULL,
    by_host INTEGER NOT NULL, old TEXT NOT NULL, new TEXT NOT NULL, old_data BLOB, new_data BLOB);
CREATE TABLE facts (bytes INTEGER NOT NULL, forgotten_entry INTEGER NOT NULL);
INSERT INTO facts VALUES (0, 0);
CREATE TRIGGER count_new AFTER INSERT ON changes
    BEGIN UPDATE facts SET bytes = bytes + new.bytes; END;
CREATE TRIGGER count_changed AFTER UPDATE OF bytes ON changes
    BEGIN UPDATE facts SET bytes = bytes + new.bytes - old.bytes; END;
CREATE TRIGGER count_gone AFTER DELETE ON changes
    BEGIN UPDATE facts SET bytes = bytes - old.bytes; END;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class DiskFull(StorageError):
    """A transaction found no room, and changed nothing."""


class Database:
    """One workspace's SQLite file, and the large contents beside it.

    Whoever uses it holds `lock`, which keeps out other threads and other processes. A large content
    is written before its row and deleted after it, so a kill leaves at worst a file with no row,
    which the next process to open the database deletes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._thread_lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._lock_file: BinaryIO | None = None
        self._is_locked = False
        self._dropped: list[Path] = []

    @contextmanager
    def lock(self, *, wait: bool = True) -> Iterator[bool]:
        """It may be taken again inside itself, and then gives False."""
        with self._thread_lock:
            if self._is_locked:
                yield False
                return
            file = self._take_lock_file(wait)
            try:
                self._is_locked = True
                if self._connection is None:
                    self._open()
                yield True
            except sqlite3.Error as error:
                raise StorageError(f"Cannot use the history in {self.folder}: {error}.") from error
            finally:
                self._is_locked = False
                fcntl.flock(file, fcntl.LOCK_UN)

    def close(self) -> None:
        """The next `lock` opens it again. If a thread is using it, it closes once collected."""
        if self._thread_lock.acquire(blocking=False):
            for each in (self._connection, self._lock_file):
                if each is not None:
                    each.close()
            self._connection = self._lock_file = None
            self._thread_lock.release()

    def exists(self) -> bool:
        """Whether anything has ever been stored. Asking makes no file."""
        return self._connection is not None or (self.folder / "history.sqlite").exists()

    def execute(self, statement: str, *values: Any) -> sqlite3.Cursor:
        """Run one SQL statement, for a caller who holds the lock."""
        assert self._connection is not None and self._is_locked
        return self._connection.execute(statement, values)

    def one(self, query: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        row: Sequence[Any] | None = self.execute(query, *values).fetchone()
        return row[0] if row else None

    @contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[None]:
        """Any transaction outlives a kill. A `durable` one outlives a power cut."""
        assert self._connection is not None
        self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self._dropped.clear()
        try:
            with self._connection:
                self.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise DiskFull(f"Cannot write the history in {self.folder}: {error}.") from error
            raise
        for path in self._dropped:
            path.unlink(missing_ok=True)

    def save_large(self, table: str, row: int, source: BinaryIO, size: int) -> None:
        """Write a row's content to a file of its own and flush it to disk, or leave no file."""
        path = self.folder / f"{table}-{row}"
        try:
            with open(path, "wb") as file:
                copy_bytes(source, file, size)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def delete(self, table: str, condition: str, *values: Any) -> None:
        """Delete rows, and their large contents once the transaction has ended well."""
        saved = {"changes": "old", "held": "new"}[table]
        large = f"json_extract({saved}, '$.size') > {MAX_INLINE_BYTES}"
        rows = self.execute(f"SELECT id FROM {table} WHERE {condition} AND {large}", *values)
        self._dropped += [self.folder / f"{table}-{row}" for (row,) in rows]
        self.execute(f"DELETE FROM {table} WHERE {condition}", *values)

    def content(self, table: str, row: int, version: Version) -> BinaryIO:
        """Open a version's content, whether it is in its row or in a file of its own."""
        if version.data is not None:
            return io.BytesIO(version.data)
        return open(self.folder / f"{table}-{row}", "rb")

    def _take_lock_file(self, wait: bool) -> BinaryIO:
        while True:
            if self._lock_file is None:
                for folder in reversed((self.folder, *self.folder.parents[:3])):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock_file = open(self.folder / "lock", "ab", buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._lock_file.close)
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.fstat(self._lock_file.fileno()).st_nlink:
                return self._lock_file
            self.close()  # The folder has been deleted, and what we saved in it would be lost.

    def _open(self) -> None:
        path = self.folder / "history.sqlite"
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, connection.close)
        (found,) = connection.execute("PRAGMA user_version").fetchone()
        if found == 0:
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.executescript(_SCHEMA)
        elif found != FORMAT:
            raise StorageError(
                f"The history in {self.folder} has format {found}, and this cellblock reads "
                f"format {FORMAT}. Upgrade cellblock."
            )
        connection.execute("PRAGMA journal_size_limit = 4194304")
        self._connection = connection
        for table in ("changes", "held"):
            for content in self.folder.glob(f"{table}-*"):
                row = content.name.removeprefix(f"{table}-")
                if not self.one(f"SELECT 1 FROM {table} WHERE id = ?", row):
                    with suppress(OSError):
                        content.unlink()


def encode(parts: Parts) -> bytes:
    return os.fsencode("/".join(parts))


def decode(path: bytes) -> Parts:
    return tuple(os.fsdecode(path).split("/"))

"""The files of named sessions, which every process with the same workspace shares."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from cellblock.errors import StorageError
from cellblock.sessions import losses
from cellblock.sessions.record import FORMAT, REMEMBERED_SECONDS, Record
from cellblock.settings import Settings
from cellblock.storage import is_locked, private_folder, try_lock, wait_for_lock

logger = logging.getLogger(__name__)


class RecordStore:
    """Finds a session's file, and looks at records without their locks."""

    def __init__(self, settings: Settings) -> None:
        sessions = private_folder(settings.home / "sessions")
        self._folder = private_folder(sessions / _digest(str(settings.workspace)))
        self._dormant: dict[str, tuple[float, float]] = {}  # A file's time, and when to look again.

    def path(self, name: str, cwd: str) -> Path:
        """Where that session's file is, or would be. Its name is made of digests."""
        return self._folder / f"{_digest(name)}-{_digest(cwd)}.json"

    def named(self, name: str) -> Iterator[Record]:
        """A name has a record for each cwd."""
        start = _digest(name)
        files = (file for file in os.listdir(self._folder) if file.startswith(start))
        return filter(None, map(self._peek, files))

    def current(self) -> Iterator[Record]:
        """Those with a kernel, and those that are due to be forgotten. The others may be
        thousands, so each is read again only when its file has changed."""
        known, self._dormant, now = self._dormant, {}, time.time()
        for file in os.listdir(self._folder):
            try:
                changed = os.stat(f"{self._folder}/{file}").st_mtime
            except FileNotFoundError:
                continue
            last_changed, look_again = known.get(file, (None, 0))
            if changed == last_changed and now < look_again:
                self._dormant[file] = known[file]
                continue
            record = self._peek(file)
            if record and (record.kernel or record.is_forgotten):
                yield record
            elif record and changed < now - 2:  # A newer file could change and keep its time.
                self._dormant[file] = (changed, record.last_used + REMEMBERED_SECONDS)

    def _peek(self, file: str) -> Record | None:
        with suppress(OSError, ValidationError):
            return Record.model_validate_json((self._folder / file).read_bytes())
        return None


class RecordFile:
    """One named session's file. It is read and written only between a lock and `unlock`.

    The lock is the OS's, so a process that is killed gives it up. Beside the file, an empty one
    is how another process asks the holder to stop its call.
    """

    def __init__(self, path: Path, name: str, cwd: str) -> None:
        self._path, self._name, self._cwd = path, name, cwd
        self._stop_request = str(path.with_suffix(".stop"))
        self._descriptor: int | None = None
        self._written: bytes | None = None

    def try_lock(self) -> bool:
        """False if it is held elsewhere. A file that is missing is made, empty."""
        self._descriptor = try_lock(self._path)
        return self._descriptor is not None

    async def wait_for_lock(self) -> None:
        """It has no deadline of its own, and can be cancelled."""
        self._descriptor = await wait_for_lock(self._path)

    def unlock(self) -> None:
        """It does nothing if this object does not hold the lock."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def read_if_changed(self) -> Record | None:
        """None while the file holds what this object wrote. Raises `StorageError`."""
        assert self._descriptor is not None
        stored = os.pread(self._descriptor, os.lseek(self._descriptor, 0, os.SEEK_END), 0)
        if stored == self._written:
            return None
        if not stored:
            return Record(name=self._name, cwd=self._cwd)
        try:
            if _Versioned.model_validate_json(stored).format > FORMAT:
                raise StorageError(
                    f"Session {self._name!r} was made by a newer cellblock. Use another name."
                )
            return Record.model_validate_json(stored)
        except ValidationError:
            notice = losses.variables_lost(losses.RECORD_DAMAGED)
            return Record(name=self._name, cwd=self._cwd, state="lost", notices=[notice])

    def write(self, record: Record) -> None:
        """One write, padded over whatever was longer, so that a kill leaves the old or the new."""
        assert self._descriptor is not None
        self._written = None
        try:
            size = os.lseek(self._descriptor, 0, os.SEEK_END)
            stored = to_json(record).ljust(max(2048, size))
            os.pwrite(self._descriptor, stored, 0)
        except OSError as error:  # A full disk must not cost a call its result.
            logger.warning("The record of session %r was not saved: %s", self._name, error)
        else:
            self._written = stored

    def delete(self) -> None:
        """Remove the file. A process that is waiting for its lock makes a new one."""
        self._path.unlink(missing_ok=True)

    def request_stop(self) -> bool:
        """False if no process has a call to stop."""
        is_in_use = self._path.exists() and is_locked(self._path)
        if is_in_use:
            Path(self._stop_request).touch()
        return is_in_use

    def take_stop_request(self) -> bool:
        """Whether a stop has been requested since this was last asked."""
        is_requested = os.access(self._stop_request, os.F_OK)
        if is_requested:
            Path(self._stop_request).unlink(missing_ok=True)
        return is_requested


class _Versioned(BaseModel):
    format: int = FORMAT


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

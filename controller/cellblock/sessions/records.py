"""What is known of a session between calls. A named session's is a file, shared by processes."""

import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from cellblock.errors import StorageError
from cellblock.models.calls import State
from cellblock.sanitiser import sanitise
from cellblock.settings import Settings
from cellblock.storage import private_folder

FORMAT = 1
MAX_PENDING = 10
# A session without a kernel is remembered this long, so that its next call hears why.
REMEMBERED_SECONDS = 30 * 86400


class Versioned(BaseModel):
    format: int = FORMAT


class Record(Versioned):
    name: str
    cwd: str
    env: dict[str, str] = {}
    started: float = Field(default_factory=time.time)
    last_used: float = Field(default_factory=time.time)
    idle_timeout: float = 0  # That of the controller which used it last.
    calls: int = 0
    turn: str = ""  # Changes whenever a process has used the kernel.

    gateway: str = ""
    kernel: str | None = None
    sender: str | None = None  # How a stock kernel signs; it changes when the kernel is restarted.
    running: bool = False
    deaths: int = 0  # Since a cell last completed.
    checkpoints: list[str] = []

    outbox: str = Field(default_factory=lambda: secrets.token_hex(8))
    collected: dict[str, tuple[int, int]] = {}  # The size and time of each file already stored.

    state: State = "kept"  # This and the notices wait for the next result.
    notices: list[str] = []

    @property
    def is_expired(self) -> bool:
        return time.time() > self.last_used + self.idle_timeout

    @property
    def is_forgotten(self) -> bool:
        return time.time() > self.last_used + max(REMEMBERED_SECONDS, self.idle_timeout)

    @property
    def is_blank(self) -> bool:
        return not (self.kernel or self.calls or self.notices)

    def tell(self, notice: str, state: State = "kept") -> None:
        """A notice may quote sandboxed code."""
        self.notices = [*dict.fromkeys([*self.notices, sanitise(notice)])][-MAX_PENDING:]
        if state != "kept" and self.state != "lost":
            self.state = state

    def clear_news(self) -> None:
        self.state, self.notices = "kept", []


class Records:
    def __init__(self, settings: Settings) -> None:
        sessions = private_folder(settings.home / "sessions")
        self._folder = private_folder(sessions / _digest(str(settings.workspace)))
        self._dormant: dict[str, tuple[float, float]] = {}  # A file's time, and when to look again.

    def path(self, name: str, cwd: str) -> Path:
        return self._folder / f"{_digest(name)}-{_digest(cwd)}.json"

    def named(self, name: str) -> Iterator[Record]:
        start = _digest(name)
        files = (file for file in os.listdir(self._folder) if file.startswith(start))
        return filter(None, map(self._peek, files))

    def current(self) -> Iterator[Record]:
        """Those with a kernel, and those that are due to be forgotten. The others may be
        thousands, so each is read again only when its file has changed."""
        known, self._dormant, now = self._dormant, {}, time.time()
        for file in os.listdir(self._folder):
            with suppress(OSError):
                changed = os.stat(f"{self._folder}/{file}").st_mtime
                if (seen := known.get(file)) and seen[0] == changed and now < seen[1]:
                    self._dormant[file] = seen
                elif (record := self._peek(file)) and (record.kernel or record.is_forgotten):
                    yield record
                elif record and changed < now - 2:  # A newer file could change and keep its time.
                    self._dormant[file] = (changed, record.last_used + REMEMBERED_SECONDS)

    def _peek(self, file: str) -> Record | None:
        """Read without its lock, and so only for a look."""
        with suppress(OSError, ValidationError):
            return Record.model_validate_json((self._folder / file).read_bytes())
        return None


def read(descriptor: int) -> bytes:
    return os.pread(descriptor, _size(descriptor), 0)


def parse(stored: bytes, name: str, cwd: str) -> Record:
    try:
        if stored and Versioned.model_validate_json(stored).format > FORMAT:
            raise StorageError(f"Session {name!r} was made by a newer cellblock. Use another name.")
        return Record.model_validate_json(stored) if stored else Record(name=name, cwd=cwd)
    except ValidationError:
        notice = "Earlier variables are lost: the session's record was damaged."
        return Record(name=name, cwd=cwd, state="lost", notices=[notice])


def write(descriptor: int, record: Record) -> bytes:
    """One write, padded over whatever was longer, so that a kill leaves the old or the new."""
    stored = to_json(record).ljust(max(2048, _size(descriptor)))
    os.pwrite(descriptor, stored, 0)
    return stored


def _size(descriptor: int) -> int:
    return os.lseek(descriptor, 0, os.SEEK_END)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

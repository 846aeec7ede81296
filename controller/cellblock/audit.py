"""The audit log: one JSON object a line."""

import fcntl
import json
import os
import secrets
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cellblock.errors import StorageError

FORMAT = 1
ROTATE_BYTES = 64 << 20
OLD_FILES = 9

# A front door sets these for the request that it is handling.
front_door: ContextVar[str] = ContextVar("front_door", default="sdk")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def new_request_id() -> str:
    return secrets.token_hex(8)


class AuditLog:
    """Appends to `audit.jsonl` in CELLBLOCK_HOME, which any number of processes share."""

    def __init__(self, home: Path, backend: str, workspace: Path) -> None:
        self.path = home / "audit.jsonl"
        self._constants = {"backend": backend, "workspace": str(workspace)}

    def require(self, event: str, **details: Any) -> None:
        """Record what is about to happen. If that fails, it must not happen."""
        entry = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(),
            "event": event,
            "request": request_id.get() or new_request_id(),
            "door": front_door.get(),
            **self._constants,
            **details,
        }
        try:
            self._append(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            raise StorageError(
                f"Nothing was done, because the audit log {self.path} cannot be written: "
                f"{error.strerror}."
            ) from None

    def note(self, event: str, **details: Any) -> None:
        """Record what has happened. A failure must not cost the caller their result."""
        with suppress(StorageError):
            self.require(event, **details)

    def _append(self, line: bytes) -> None:
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            size = os.lseek(descriptor, 0, os.SEEK_END)
            if os.write(descriptor, line) < len(line):
                os.ftruncate(descriptor, size)  # Half a line would spoil the next one too.
                raise OSError(0, "the disk is full")
            if size > ROTATE_BYTES:
                # While we waited for the lock, another process may have rotated this very file.
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(descriptor), self.path.stat()):
                        self._rotate()
        finally:
            os.close(descriptor)

    def _rotate(self) -> None:
        names = [str(self.path), *(f"{self.path}.{age}" for age in range(1, OLD_FILES + 1))]
        for age in reversed(range(OLD_FILES)):
            with suppress(FileNotFoundError):
                os.replace(names[age], names[age + 1])

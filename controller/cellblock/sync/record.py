"""What the host's folder and one volume last agreed on. docs/sync.md describes the format.

The record may lag behind the trees, and is never ahead of them. A path that crossed without being
recorded looks changed on both sides, is found to be the same, and is recorded then. So the file
needs no fsync, and a line that a kill cut short is dropped.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cellblock.errors import StorageError
from cellblock.injected.volume.editor import write_all
from cellblock.injected.volume.listing import OTHER, Entry
from cellblock.storage import replace_file

FORMAT = 1
UNKNOWN = Entry(OTHER, mode=-1)  # No tree has this entry, so a side that is given it has changed.

_PATHS_IN_A_LINE = 1000


class Agreed(NamedTuple):
    """One path as it was on each side when they were last in step. None is absent."""

    host: Entry | None = None
    volume: Entry | None = None
    hidden_by: str = ""  # "name" or "content", if the volume has only an empty stand-in.
    held: int | None = None  # The serial number of the held change that the volume shows.


NEVER_SEEN = Agreed()


class Terms(NamedTuple):
    """What the record holds good for."""

    volume: str
    boot: str
    root: int
    lists: str


class Record:
    """Several processes may share one. Hold their lock, and call `catch_up` first."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.terms: Terms | None = None
        self.agreed: dict[str, Agreed] = {}
        self._descriptor: int | None = None
        self._position = self._written = 0

    def catch_up(self) -> set[str]:
        """Read what others have written. Returns the paths that it concerns."""
        news: set[str] = set()
        if self._descriptor is None or not os.fstat(self._descriptor).st_nlink:
            news.update(self.agreed)
            self._open()
        assert self._descriptor is not None
        if os.fstat(self._descriptor).st_size == self._position:
            return news
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(self._position)
            for line in file:
                try:
                    news.update(self._take(line))
                except (ValueError, TypeError, LookupError, AttributeError):
                    os.ftruncate(self._descriptor, self._position)
                    break
                self._position += len(line)
        return news

    def update(self, changes: Mapping[str, Agreed]) -> None:
        """This process remembers them even if the disk is full."""
        assert self.terms and self._descriptor is not None
        self._remember(changes)
        if self._written > 2 * len(self.agreed) + 10_000:
            self.rewrite(self.terms)
            return
        data = _lines(changes)
        try:
            write_all(self._descriptor, data)
        except OSError:
            os.ftruncate(self._descriptor, self._position)
            raise
        self._position += len(data)

    def rewrite(self, terms: Terms, changes: Mapping[str, Agreed] = {}) -> None:
        """Replace the file with one that has these terms, and each path only once."""
        self._remember(changes)
        agreed = self.agreed
        data = json.dumps({"format": FORMAT} | terms._asdict()).encode() + b"\n" + _lines(agreed)
        replace_file(self.path, data)
        self._open()
        self.terms, self.agreed = terms, agreed
        self._position, self._written = len(data), len(agreed)

    def close(self) -> None:
        """Close the file. Nothing is waiting to be written."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _open(self) -> None:
        self.close()
        self.terms, self.agreed, self._position, self._written = None, {}, 0, 0
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def _take(self, line: bytes) -> Mapping[str, Agreed]:
        if not line.endswith(b"\n"):
            raise ValueError("The line was cut short.")
        fields = json.loads(line)
        if self.terms:
            changes = {path: _agreed(*row) for path, row in fields.items()}
            self._remember(changes)
            return changes
        if fields["format"] != FORMAT:
            raise StorageError(
                f"{self.path} has format {fields['format']}, and this cellblock reads {FORMAT}. "
                "Upgrade cellblock."
            )
        self.terms = Terms(*(fields[name] for name in Terms._fields))
        return {}

    def _remember(self, changes: Mapping[str, Agreed]) -> None:
        self._written += len(changes)
        for path, agreed in changes.items():
            if agreed == NEVER_SEEN:
                self.agreed.pop(path, None)
            else:
                self.agreed[path] = agreed


def _agreed(host: Any, volume: Any, hidden_by: str, held: int | None) -> Agreed:
    return Agreed(host and Entry._make(host), volume and Entry._make(volume), hidden_by, held)


def _lines(changes: Mapping[str, Agreed]) -> bytes:
    rows = list(changes.items())
    starts = range(0, len(rows), _PATHS_IN_A_LINE)
    return "".join(f"{json.dumps(dict(rows[n : n + _PATHS_IN_A_LINE]))}\n" for n in starts).encode()

"""A call's text. The tail stays in memory, and past a bound the whole goes to an artifact."""

from typing import NamedTuple

from cellblock.artifacts.pages import is_inside_character
from cellblock.artifacts.store import Draft, Store
from cellblock.models.artifacts import Artifact
from cellblock.models.calls import Truncation


class Mark(NamedTuple):
    size: int
    newlines: int


class Tail:
    """The last `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self.kept = bytearray()

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self.kept += data[-self.limit :]
        del self.kept[: -self.limit]

    def rewind(self, size: int) -> None:
        del self.kept[max(0, len(self.kept) - (self.size - size)) :]
        self.size = size

    def text(self, start: int = 0, end: int | None = None) -> str:
        """What is left of the stream between two offsets, from a character's border on."""
        dropped = self.size - len(self.kept)
        start = max(0, start - dropped)
        while is_inside_character(self.kept, start):
            start += 1
        return self.kept[start : None if end is None else max(0, end - dropped)].decode()


class Spool:
    def __init__(self, store: Store, limit: int, artifact_limit: int) -> None:
        self.tail = Tail(limit)
        self.newlines = 0
        self.is_full = False
        self.failure: str | None = None  # Why the artifact could not be written.
        self._store, self._artifact_limit = store, artifact_limit
        self._draft: Draft | None = None

    @property
    def mark(self) -> Mark:
        return Mark(self.tail.size, self.newlines)

    @property
    def is_mid_line(self) -> bool:
        return self.tail.kept[-1:] not in b"\n"

    def write(self, data: bytes) -> None:
        if self.is_full:
            return
        if (room := self._artifact_limit - self.tail.size) < len(data):
            while is_inside_character(data, room):
                room -= 1
            data, self.is_full = data[:room], True
        if self.tail.size + len(data) > self.tail.limit and not self.failure:
            self._spill(data)
        self.newlines = self._draft.newlines if self._draft else self.newlines + data.count(b"\n")
        self.tail.write(data)

    def rewind(self, mark: Mark) -> None:
        self.tail.rewind(mark.size)
        self.newlines = mark.newlines
        if self._draft:
            self._draft.rewind(*mark)
            self.tail.kept[:] = self._draft.tail(self.tail.limit)
            if mark.size <= self.tail.limit:
                self.discard()

    def replace(self, start: int, end: int, data: bytes) -> bool:
        """Change text in place, which is possible until it has been spilled."""
        size = self.tail.size + len(data) - (end - start)
        if max(size, self.tail.size) > self.tail.limit:
            return False
        self.tail.kept[start:end] = data
        self.tail.size, self.newlines = size, self.tail.kept.count(b"\n")
        return True

    def finish(self) -> tuple[Truncation | None, Artifact | None]:
        if self.tail.size == len(self.tail.kept):
            return None, None
        artifact = None
        try:
            artifact = self._draft.commit() if self._draft else None
            self._draft = None
        except OSError as error:
            self._fail(error)
        shown = self.tail.text().encode()
        truncation = Truncation(
            total_lines=self.newlines + self.is_mid_line,
            total_bytes=self.tail.size,
            output_lines=shown.count(b"\n") + self.is_mid_line,
            output_bytes=len(shown),
            artifact=artifact.id if artifact else None,
        )
        return truncation, artifact

    def discard(self) -> None:
        if self._draft:
            self._draft.discard()
        self._draft = None

    def _spill(self, data: bytes) -> None:
        try:
            if not self._draft:
                self._draft = Draft(self._store, "output.txt", "text/plain")
                self._draft.write(self.tail.kept)
            self._draft.write(data)
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self.failure = error.strerror or str(error)
        self.discard()  # The audit log, on the same disk, needs the room more.

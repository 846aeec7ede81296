"""A call's text. Its two ends stay in memory, and past a bound the whole goes to an artifact."""

from typing import NamedTuple

from cellblock.artifacts.drafts import Draft
from cellblock.artifacts.pages import is_inside_character
from cellblock.artifacts.store import Store
from cellblock.models.artifacts import Artifact
from cellblock.models.calls import Truncation
from cellblock.output.excerpt import Excerpt


class Mark(NamedTuple):
    """A place in the text, to rewind to."""

    size: int
    newlines: int


class Spool:
    """Once the text is past `limit`, a draft in the store has all of it, unless writing failed.

    At `artifact_limit` the spool `is_full`, and takes no more.
    """

    def __init__(self, store: Store, limit: int, artifact_limit: int) -> None:
        self.excerpt = Excerpt(limit)
        self.newlines = 0
        self.is_full = False
        self.failure: str | None = None  # Why the artifact could not be written.
        self._store, self._artifact_limit = store, artifact_limit
        self._draft: Draft | None = None

    @property
    def mark(self) -> Mark:
        """The end of the text, as it is now."""
        return Mark(self.excerpt.size, self.newlines)

    @property
    def is_mid_line(self) -> bool:
        """Whether the last line has yet to get its newline."""
        return self.excerpt.kept[-1:] not in b"\n"

    def write(self, data: bytes) -> None:
        """Add whole characters to the end."""
        if self.is_full:
            return
        if (room := self._artifact_limit - self.excerpt.size) < len(data):
            while is_inside_character(data, room):
                room -= 1
            data, self.is_full = data[:room], True
        if self.excerpt.size + len(data) > self.excerpt.limit and not self.failure:
            self._spill(data)
        self.newlines = self._draft.newlines if self._draft else self.newlines + data.count(b"\n")
        self.excerpt.write(data)

    def rewind(self, mark: Mark) -> None:
        """Forget what was written after `mark`."""
        self.excerpt.rewind(mark.size)
        self.newlines = mark.newlines
        if self._draft:
            self._draft.rewind(*mark)
            self.excerpt.kept[:] = self._draft.tail(self.excerpt.limit)
            if mark.size <= self.excerpt.limit:
                self.discard()

    def replace(self, start: int, end: int, data: bytes) -> bool:
        """Change text in place, which is possible until it has been spilled."""
        size = self.excerpt.size + len(data) - (end - start)
        if max(size, self.excerpt.size) > self.excerpt.limit:
            return False
        self.excerpt.kept[start:end] = data
        self.excerpt.size, self.newlines = size, self.excerpt.kept.count(b"\n")
        return True

    def finish(self) -> tuple[Truncation | None, Artifact | None]:
        """Store the draft. Both are None if the text was never cut."""
        if not self.excerpt.is_cut:
            return None, None
        artifact = None
        try:
            artifact = self._draft.commit() if self._draft else None
            self._draft = None
        except OSError as error:
            self._fail(error)
        head, tail = self.excerpt.parts()
        total_lines = self.newlines + self.is_mid_line
        truncation = Truncation(
            total_lines=total_lines,
            total_bytes=self.excerpt.size,
            head_lines=len(head.splitlines()),
            # One long line may be in both.
            output_lines=min(total_lines, len(head.splitlines()) + len(tail.splitlines())),
            output_bytes=len(head) + len(tail),
            artifact=artifact.id if artifact else None,
        )
        return truncation, artifact

    def discard(self) -> None:
        """Let go of the draft, unless `finish` has stored it."""
        if self._draft:
            self._draft.discard()
        self._draft = None

    def _spill(self, data: bytes) -> None:
        try:
            if not self._draft:
                self._draft = self._store.draft("output.txt", "text/plain")
                self._draft.write(self.excerpt.kept)
            self._draft.write(data)
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self.failure = error.strerror or str(error)
        self.discard()  # The audit log, on the same disk, needs the room more.

"""An artifact's two files, and how they come and go so that a kill leaves neither half behind.

The bytes are written in the folder `drafts`, under an OS lock, and are moved out once the facts are
in place. To remove an artifact, they are first moved back. So a draft that nobody has locked marks
work that was cut short, and `sweep` can finish the removal.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cellblock.artifacts.pages import BLOCK, LineIndex
from cellblock.models.artifacts import Artifact
from cellblock.storage import private_folder, try_lock

FORMAT = 1
DRAFTS = "drafts"


class Facts(Artifact):
    """What an artifact's `.json` file holds."""

    format: int
    index: LineIndex

    def public(self) -> Artifact:
        """Without what only the store needs."""
        return Artifact(**{field: getattr(self, field) for field in Artifact.model_fields})


class Draft:
    """An artifact that is being written. Its methods raise OSError, as on a full disk.

    It ends with a `commit` that succeeds, or with `discard`.
    """

    def __init__(
        self, folder: Path, name: str, mime: str, on_commit: Callable[[int], None]
    ) -> None:
        # Milliseconds since 1970, so that ids sort by age, and then 128 random bits.
        self.id = f"{time.time_ns() // 10**6:011x}-{secrets.token_hex(16)}"
        self.size = self.newlines = 0
        self._folder, self._name, self._mime, self._on_commit = folder, name, mime, on_commit
        self._index: LineIndex = [(0, 0)]
        path = private_folder(private_folder(folder) / DRAFTS) / self.id
        descriptor = None
        while descriptor is None:  # A sweep may take the new file before we have locked it.
            descriptor = try_lock(path)
        self._file = descriptor

    def write(self, data: bytes | bytearray) -> None:
        """Add to the end."""
        done = 0
        while done < len(data):
            written = os.pwrite(self._file, data[done : done + BLOCK], self.size)
            self.newlines += data.count(b"\n", done, done + written)
            self.size += written
            done += written
            if self.size - self._index[-1][0] >= BLOCK:
                self._index.append((self.size, self.newlines))

    def rewind(self, size: int, newlines: int) -> None:
        """Keep only the first `size` bytes, which hold that many `newlines`."""
        os.ftruncate(self._file, size)
        self.size, self.newlines = size, newlines
        self._index = [entry for entry in self._index if entry[0] <= size]

    def tail(self, size: int) -> bytes:
        """The last `size` bytes."""
        return os.pread(self._file, size, max(0, self.size - size))

    def commit(self, grown_from: str | None = None) -> Artifact:
        """Make it an artifact. If it begins with all of the artifact `grown_from`, the two share
        one file, so that each version of a growing log does not take room of its own."""
        if grown_from:
            self._share_with(self._folder / grown_from)
        facts = Facts(
            format=FORMAT,
            id=self.id,
            name=self._name,
            mime=self._mime,
            size=self.size,
            lines=self.newlines + (self.tail(1) not in b"\n"),
            created=datetime.now(UTC),
            index=self._index,
        )
        (self._folder / f"{self.id}.json").write_bytes(facts.model_dump_json().encode())
        os.rename(self._folder / DRAFTS / self.id, self._folder / self.id)
        os.close(self._file)
        self._on_commit(self.size)
        return facts.public()

    def discard(self) -> None:
        """Remove what has been written."""
        os.close(self._file)
        _remove_draft(self._folder, self.id)

    def _share_with(self, earlier: Path) -> None:
        """An artifact is the first `size` bytes of its file, so adding to one does not change it.
        If any step fails, the draft simply keeps its own file."""
        draft = self._folder / DRAFTS / self.id
        with suppress(OSError), open(earlier, "r+b") as shared:
            fcntl.flock(shared, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It is about to be the draft.
            while block := shared.read(BLOCK):
                if os.pread(self._file, len(block), shared.tell() - len(block)) != block:
                    return
            while block := os.pread(self._file, BLOCK, shared.tell()):
                shared.write(block)
            shared.flush()
            os.link(earlier, draft.with_suffix(".link"))
            os.rename(draft.with_suffix(".link"), draft)
            os.dup2(shared.fileno(), self._file, inheritable=False)


def remove(folder: Path, artifact_id: str) -> None:
    """Remove an artifact, unless another process just has."""
    with suppress(OSError):  # On a full disk even this can fail, and room matters more.
        os.rename(folder / artifact_id, private_folder(folder / DRAFTS) / artifact_id)
    (folder / artifact_id).unlink(missing_ok=True)
    _remove_draft(folder, artifact_id)


def sweep(folder: Path) -> None:
    """Remove what killed processes left. This is housekeeping, and raises nothing."""
    try:
        names = os.listdir(folder / DRAFTS)
    except OSError:
        return
    for name in names:
        with suppress(OSError), open(folder / DRAFTS / name, "rb") as draft:
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (folder / DRAFTS / name).exists():  # Else it was committed since we opened it.
                _remove_draft(folder, name)


def _remove_draft(folder: Path, artifact_id: str) -> None:
    (folder / f"{artifact_id}.json").unlink(missing_ok=True)
    (folder / DRAFTS / artifact_id).unlink(missing_ok=True)

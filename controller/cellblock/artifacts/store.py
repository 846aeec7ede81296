"""The artifact store: a file of bytes and a file of facts for each artifact."""

import os
import re
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import BinaryIO

from pydantic import ValidationError

from cellblock.artifacts.formats import SAMPLE_BYTES, image_mime, is_binary
from cellblock.artifacts.pages import BLOCK, LineIndex, Pages
from cellblock.errors import InvalidRequest, NotFound, StorageError
from cellblock.models.artifacts import Artifact, ArtifactPage, ArtifactRead
from cellblock.settings import Settings
from cellblock.storage import private_folder, replace_file

FORMAT = 1
MAX_LISTED = 1000
PRUNE_SECONDS = 600

# Milliseconds since 1970, so that ids sort by age, and then 128 random bits.
_ID = re.compile(r"[0-9a-f]{11}-[0-9a-f]{32}")


class Facts(Artifact):
    format: int
    index: LineIndex

    def public(self) -> Artifact:
        return Artifact(**{field: getattr(self, field) for field in Artifact.model_fields})


class Draft:
    """An artifact that is being written. Its methods raise OSError, as on a full disk."""

    def __init__(self, store: "Store", name: str, mime: str) -> None:
        self.id = f"{time.time_ns() // 10**6:011x}-{secrets.token_hex(16)}"
        self.size = self.newlines = 0
        self._store, self._name, self._mime = store, name, mime
        self._index: LineIndex = [(0, 0)]
        self._path = private_folder(store.folder) / self.id
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, data: bytes | bytearray) -> None:
        done = 0
        while done < len(data):
            written = os.pwrite(self._file, data[done : done + BLOCK], self.size)
            self.newlines += data.count(b"\n", done, done + written)
            self.size += written
            done += written
            if self.size - self._index[-1][0] >= BLOCK:
                self._index.append((self.size, self.newlines))

    def rewind(self, size: int, newlines: int) -> None:
        os.ftruncate(self._file, size)
        self.size, self.newlines = size, newlines
        self._index = [entry for entry in self._index if entry[0] <= size]

    def tail(self, size: int) -> bytes:
        return os.pread(self._file, size, max(0, self.size - size))

    def commit(self) -> Artifact:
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
        replace_file(self._path.with_suffix(".json"), facts.model_dump_json().encode())
        os.close(self._file)
        self._store.allowance -= self.size
        return facts.public()

    def discard(self) -> None:
        os.close(self._file)
        self._path.unlink(missing_ok=True)


class Store:
    def __init__(self, settings: Settings) -> None:
        self.folder = settings.home / "artifacts"
        self._settings = settings
        self._newest_expired = self.folder / "expired"
        self.allowance = 0  # The bytes that may be added before the next pruning.
        self._next_prune = 0.0

    def add(self, name: str, mime: str, source: BinaryIO, size: int) -> Artifact:
        """Copy at most `size` bytes, however the source grows meanwhile."""
        draft = Draft(self, name, mime)
        try:
            while block := source.read(min(BLOCK, size - draft.size)):
                draft.write(block)
            return draft.commit()
        except OSError:
            draft.discard()
            raise

    def open(self, reference: str) -> tuple[Facts, BinaryIO]:
        facts = self._facts(reference)
        try:
            return facts, (self.folder / facts.id).open("rb")
        except FileNotFoundError:
            raise self._missing(facts.id) from None

    def read(self, request: ArtifactRead, page_bytes: int) -> ArtifactPage:
        """One page of an artifact, of at most `page_bytes`. Binary data gives a placeholder."""
        facts, file = self.open(request.id)
        with file:
            start = file.read(SAMPLE_BYTES)
            image = image_mime(start)
            if image or is_binary(start):
                text = f"[{facts.size} bytes of binary data ({image or facts.mime})]\n"
                page = ArtifactPage(text=text, total_lines=1, next_offset=None, is_binary=True)
            else:
                page = Pages(file, facts.size, facts.lines, facts.index, page_bytes).page(request)
        page.mime, page.image_mime = facts.mime, image
        return page

    def list(self) -> list[Artifact]:
        """The newest first."""
        found = []
        for artifact_id in sorted(self._ids(), reverse=True)[:MAX_LISTED]:
            with suppress(NotFound, StorageError):
                found.append(self._facts(artifact_id).public())
        return found

    def delete(self, reference: str) -> None:
        self._remove(self._facts(reference).id)

    @property
    def needs_pruning(self) -> bool:
        """Pruning looks at every artifact, so it is not done after every call."""
        return self.allowance < 0 or time.monotonic() > self._next_prune

    def prune(self, keep: Collection[str] = ()) -> None:
        """Remove what is past the store's age or size, oldest first."""
        sizes, limit = self._sizes(), self._settings.max_store_bytes
        total = sum(sizes.values())
        goal = limit if total <= limit else limit - limit // 100
        expired = None
        for artifact_id in sorted(sizes.keys() - set(keep)):
            if total <= goal and not self._is_old(artifact_id):
                break
            self._remove(expired := artifact_id)
            total -= sizes[artifact_id]
        # A share of the room, since other processes add to the store too.
        self.allowance, self._next_prune = (limit - total) // 16, time.monotonic() + PRUNE_SECONDS
        if expired:
            with suppress(OSError):
                replace_file(self._newest_expired, expired.encode())

    def _ids(self) -> Iterator[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            yield from filter(_ID.fullmatch, os.listdir(self.folder))

    def _sizes(self) -> dict[str, int]:
        sizes = {}
        for artifact_id in self._ids():
            with suppress(FileNotFoundError):
                sizes[artifact_id] = os.stat(f"{self.folder}/{artifact_id}").st_size
        return sizes

    def _facts(self, reference: str) -> Facts:
        artifact_id = reference.strip().removeprefix("artifact://")
        if not _ID.fullmatch(artifact_id):
            raise InvalidRequest(
                f"{reference!r} is not an artifact id. Use one from a result or from the list."
            )
        if self._is_old(artifact_id):
            raise self._missing(artifact_id)
        try:
            facts = Facts.model_validate_json((self.folder / f"{artifact_id}.json").read_bytes())
        except FileNotFoundError:
            raise self._missing(artifact_id) from None
        except (OSError, ValidationError):
            facts = None
        if facts is None or facts.format != FORMAT:
            raise StorageError(f"Artifact {artifact_id} is damaged, or is from a newer cellblock.")
        return facts

    def _missing(self, artifact_id: str) -> NotFound:
        pruned = self._newest_expired.exists() and artifact_id <= self._newest_expired.read_text()
        if pruned or self._is_old(artifact_id):
            return NotFound(
                f"Artifact {artifact_id} has expired. The store keeps "
                f"{self._settings.artifact_days:g} days and {self._settings.max_store_bytes} bytes."
            )
        return NotFound(f"There is no artifact {artifact_id}.")

    def _is_old(self, artifact_id: str) -> bool:
        return int(artifact_id[:11], 16) / 1000 < time.time() - self._settings.artifact_days * 86400

    def _remove(self, artifact_id: str) -> None:
        for name in (f"{artifact_id}.json", artifact_id):
            (self.folder / name).unlink(missing_ok=True)

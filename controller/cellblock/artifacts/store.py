"""One workspace's artifacts: adding, finding and expiring them."""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from cellblock.artifacts import drafts
from cellblock.artifacts.drafts import FORMAT, Draft, Facts
from cellblock.artifacts.formats import SAMPLE_BYTES, image_mime, is_binary
from cellblock.artifacts.pages import BLOCK, Pages
from cellblock.errors import InvalidRequest, NotFound, StorageError
from cellblock.models.artifacts import Artifact, ArtifactPage, ArtifactRead
from cellblock.settings import Settings
from cellblock.storage import replace_file, workspace_folder

MAX_LISTED = 1000
PRUNE_SECONDS = 600

_ID = re.compile(r"[0-9a-f]{11}-[0-9a-f]{32}")


class Store:
    """Each workspace has a folder of its own under `artifacts`, which its processes share.

    Version 0.1 kept every workspace's artifacts in `artifacts` itself. Nothing says whose those
    are, so whoever has an id can read or delete it, and nobody lists or prunes them.
    """

    def __init__(self, settings: Settings) -> None:
        self._root = settings.home / "artifacts"
        self.folder = workspace_folder(self._root, settings.workspace)
        self._settings = settings
        self._newest_expired = self.folder / "expired"
        self._allowance = 0  # The bytes that may be added before the next pruning.
        self._next_prune = 0.0
        drafts.sweep(self.folder)

    def draft(self, name: str, mime: str) -> Draft:
        """Start an artifact. Raises OSError."""
        return Draft(self.folder, name, mime, self._count)

    def add(self, name: str, mime: str, source: BinaryIO, size: int) -> Artifact:
        """Copy at most `size` bytes, however the source grows meanwhile. Raises OSError."""
        draft = self.draft(name, mime)
        try:
            while block := source.read(min(BLOCK, size - draft.size)):
                draft.write(block)
            return draft.commit()
        except BaseException:
            draft.discard()
            raise

    def open(self, reference: str) -> tuple[Facts, BinaryIO]:
        """An artifact's facts, and a file whose first `size` bytes it is. `reference` is its id
        or URI. Raises `NotFound`, saying why."""
        folder, facts = self._find(reference)
        try:
            return facts, (folder / facts.id).open("rb")
        except FileNotFoundError:
            raise self._missing(facts.id) from None

    def read(self, request: ArtifactRead, page_bytes: int) -> ArtifactPage:
        """One page of an artifact, of at most `page_bytes`. Binary data gives a placeholder."""
        facts, file = self.open(request.id)
        with file:
            start = file.read(min(SAMPLE_BYTES, facts.size))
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
        for artifact_id in sorted(_ids(self.folder), reverse=True)[:MAX_LISTED]:
            with suppress(NotFound, StorageError):
                found.append(self._find(artifact_id)[1].public())
        return found

    def delete(self, reference: str) -> None:
        """Remove one artifact. Raises `NotFound`."""
        folder, facts = self._find(reference)
        drafts.remove(folder, facts.id)

    @property
    def needs_pruning(self) -> bool:
        """Pruning looks at every artifact, so it is not done after every call."""
        return self._allowance < 0 or time.monotonic() > self._next_prune

    def prune(self, keep: Collection[str] = ()) -> None:
        """Remove what is past the store's age or size, oldest first."""
        drafts.sweep(self.folder)
        sizes, limit = self._sizes(), self._settings.max_store_bytes
        total = sum(sizes.values())
        goal = limit if total <= limit else limit - limit // 100
        newest_expired = None
        for artifact_id in sorted(sizes.keys() - set(keep)):
            if total <= goal and not _is_older(artifact_id, self._settings.artifact_days):
                break
            drafts.remove(self.folder, artifact_id)
            total -= sizes[artifact_id]
            newest_expired = artifact_id
        # A share of the room, since other processes add to the store too.
        self._allowance = (limit - total) // 16
        self._next_prune = time.monotonic() + PRUNE_SECONDS
        with suppress(OSError):
            if newest_expired:
                replace_file(self._newest_expired, newest_expired.encode())
            replace_file(self.folder / "days", str(self._settings.artifact_days).encode())
        for days in self._root.glob("*/days"):
            if days.parent != self.folder:
                with suppress(OSError, ValueError):
                    _expire(days.parent, float(days.read_text()))

    def _count(self, added: int) -> None:
        self._allowance -= added

    def _sizes(self) -> dict[str, int]:
        """A file that several artifacts share counts for the newest, which is the last to go."""
        sizes, counted = {}, set()
        for artifact_id in sorted(_ids(self.folder), reverse=True):
            with suppress(FileNotFoundError):
                status = os.stat(f"{self.folder}/{artifact_id}")
                sizes[artifact_id] = 0 if status.st_ino in counted else status.st_size
                counted.add(status.st_ino)
        return sizes

    def _find(self, reference: str) -> tuple[Path, Facts]:
        artifact_id = reference.strip().removeprefix("artifact://")
        if not _ID.fullmatch(artifact_id):
            raise InvalidRequest(
                f"{reference!r} is not an artifact id. Use one from a result or from the list."
            )
        if _is_older(artifact_id, self._settings.artifact_days):
            raise self._missing(artifact_id)
        folder = self._root if (self._root / artifact_id).exists() else self.folder
        try:
            facts = Facts.model_validate_json((folder / f"{artifact_id}.json").read_bytes())
        except FileNotFoundError:
            raise self._missing(artifact_id) from None
        except (OSError, ValidationError):
            facts = None
        if facts is None or facts.format != FORMAT:
            raise StorageError(f"Artifact {artifact_id} is damaged, or is from a newer cellblock.")
        return folder, facts

    def _missing(self, artifact_id: str) -> NotFound:
        days, size = self._settings.artifact_days, self._settings.max_store_bytes
        pruned = self._newest_expired.exists() and artifact_id <= self._newest_expired.read_text()
        if pruned or _is_older(artifact_id, days):
            return NotFound(
                f"Artifact {artifact_id} has expired. "
                f"The store keeps {days:g} days and {size} bytes."
            )
        return NotFound(f"There is no artifact {artifact_id} in this workspace.")


def _expire(folder: Path, days: float) -> None:
    """A workspace that is no longer used never prunes, so others apply the age that it chose."""
    drafts.sweep(folder)
    for artifact_id in _ids(folder):
        if _is_older(artifact_id, days):
            drafts.remove(folder, artifact_id)


def _ids(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if _ID.fullmatch(name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_older(artifact_id: str, days: float) -> bool:
    return int(artifact_id[:11], 16) / 1000 < time.time() - days * 86400

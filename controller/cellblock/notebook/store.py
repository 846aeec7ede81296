"""Notebooks in the workspace: loaded within limits, and saved without losing another's edit."""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from cellblock.errors import Conflict, Refused, StorageError, TooLarge
from cellblock.models.files import FileRef
from cellblock.models.notices import Notice
from cellblock.notebook.document import Notebook, revision_of
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.workspace import Workspace
from cellblock.workspace.globs import fold
from cellblock.workspace.opener import Place, explained
from cellblock.workspace.rules import Rule

MAX_NOTEBOOK_BYTES = 128 << 20
LOCK_FILES = 64


class Slot:
    """A notebook's place in the workspace, while no other cellblock process writes to it."""

    def __init__(self, workspace: Workspace, place: Place) -> None:
        self._workspace, self._place = workspace, place
        self._stamp = workspace.stamp(place)
        self.path = place.path
        self.exists = self._stamp is not None

    def load(self, if_revision: str | None = None) -> Notebook:
        """Raises `Conflict` if `if_revision` is given and the file has another."""
        data = _read(self._workspace, self._place)
        if if_revision is not None and (revision := revision_of([data])) != if_revision:
            raise Conflict(
                f"{self.path} has changed since revision {if_revision}; it is now at {revision}. "
                "Nothing was written. Read it again."
            )
        return Notebook(self.path, data)

    def save(self, notebook: Notebook) -> str:
        """Replace the file, unless another program has changed it. Returns the new revision."""
        pieces = notebook.pieces()
        with self._workspace.replacing(
            self._place, MAX_NOTEBOOK_BYTES, "notebook", self._require_unchanged
        ) as file:
            for piece in pieces:
                file.write(piece)
        return revision_of(pieces)

    def _require_unchanged(self) -> None:
        # Jupyter, an editor or sandboxed code takes no lock of ours.
        if self._workspace.stamp(self._place) != self._stamp:
            raise Conflict(f"Another program has just saved {self.path}. Read it again.")


class NotebookStore:
    """Reading takes no lock. Writing goes through a `slot`, which has the notebook's lock."""

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self._workspace = workspace
        self._locks = settings.home / "notebook-locks"

    def load(self, ref: FileRef) -> Notebook:
        """Raises `InvalidRequest`, with the path and the cause."""
        return self.load_with_content(ref)[1]

    def load_with_content(
        self, ref: FileRef, earlier: bytes | None = None
    ) -> tuple[bytes, Notebook]:
        """The file and its notebook, or those of an `earlier` version of it."""
        with self._workspace.locate(ref) as place:
            if self._workspace.rule_at(place) is Rule.HIDDEN:
                raise Refused(f"{ref.path} is hidden. To read it, lift its glob in hide.")
            content = _read(self._workspace, place) if earlier is None else earlier
            return content, Notebook(place.path, content)

    @contextmanager
    def slot(self, ref: FileRef) -> Iterator[Slot]:
        """Entered with an empty block, this checks that `ref` may be written."""
        with self._workspace.locate_writable(ref) as place, self._lock_file(place) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Slot(self._workspace, place)

    def _lock_file(self, place: Place) -> BinaryIO:
        # Out of the sandbox's reach, or code could hold one for ever. Notebooks share a fixed few,
        # so none is ever left over to delete.
        number = zlib.crc32(os.fsencode(fold(place.name))) % LOCK_FILES
        try:
            if not self._locks.is_dir():
                private_folder(private_folder(self._locks.parent) / self._locks.name)
            return open(self._locks / str(number), "ab", buffering=0)
        except OSError as error:
            raise StorageError(
                f"Cannot make a lock in {self._locks}: {error.strerror}. "
                "Set CELLBLOCK_HOME to a folder that you can write."
            ) from None


def held_notices(workspace: Workspace, path: str) -> list[Notice]:
    """For a notebook that has just been saved: a notice if it waits for review."""
    if not workspace.held.get(tuple(path.split("/"))):
        return []
    text = "The notebook is held for review: the user's folder gets it once they apply it."
    return [Notice("files_held", text, paths=[path], count=1)]


def _read(workspace: Workspace, place: Place) -> bytes:
    with explained(place.asked), workspace.open_at(place) as file:
        size = file.seek(0, os.SEEK_END)
        if size > MAX_NOTEBOOK_BYTES:
            raise TooLarge(
                f"{place.asked} is {size:,} bytes, past the limit of {MAX_NOTEBOOK_BYTES >> 20} "
                "MiB for a notebook. Clear its outputs, or split it."
            )
        file.seek(0)
        return file.read(size)

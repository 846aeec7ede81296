"""Notebooks in the workspace: loaded within limits, and saved without losing another's edit."""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from cellblock.errors import Conflict, Refused, StorageError, TooLarge
from cellblock.models.files import FileRef
from cellblock.notebook.document import Notebook, revision_of
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.workspace import Workspace
from cellblock.workspace.globs import fold
from cellblock.workspace.opener import Place, explained
from cellblock.workspace.protections import Level
from cellblock.workspace.writer import replacing

MAX_NOTEBOOK_BYTES = 128 << 20
LOCK_FILES = 64


class Slot:
    """A notebook's place in the workspace, while no other cellblock process writes to it."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._stamp = _stamp(place)
        self.path = place.path
        self.exists = self._stamp is not None

    def load(self, if_revision: str | None = None) -> Notebook:
        data = _read(self._place)
        if if_revision is not None and (revision := revision_of([data])) != if_revision:
            raise Conflict(
                f"{self.path} has changed since revision {if_revision}; it is now at {revision}. "
                "Nothing was written. Read it again."
            )
        return Notebook(self.path, data)

    def save(self, notebook: Notebook) -> str:
        pieces = notebook.pieces()
        with replacing(self._place, MAX_NOTEBOOK_BYTES) as file:
            for piece in pieces:
                file.write(piece)
            # Jupyter, an editor or sandboxed code takes no lock of ours.
            if _stamp(self._place) != self._stamp:
                raise Conflict(f"Another program has just saved {self.path}. Read it again.")
        return revision_of(pieces)


class NotebookStore:
    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self._workspace = workspace
        self._locks = settings.home / "notebook-locks"

    def load(self, ref: FileRef) -> Notebook:
        with self._workspace.locate(ref) as place:
            if self._workspace.protections.level(place) is Level.HIDDEN:
                raise Refused(f"{ref.path} is hidden. To read it, lift its glob in hide.")
            return Notebook(place.path, _read(place))

    @contextmanager
    def slot(self, ref: FileRef) -> Iterator[Slot]:
        """Entered with an empty block, this checks that `ref` may be written."""
        with self._workspace.locate_writable(ref) as place, self._lock_file(place) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Slot(place)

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


def _read(place: Place) -> bytes:
    with explained(place.asked), place.open() as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_NOTEBOOK_BYTES:
            raise TooLarge(
                f"{place.asked} is {size:,} bytes, past the limit of {MAX_NOTEBOOK_BYTES >> 20} "
                "MiB for a notebook. Clear its outputs, or split it."
            )
        return file.read(size)


def _stamp(place: Place) -> tuple[int, int, int] | None:
    with explained(place.asked):
        status = place.status()
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None

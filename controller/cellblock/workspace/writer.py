"""Atomic writes: a draft beside the file, renamed over it once it is whole."""

import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from typing_extensions import override

from cellblock.errors import Refused
from cellblock.models.files import check_size
from cellblock.workspace.opener import Place, explained, open_folder, require_file

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class LimitedFile(io.BufferedWriter):
    """Writing more than `limit` bytes to it raises `TooLarge`."""

    def __init__(self, descriptor: int, path: str, limit: int) -> None:
        super().__init__(io.FileIO(descriptor, "w"), 1 << 16)
        self.path, self.limit, self.written = path, limit, 0

    @override
    def write(self, data: "ReadableBuffer", /) -> int:
        self.written += memoryview(data).nbytes
        check_size(self.path, self.written, self.limit)
        try:
            return super().write(data)
        except OSError:
            with explained(self.path):
                raise


@contextmanager
def drafting(place: Place, limit: int) -> Iterator[tuple[BinaryIO, str]]:
    """A file beside `place`, with the mode and the owner that it should have there, and its name.

    The caller calls `finish` and renames it, or else it is deleted.
    """
    with explained(place.asked):
        old = replaceable(place)
        _make_parents(place)
    with draft_in(place.parent) as name:
        with explained(place.asked):
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666
            draft = LimitedFile(os.open(name, flags, mode, dir_fd=place.parent), place.asked, limit)
        try:
            with explained(place.asked):
                if old:
                    take_owner(draft.fileno(), old)
                    os.fchmod(draft.fileno(), old.st_mode & 0o777)
                else:
                    give_to_owner(place.parent, name)
            yield draft, name
        finally:
            with suppress(OSError):
                draft.close()


def finish(draft: BinaryIO) -> None:
    """Without this, a power cut soon after the rename could leave an empty file."""
    draft.flush()
    os.fsync(draft.fileno())


def replaceable(place: Place) -> os.stat_result | None:
    """The status of the file at `place`, if there is one. Raises unless it may be replaced."""
    if old := place.status():
        require_file(old)
        if not old.st_mode & stat.S_IWUSR:
            raise Refused(f"{place.asked} is a read-only file. To change it, run chmod u+w.")
    return old


@contextmanager
def draft_in(folder: int) -> Iterator[str]:
    """A name for a draft. Whatever still has that name after the block is deleted."""
    name = f".cellblock-{secrets.token_hex(8)}.tmp"
    try:
        yield name
    finally:
        with suppress(OSError):
            os.unlink(name, dir_fd=folder)


def make_folder(parent: int, name: str) -> None:
    os.mkdir(name, dir_fd=parent)
    give_to_owner(parent, name)


def give_to_owner(folder: int, name: str, like: str = ".") -> None:
    """What root makes goes to whoever owns `like`, or else the folder that it is made in."""
    if os.geteuid() == 0:
        try:
            model = os.lstat(like, dir_fd=folder)
        except FileNotFoundError:
            model = os.fstat(folder)
        os.chown(name, model.st_uid, model.st_gid, dir_fd=folder, follow_symlinks=False)


def _make_parents(place: Place) -> None:
    for name in place.parts[len(place.folders) - 1 : -1]:
        with suppress(FileExistsError):
            make_folder(place.folders[-1], name)
        place.folders.append(open_folder(place.folders[-1], name))


def take_owner(descriptor: int, model: os.stat_result) -> None:
    mine = os.fstat(descriptor)
    if mine.st_uid != model.st_uid:
        os.fchown(descriptor, model.st_uid, -1)
    if mine.st_gid != model.st_gid:
        with suppress(PermissionError):  # A user may own a file of a group that they are not in.
            os.fchown(descriptor, -1, model.st_gid)

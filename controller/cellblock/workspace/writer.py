"""Atomic writes: a draft beside the file, renamed over it once it is whole."""

import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from cellblock.errors import Refused, TooLarge
from cellblock.workspace.opener import Place, explained, open_folder, require_file

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Draft(io.BufferedWriter):
    def __init__(self, descriptor: int, path: str, limit: int) -> None:
        super().__init__(io.FileIO(descriptor, "w"), 1 << 16)
        self.path, self.limit, self.written = path, limit, 0

    def write(self, data: "ReadableBuffer", /) -> int:
        self.written += memoryview(data).nbytes
        check_size(self.path, self.written, self.limit)
        try:
            return super().write(data)
        except OSError:
            with explained(self.path):
                raise


def check_size(path: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"{path} would pass the limit of {limit >> 20} MiB. Nothing was written.")


@contextmanager
def replacing(place: Place, limit: int) -> Iterator[BinaryIO]:
    """A file that takes the name of `place` if the block ends without an error."""
    name = f".cellblock-{secrets.token_hex(8)}.tmp"
    with explained(place.asked):
        if old := place.status():
            require_file(old)
            if not old.st_mode & stat.S_IWUSR:
                raise Refused(f"{place.asked} is a read-only file. To change it, run chmod u+w.")
        _make_parents(place)
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666
        draft = _Draft(os.open(name, flags, mode, dir_fd=place.parent), place.asked, limit)
    try:
        with explained(place.asked):
            if old:
                take_owner(draft.fileno(), old)
                os.fchmod(draft.fileno(), old.st_mode & 0o777)
            else:
                _give_to_workspace_owner(draft.fileno(), place)
        yield draft
        with explained(place.asked):
            draft.close()
            os.rename(name, place.name, src_dir_fd=place.parent, dst_dir_fd=place.parent)
    except BaseException:
        with suppress(OSError):
            draft.close()
        with suppress(OSError):
            os.unlink(name, dir_fd=place.parent)
        raise


def _make_parents(place: Place) -> None:
    for name in place.parts[len(place.folders) - 1 : -1]:
        try:
            os.mkdir(name, dir_fd=place.folders[-1])
            made = True
        except FileExistsError:
            made = False
        place.folders.append(open_folder(place.folders[-1], name))
        if made:
            _give_to_workspace_owner(place.folders[-1], place)


def _give_to_workspace_owner(descriptor: int, place: Place) -> None:
    if os.geteuid() == 0:
        take_owner(descriptor, os.fstat(place.folders[0]))


def take_owner(descriptor: int, model: os.stat_result) -> None:
    mine = os.fstat(descriptor)
    if mine.st_uid != model.st_uid:
        os.fchown(descriptor, model.st_uid, -1)
    if mine.st_gid != model.st_gid:
        with suppress(PermissionError):  # A user may own a file of a group that they are not in.
            os.fchown(descriptor, -1, model.st_gid)

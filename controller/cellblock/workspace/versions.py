"""What is at a path on the host at one moment, and how to put it back there."""

import errno
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from cellblock.models.files import Change, ChangeKind, FileKind
from cellblock.workspace.opener import Parts, open_file, open_folder, shown

COPY_BYTES = 1 << 20

KINDS: dict[int, FileKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "symlink"}


class Version(NamedTuple):
    """A file, a symlink, a folder or nothing. `data` is a file's content, where that is at hand."""

    kind: FileKind | Literal["absent"] = "absent"
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    target: str | None = None
    data: bytes | None = None

    def is_same(self, other: "Version") -> bool:
        """Files are compared by content where both have theirs, and otherwise by time."""
        if self._replace(mtime_ns=0, data=None) != other._replace(mtime_ns=0, data=None):
            return False
        if self.data is not None and other.data is not None:
            return self.data == other.data
        return self.mtime_ns == other.mtime_ns

    def stored(self) -> tuple[str, bytes | None]:
        """As two columns of the database."""
        fields = {key: value for key, value in self._asdict().items() if value and key != "data"}
        return json.dumps(fields), self.data

    @classmethod
    def restored(cls, fields: str, data: bytes | None = None) -> "Version":
        """A version from its fields as the history stores them, in JSON."""
        return cls(**json.loads(fields), data=data)


ABSENT = Version()


def change_of(path: Parts, old: Version, new: Version, held: bool = False) -> Change:
    kind: ChangeKind = "modified"
    if old == ABSENT:
        kind = "created"
    elif new == ABSENT:
        kind = "deleted"
    return Change(path=shown(path), kind=kind, held=held)


@contextmanager
def parent_of(
    root: Path, parts: Parts, make_folder: Callable[[int, str], None] | None = None
) -> Iterator[int]:
    """The folder that holds a path, reached through no symlink at all."""
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in parts[:-1]:
            if make_folder:
                with suppress(FileExistsError):
                    make_folder(folder, name)
            inner = open_folder(folder, name)
            os.close(folder)
            folder = inner
        yield folder
    finally:
        os.close(folder)


def look(root: Path, parts: Parts, read_up_to: int = -1) -> Version:
    """What is at a path now, with the content of a file of at most `read_up_to` bytes."""
    try:
        with parent_of(root, parts) as folder:
            status = os.stat(parts[-1], dir_fd=folder, follow_symlinks=False)
            kind, mode = KINDS.get(stat.S_IFMT(status.st_mode), "other"), status.st_mode & 0o777
            if kind == "symlink":
                return Version(kind, target=os.readlink(parts[-1], dir_fd=folder))
            if kind != "file":
                return Version(kind, mode)
            version = Version(kind, mode, status.st_size, status.st_mtime_ns)
            if status.st_size <= read_up_to:
                with suppress(PermissionError), open_file(folder, parts[-1]) as file:
                    return version._replace(data=file.read(status.st_size))
            return version
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return ABSENT
        raise


def open_exactly(root: Path, parts: Parts) -> BinaryIO:
    with parent_of(root, parts) as folder:
        return open_file(folder, parts[-1])


def copy_bytes(source: BinaryIO, target: BinaryIO, size: int) -> None:
    """Copy at most `size` bytes from the start of `source`, as a clone where the disk can."""
    copied = 0
    target.flush()
    # Only Linux has this call, and only between files of one file system.
    with suppress(AttributeError, OSError):
        while copied < size:
            count = os.copy_file_range(source.fileno(), target.fileno(), size - copied, copied)
            if not count:
                return
            copied += count
    source.seek(copied)
    while copied < size and (block := source.read(min(COPY_BYTES, size - copied))):
        copied += target.write(block)

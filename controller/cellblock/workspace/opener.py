"""The one way that the host opens a file in a folder that sandboxed code can change.

A path is walked one name at a time, each opened relative to the folder before it and never through
a symlink. Whatever is swapped meanwhile, a descriptor refers to something that was inside the root.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from cellblock.errors import InvalidRequest, NotFound, Refused, StorageError

MOUNT_POINT = "/workspace"
WORKSPACE_ALIAS = "/mnt/data"  # Where models look for their files, out of habit.
MAX_DEPTH = 64
MAX_LINKS = 40

Parts = tuple[str, ...]


class Place:
    """Where a path leads, with the folders on the way held open. It need not exist."""

    def __init__(self, root: Path, asked: str) -> None:
        self.asked = asked
        self.parts: Parts = ()
        self.links: list[Parts] = []
        # folders[i] holds parts[i]. The list is shorter than the path where folders are missing.
        self.folders = [os.open(root, os.O_RDONLY | os.O_DIRECTORY)]

    @property
    def path(self) -> str:
        """Relative to the root, which is itself ".", and with symlinks resolved."""
        return "/".join(self.parts) or "."

    @property
    def name(self) -> str:
        """The last part of `path`, to be used with `parent`."""
        return self.parts[-1] if self.parts else "."

    @property
    def parent(self) -> int:
        """A descriptor for the folder that holds it. Raises `FileNotFoundError`."""
        if len(self.folders) < len(self.parts):
            raise FileNotFoundError(errno.ENOENT, "No such folder")
        return self.folders[-1]

    def status(self) -> os.stat_result | None:
        """What is there now, without following a symlink, or None if nothing is."""
        try:
            return os.stat(self.name, dir_fd=self.parent, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def open(self) -> BinaryIO:
        """Open it for reading, if it is a regular file."""
        return open_file(self.parent, self.name)

    def _walk(self, root: Path) -> None:
        pending = self._names(root, self.asked)
        while pending:
            name = pending.pop()
            if name == "..":
                self._go_up()
                continue
            if len(self.parts) >= MAX_DEPTH:
                raise InvalidRequest(f"{self.asked} is more than {MAX_DEPTH} folders deep.")
            try:
                self._enter()
                target = _link_target(self.folders[-1], name)
            except FileNotFoundError:
                if ".." in pending:
                    raise
                target = None
            if target is None:
                self.parts += (name,)
                continue
            self.links.append((*self.parts, name))
            if len(self.links) > MAX_LINKS:
                raise InvalidRequest(f"{self.asked} is a loop of symlinks. Remove one of them.")
            pending += self._names(root, target)
        self._release(keep=len(self.parts))

    def _names(self, root: Path, path: str) -> list[str]:
        """The names to walk, last first. An absolute path starts again at the root."""
        if path.startswith("/"):
            if (inside := within(root, path)) is None:
                raise self._outside()
            path, self.parts = inside, ()
            self._release(keep=1)
        return [name for name in reversed(path.split("/")) if name not in ("", ".")]

    def _enter(self) -> None:
        if len(self.folders) <= len(self.parts):
            self.folders.append(open_folder(self.parent, self.name))

    def _go_up(self) -> None:
        # The system's own ".." would follow a folder that has been moved out of the root.
        if not self.parts:
            raise self._outside()
        self.parts = self.parts[:-1]
        self._release(keep=len(self.parts) + 1)

    def _release(self, keep: int) -> None:
        while len(self.folders) > max(keep, 1):
            os.close(self.folders.pop())

    def _outside(self) -> Refused:
        through = f" through the symlink {'/'.join(self.links[-1])}" if self.links else ""
        return Refused(f"{self.asked} leads outside the workspace{through}. Use a path inside it.")


@contextmanager
def locate(root: Path, path: str) -> Iterator[Place]:
    """Resolve `path` under `root`, following the symlinks that stay inside."""
    with explained(path):
        place = Place(root, path)
    try:
        with explained(path):
            place._walk(root)
        yield place
    finally:
        for folder in place.folders:
            os.close(folder)


def within(root: Path, path: str) -> str | None:
    """What follows the root in an absolute path, as the host or the sandbox spells it."""
    for prefix in (str(root), MOUNT_POINT):
        if f"{path}/".startswith(f"{prefix}/"):
            return path[len(prefix) + 1 :]
    return None


def is_alias_free(mount_targets: Iterable[str]) -> bool:
    """Whether folders that are mounted at these places leave `WORKSPACE_ALIAS` to the workspace."""
    targets = map(PurePosixPath, mount_targets)
    alias = PurePosixPath(WORKSPACE_ALIAS)
    return not any(target == alias.parent or target.is_relative_to(alias) for target in targets)


def shown(parts: Parts) -> str:
    """A path for people, on one line. What is not UTF-8, or not printable, is escaped."""
    text = os.fsencode("/".join(parts) or ".").decode(errors="backslashreplace")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def open_folder(parent: int, name: str) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def open_file(parent: int, name: str) -> BinaryIO:
    # Without O_NONBLOCK, opening a FIFO or a file under a lease would wait for the other side.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    descriptor = os.open(name, flags, dir_fd=parent)
    try:
        require_file(os.fstat(descriptor))
    except OSError:
        os.close(descriptor)
        raise
    return open(descriptor, "rb")


def require_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENXIO
        raise OSError(code, os.strerror(code))


def regular_files(root: Path, folder: str) -> Iterator[tuple[str, BinaryIO]]:
    """Each regular file under `root/folder`, by its name from there, open until the next one.

    No symlink is followed, and whatever cannot be opened is skipped.
    """
    held = []
    try:
        try:
            held.append(os.open(root, os.O_RDONLY | os.O_DIRECTORY))
            for name in filter(None, folder.split("/")):
                if name == "..":
                    return
                held.append(open_folder(held[-1], name))
        except OSError:
            return
        yield from _files_in(held[-1], "")
    finally:
        for descriptor in held:
            os.close(descriptor)


def _files_in(folder: int, prefix: str) -> Iterator[tuple[str, BinaryIO]]:
    for name in sorted(os.listdir(folder)):
        try:
            mode = os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode
            if stat.S_ISREG(mode):
                with open_file(folder, name) as file:
                    yield prefix + name, file
            elif stat.S_ISDIR(mode) and prefix.count("/") < MAX_DEPTH:
                inner = open_folder(folder, name)
                try:
                    yield from _files_in(inner, f"{prefix}{name}/")
                finally:
                    os.close(inner)
        except OSError:
            continue


def _link_target(parent: int, name: str) -> str | None:
    try:
        return os.readlink(name, dir_fd=parent)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turn the system's errors about `path` into ours."""
    try:
        yield
    except UnicodeEncodeError:
        raise InvalidRequest(f"{path!r} is not a name that a file can have.") from None
    except OSError as error:
        match error.errno:
            case errno.ENOENT:
                raise NotFound(f"No such file or folder: {path}") from None
            case errno.EISDIR:
                raise InvalidRequest(f"{path} is a folder. Name a file.") from None
            case errno.ENOTDIR:
                raise InvalidRequest(f"{path} names a file where a folder is needed.") from None
            case errno.ENXIO | errno.EOPNOTSUPP:
                raise Refused(f"{path} is a FIFO, socket or device, not a regular file.") from None
            case errno.ELOOP:
                raise Refused(f"{path} became a symlink while in use. Try again.") from None
            case errno.EACCES | errno.EPERM | errno.EROFS:
                raise Refused(f"{path}: {error.strerror}. Check its owner and mode.") from None
            case errno.ENAMETOOLONG | errno.EILSEQ:
                raise InvalidRequest(f"{path}: {error.strerror}. Use another name.") from None
        raise StorageError(f"Cannot use {path}: {error.strerror or error}.") from None

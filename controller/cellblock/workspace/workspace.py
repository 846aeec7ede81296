"""The folder that the sandbox sees, as the host reads and writes it."""

import hashlib
import io
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from cellblock.errors import InvalidRequest, InvalidSetting, NotFound, Refused
from cellblock.models.files import MAX_FILE_BYTES, MAX_LISTED, FileInfo, FileKind, FileList, FileRef
from cellblock.settings import Settings
from cellblock.workspace.held import Held
from cellblock.workspace.history import History
from cellblock.workspace.host_rules import HostRules
from cellblock.workspace.opener import (
    Parts,
    Place,
    explained,
    locate,
    open_folder,
    require_file,
    within,
)
from cellblock.workspace.protections import Level, Protections
from cellblock.workspace.writer import check_size, replacing

KINDS: dict[int, FileKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "symlink"}


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.workspace
        self._settings = settings
        if not os.path.isdir(self.root):
            fault = "is not a folder" if os.path.lexists(self.root) else "does not exist"
            raise InvalidSetting(
                f"The workspace {self.root} {fault}. Set workspace to a project's folder."
            )
        check_root(self.root, settings.home, Path(os.path.expanduser("~")).resolve())
        digest = hashlib.sha256(os.fsencode(self.root)).hexdigest()[:16]
        # What cellblock keeps about this workspace. Nothing makes it until it is needed.
        self.state_folder = settings.home / "workspaces" / digest

    @cached_property
    def rules(self) -> HostRules:
        settings = self._settings
        return HostRules(
            self.root,
            self.state_folder / "git-checked",
            hide=settings.hide,
            read_only=settings.read_only,
            review=settings.review,
            direct=settings.direct,
        )

    @cached_property
    def history(self) -> History:
        settings, folder = self._settings, self.state_folder / "history"
        return History(self.root, folder, settings.max_history_bytes, settings.history_days)

    @cached_property
    def held(self) -> Held:
        return Held(self.history)

    @cached_property
    def protections(self) -> Protections:
        return Protections(self.root, self._settings.read_only, self._settings.hide)

    def folder(self, cwd: str | None) -> str:
        """The folder that `cwd` names, resolved and relative to the root, which is "."."""
        if cwd is None:
            return "."
        with locate(self.root, self._spelled(cwd)) as place, explained(cwd):
            if (status := place.status()) is None:
                raise NotFound(f"cwd {cwd} does not exist in the workspace {self.root}.")
            if not stat.S_ISDIR(status.st_mode):
                raise InvalidRequest(f"cwd {cwd} is not a folder.")
            return place.path

    def open(self, ref: FileRef) -> BinaryIO:
        """Open a file for reading. A hidden one reads as empty, as it does in the sandbox."""
        with self.locate(ref) as place, explained(ref.path):
            if self.protections.level(place) is not Level.HIDDEN:
                return place.open()
            require_file(self._visible_status(place))
            return io.BytesIO()

    @contextmanager
    def writing(self, ref: FileRef, size: int = 0) -> Iterator[BinaryIO]:
        """A file that replaces `ref` when the block ends well. A known `size` is checked first."""
        check_size(ref.path, size, MAX_FILE_BYTES)
        with self.locate_writable(ref) as place, replacing(place, MAX_FILE_BYTES) as file:
            yield file

    def info(self, ref: FileRef) -> FileInfo:
        with self.locate(ref) as place, explained(ref.path):
            return _info(place.parts, self._visible_status(place), self.protections.level(place))

    def list(self, ref: FileRef) -> FileList:
        with self.locate(ref) as place, explained(ref.path):
            if not stat.S_ISDIR(self._visible_status(place).st_mode):
                raise InvalidRequest(f"{ref.path} is not a folder.")
            level = self.protections.level(place)
            folder = open_folder(place.parent, place.name)
            try:
                names = [] if level is Level.HIDDEN else sorted(os.listdir(folder))
                files = [*self._entries(place, folder, names[:MAX_LISTED], level)]
            finally:
                os.close(folder)
            return FileList(path=_shown(place.parts), files=files, total=len(names))

    def locate(self, ref: FileRef) -> AbstractContextManager[Place]:
        if ref.cwd is None or ref.path.startswith("/"):
            return locate(self.root, self._spelled(ref.path))
        return locate(self.root, f"{self.folder(ref.cwd)}/{ref.path}".removeprefix("./"))

    @contextmanager
    def locate_writable(self, ref: FileRef) -> Iterator[Place]:
        if ref.path.endswith("/"):
            raise InvalidRequest(f"{ref.path} names a folder. Name a file.")
        with self.locate(ref) as place:
            if level := self.protections.level(place):
                state, setting = (
                    ("hidden", "hide") if level is Level.HIDDEN else ("read-only", "read_only")
                )
                raise Refused(
                    f"{ref.path} is {state} in this workspace. Write elsewhere, or have its owner "
                    f"lift the protection with '!glob' in the {setting} setting."
                )
            yield place

    def _visible_status(self, place: Place) -> os.stat_result:
        status = place.status()
        if status is None or self.protections.level(place, of_parent=True) is Level.HIDDEN:
            raise NotFound(f"No such file or folder: {place.asked}")
        return status

    def _entries(
        self, place: Place, folder: int, names: Iterable[str], level: Level
    ) -> Iterator[FileInfo]:
        for name in names:
            with suppress(FileNotFoundError):
                parts, status = (*place.parts, name), os.lstat(name, dir_fd=folder)
                yield _info(parts, status, max(level, self.protections.own_level(parts, folder)))

    def _spelled(self, path: str) -> str:
        """A host path may reach the root through a symlink, as /tmp does on macOS."""
        if path.startswith("/") and within(self.root, path) is None:
            for above in reversed((Path(path), *Path(path).parents)):
                with explained(path):
                    if os.path.realpath(above) == str(self.root):
                        return str(self.root / Path(path).relative_to(above))
        return path


def _info(parts: Parts, status: os.stat_result, level: Level) -> FileInfo:
    kind, hidden = KINDS.get(stat.S_IFMT(status.st_mode), "other"), level is Level.HIDDEN
    return FileInfo(
        path=_shown(parts),
        kind=kind,
        size=status.st_size if kind == "file" and not hidden else 0,
        # Code can set a time that no datetime holds.
        modified=datetime.fromtimestamp(min(max(status.st_mtime, 0), 2**37), UTC),
        read_only=level is not Level.OPEN,
        hidden=hidden,
    )


def _shown(parts: Parts) -> str:
    return os.fsencode("/".join(parts) or ".").decode(errors="replace")


def check_root(root: Path, cellblock_home: Path, user_home: Path) -> None:
    """Refuse a workspace that is too wide to be safe. The paths need not exist here."""
    if root == root.parent:
        fault = "is the whole file system"
    elif _holds(root, user_home):
        fault = "is your home folder, or holds it"
    elif _holds(root, cellblock_home):
        fault = f"holds cellblock's settings and tokens (CELLBLOCK_HOME is {cellblock_home})"
    elif _holds(cellblock_home, root):
        fault = f"is among cellblock's settings and tokens (CELLBLOCK_HOME is {cellblock_home})"
    else:
        return
    raise Refused(f"The workspace {root} {fault}. Set workspace to a project's own folder.")


def _holds(outer: Path, inner: Path) -> bool:
    # Compared as files, since on macOS one folder has many spellings.
    above = filter(os.path.exists, (inner, *inner.parents))
    return inner.is_relative_to(outer) or (
        os.path.exists(outer) and any(map(outer.samefile, above))
    )

"""The folder that the sandbox sees, as the host reads and writes it."""

import hashlib
import io
import os
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

from cellblock.errors import InvalidRequest, InvalidSetting, NotFound, Refused, StorageError
from cellblock.models.files import (
    MAX_FILE_BYTES,
    MAX_LISTED,
    EntrySource,
    FileInfo,
    FileKind,
    FileList,
    FileRef,
    check_size,
)
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.workspace.held import Draft, Held
from cellblock.workspace.history import History
from cellblock.workspace.host_rules import HostRules
from cellblock.workspace.opener import (
    WORKSPACE_ALIAS,
    Parts,
    Place,
    explained,
    is_alias_free,
    locate,
    open_file,
    open_folder,
    require_file,
    shown,
    within,
)
from cellblock.workspace.rules import SETTING_OF, Rule
from cellblock.workspace.versions import ABSENT, KINDS, Version, look
from cellblock.workspace.writer import LimitedFile, drafting, finish, replaceable


class Workspace:
    """It shows what code would see, and writes as code would: by the same rules, with no sandbox.

    All but `folder` may walk the tree or wait for a lock, so they belong on a worker thread.
    """

    def __init__(self, settings: Settings) -> None:
        self.root = settings.workspace
        self._settings = settings
        mount_targets = (entry.partition(":")[2] for entry in settings.mounts)
        self.has_alias = settings.backend != "local" and is_alias_free(mount_targets)
        if not os.path.isdir(self.root):
            fault = "is not a folder" if os.path.lexists(self.root) else "does not exist"
            raise InvalidSetting(
                f"The workspace {self.root} {fault}. Set workspace to a project's folder."
            )
        check_root(self.root, settings.home, Path(os.path.expanduser("~")).resolve())
        digest = hashlib.sha256(os.fsencode(self.root)).hexdigest()[:16]
        # What cellblock keeps about this workspace. Nothing makes it until it is needed.
        self.state_folder = settings.home / "workspaces" / digest
        folder = self.state_folder / "history"
        self.history = History(self.root, folder, settings.max_history_bytes, settings.history_days)
        self.held = Held(self.history)
        self._rules: HostRules | None = None
        self._making_rules = threading.Lock()

    @property
    def rules(self) -> HostRules:
        """There must be only one, since it knows only what it has been told to learn."""
        if self._rules is None:
            with self._making_rules:
                self._rules = self._rules or HostRules(
                    self.root,
                    self.state_folder / "git-checked",
                    hide=self._settings.hide,
                    read_only=self._settings.read_only,
                    review=self._settings.review,
                    direct=self._settings.direct,
                )
        return self._rules

    def close(self) -> None:
        """Close the history's database, if it was opened."""
        self.history.database.close()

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

    def is_elsewhere(self, path: str) -> bool:
        """Whether it is absolute and outside the workspace, however that may be spelled."""
        if not path.startswith("/"):
            return False
        spellings = self.without_alias(path), os.path.realpath(path)
        return all(within(self.root, each) is None for each in spellings)

    def without_alias(self, path: str) -> str:
        """The path, with the root in place of /mnt/data if the sandbox has the workspace there."""
        is_aliased = self.has_alias and f"{path}/".startswith(f"{WORKSPACE_ALIAS}/")
        if is_aliased and within(self.root, path) is None:  # The host's folder may be there too.
            return f"{self.root}{path.removeprefix(WORKSPACE_ALIAS)}"
        return path

    def open(self, ref: FileRef) -> BinaryIO:
        """Open a file for reading. A hidden one reads as empty, as it does in the sandbox."""
        with self.locate(ref) as place, explained(ref.path):
            if self.rule_at(place) is not Rule.HIDDEN:
                return self.open_at(place)
            require_file(self._visible_status(place))
            return io.BytesIO()

    def open_at(self, place: Place) -> BinaryIO:
        """Open what code sees at a place that is not hidden: a held change, or the host's file."""
        if self.held.get(place.parts):
            return self.held.open(place.parts)
        file = place.open()
        # It may have been replaced since its rule was asked for.
        if self.rules.is_secret(
            place.parts, os.pread(file.fileno(), self.rules.sniff_bytes(place.parts), 0)
        ):
            file.close()
            return io.BytesIO()
        return file

    def stamp(self, place: Place) -> tuple[int, ...] | None:
        """A value that changes whenever what `open_at` reads does. None if nothing is there."""
        if change := self.held.get(place.parts):
            return (change.serial,) if change.version else None
        with explained(place.asked):
            status = place.status()
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None

    @contextmanager
    def writing(self, ref: FileRef, size: int = 0) -> Iterator[BinaryIO]:
        """A file that replaces `ref` when the block ends well. A known `size` is checked first."""
        check_size(ref.path, size, MAX_FILE_BYTES)
        with self.locate_writable(ref) as place, self.replacing(place, MAX_FILE_BYTES) as file:
            yield file

    @contextmanager
    def replacing(
        self,
        place: Place,
        limit: int,
        source: EntrySource = "put",
        check: Callable[[], None] = lambda: None,
    ) -> Iterator[BinaryIO]:
        """A file for a writable place, which is held or goes through the history as code's would.

        `check` runs at the last moment, and may raise to leave the place as it is.
        """
        rule = self.rule_at(place)
        if rule is Rule.REVIEW or self.held.get(place.parts):
            with self._holding(place, limit, check) as file:
                yield file
            return
        with drafting(place, limit) as (file, draft):
            yield file
            entry = self.history.entry(source, summary=shown(place.parts))
            saved = [] if rule is Rule.DIRECT else [place.parts]
            with explained(place.asked):
                finish(file)
                with entry.changing(saved) as batch:
                    if saved:
                        batch.require(place.parts)
                    check()
                    os.rename(draft, place.name, src_dir_fd=place.parent, dst_dir_fd=place.parent)
                    batch.done(place.parts)

    def info(self, ref: FileRef) -> FileInfo:
        """One path as code sees it, so a version that is held comes before the host's."""
        with self.locate(ref) as place, explained(ref.path):
            change = self.held.get(place.parts)
            if change and change.version:
                return _held_info(place.parts, change.version)
            return _info(place.parts, self._visible_status(place), self.rule_at(place))

    def list(self, ref: FileRef) -> FileList:
        """A folder as code sees it: with what is held, and empty if it is hidden."""
        with self.locate(ref) as place, explained(ref.path), ExitStack() as stack:
            held = self._held_in(place.parts)
            names: set[str] = set(held)
            folder = None
            if place.status() or not held:
                if not stat.S_ISDIR(self._visible_status(place).st_mode):
                    raise InvalidRequest(f"{ref.path} is not a folder.")
                folder = open_folder(place.parent, place.name)
                stack.callback(os.close, folder)
                if self.rule_at(place) is not Rule.HIDDEN:
                    names.update(os.listdir(folder))
            listed = sorted(name for name in names if held.get(name) != ABSENT)
            files = []
            for name in listed[:MAX_LISTED]:
                parts = (*place.parts, name)
                if name in held:
                    files.append(_held_info(parts, held[name]))
                elif folder is not None:
                    with suppress(FileNotFoundError):
                        status = os.lstat(name, dir_fd=folder)
                        files.append(_info(parts, status, self._rule_in(folder, parts, status)))
            return FileList(path=_as_text(place.parts), files=files, total=len(listed))

    def protected(self, limit: int) -> tuple[dict[str, str], Sequence[str], Sequence[str]]:
        """Hidden paths with the reason for each, then the top level's read-only and reviewed."""
        rules = self.rules
        hidden = {shown(parts): reason for parts, reason in islice(rules.hidden(), limit)}
        with explained(str(self.root)), os.scandir(self.root) as entries:
            top = {shown((e.name,)): rules.of((e.name,), e.is_dir()) for e in entries}

        def having(rule: Rule) -> Sequence[str]:
            if rules.of(()) is rule:
                return ["."]
            return sorted(name for name in top if top[name] is rule and name not in hidden)[:limit]

        return hidden, having(Rule.READ_ONLY), having(Rule.REVIEW)

    def rule_at(self, place: Place) -> Rule:
        """The rule for a place: by its name, by the symlinks that led there, and by its content."""
        self.rules.refresh()
        with explained(place.asked):
            status = place.status()
        if status is not None and place.parts:
            rule = self._rule_in(place.parent, place.parts, status)
        else:
            rule = self.rules.of(place.parts)
        of_links = [self.rules.of(link) for link in place.links]
        return max([rule, *(each for each in of_links if each in SETTING_OF)])

    def locate(self, ref: FileRef) -> AbstractContextManager[Place]:
        """A context manager for where `ref` leads. A path that leaves the workspace is refused."""
        if ref.cwd is None or ref.path.startswith("/"):
            return locate(self.root, self._spelled(ref.path))
        return locate(self.root, f"{self.folder(ref.cwd)}/{ref.path}".removeprefix("./"))

    @contextmanager
    def locate_writable(self, ref: FileRef) -> Iterator[Place]:
        """As `locate`, and raises `Refused` for a path that is protected or would not cross."""
        if ref.path.endswith("/"):
            raise InvalidRequest(f"{ref.path} names a folder. Name a file.")
        with self.locate(ref) as place:
            rule = self.rule_at(place)
            if rule is Rule.LOCAL:
                raise Refused(
                    f"{ref.path} is in a virtualenv or a cache, or is named like an editor's "
                    "draft, so the sandbox would not see it. Write elsewhere."
                )
            if rule > Rule.REVIEW:
                raise Refused(
                    f"{ref.path} is {'hidden' if rule is Rule.HIDDEN else 'read-only'} in this "
                    "workspace. Write elsewhere, or have its owner lift the protection with "
                    f"'!glob' in the {SETTING_OF[rule]} setting."
                )
            yield place

    @contextmanager
    def _holding(self, place: Place, limit: int, check: Callable[[], None]) -> Iterator[BinaryIO]:
        with explained(place.asked):
            old = replaceable(place)
        with (
            tempfile.TemporaryFile(dir=private_folder(self.state_folder)) as content,
            LimitedFile(os.dup(content.fileno()), place.asked, limit) as file,
        ):
            yield file
            file.flush()
            with self.history.lock():
                check()
                draft = Draft("file", old.st_mode if old else 0o644, content)
                if not self.held.put(place.parts, draft, "review", by_host=True):
                    raise StorageError(f"Cannot hold {place.asked}: CELLBLOCK_HOME's disk is full.")

    def _held_in(self, folder: Parts) -> dict[str, Version]:
        """What held changes make of the names in a folder."""
        found = {}
        for path, change in self.held.paths().items():
            if path[:-1] == folder:
                found[path[-1]] = change.version or ABSENT
                continue
            is_deeper = len(path) > len(folder) and path[: len(folder)] == folder
            if is_deeper and change.version and look(self.root, path[: len(folder) + 1]) == ABSENT:
                found.setdefault(path[len(folder)], Version("folder"))
        return found

    def _rule_in(self, folder: int, parts: Parts, status: os.stat_result) -> Rule:
        rule = self.rules.of(parts, stat.S_ISDIR(status.st_mode))
        if rule is not Rule.HIDDEN and stat.S_ISREG(status.st_mode):
            with suppress(OSError), open_file(folder, parts[-1]) as file:
                if self.rules.is_secret(parts, file.read(self.rules.sniff_bytes(parts))):
                    return Rule.HIDDEN
        return rule

    def _visible_status(self, place: Place) -> os.stat_result:
        status = place.status()
        if status is None or self.rules.of(place.parts[:-1], is_folder=True) is Rule.HIDDEN:
            raise NotFound(f"No such file or folder: {place.asked}")
        return status

    def _spelled(self, path: str) -> str:
        """A host path may reach the root through a symlink, as /tmp does on macOS."""
        if path.startswith("/") and within(self.root, path) is None:
            for above in reversed((Path(path), *Path(path).parents)):
                with explained(path):
                    if os.path.realpath(above) == str(self.root):
                        return str(self.root / Path(path).relative_to(above))
        return self.without_alias(path)


def _as_text(parts: Parts) -> str:
    """Unlike `shown`, it keeps control characters, so that a caller can pass the path back."""
    return os.fsencode("/".join(parts) or ".").decode(errors="replace")


def _info(parts: Parts, status: os.stat_result, rule: Rule) -> FileInfo:
    kind, hidden = KINDS.get(stat.S_IFMT(status.st_mode), "other"), rule is Rule.HIDDEN
    return FileInfo(
        path=_as_text(parts),
        kind=kind,
        size=status.st_size if kind == "file" and not hidden else 0,
        # Code can set a time that no datetime holds.
        modified=datetime.fromtimestamp(min(max(status.st_mtime, 0), 2**37), UTC),
        read_only=rule > Rule.REVIEW,
        hidden=hidden,
    )


def _held_info(parts: Parts, version: Version) -> FileInfo:
    return FileInfo(
        path=_as_text(parts),
        kind=cast(FileKind, version.kind),
        size=version.size,
        modified=datetime.fromtimestamp(version.mtime_ns / 1e9 or time.time(), UTC),
        read_only=False,
        hidden=False,
        held=True,
    )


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

"""Which paths in a workspace are read-only or hidden, for the mounts and for the host alike."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cellblock.errors import CellblockError, InvalidSetting, TooLarge
from cellblock.workspace import mount_defaults as defaults
from cellblock.workspace.defaults import own_install
from cellblock.workspace.globs import Globs, fold
from cellblock.workspace.opener import MAX_DEPTH, Parts, Place, explained, locate, open_folder

MAX_PROTECTED = 500
MAX_SCANNED = 2_000_000


class Level(IntEnum):
    OPEN = 0
    READ_ONLY = 1
    HIDDEN = 2


class Protected(NamedTuple):
    path: str
    hidden: bool
    is_dir: bool


class Protections:
    def __init__(self, root: Path, read_only: Iterable[str] = (), hide: Iterable[str] = ()) -> None:
        read_only, hide = list(read_only), list(hide)
        self.root = root
        self._read_only = Globs(root, [*defaults.READ_ONLY, *own_install(root), *read_only])
        self._hide = Globs(root, [*defaults.HIDE, *hide])
        if self._hide.decide(()):
            raise InvalidSetting(
                "Bad setting: hide names the whole workspace. Use an empty folder."
            )
        self._base = Level.READ_ONLY if self._read_only.decide(()) else Level.OPEN
        self._named = {name for glob in read_only + hide for name in fold(glob).split("/")}
        # Never forgotten: code can delete a symlink, and that must not expose its target.
        self._link_targets: dict[Parts, Level] = {}
        self._scanned = False

    def scan(self) -> list[Protected]:
        """The fewest paths that cover all that is protected, each folder before its contents."""
        found = _Scan(self, whole=True).run()
        self._scanned = True
        if len(found) > MAX_PROTECTED:
            examples = ", ".join(entry.path for entry in found[:: len(found) // 3])
            raise TooLarge(
                f"{len(found)} paths in {self.root} are read-only or hidden, such as {examples}; "
                f"each is a mount, and the limit is {MAX_PROTECTED}. Use a smaller workspace, name "
                "a whole folder in read_only or hide, or lift a glob there with '!glob'."
            )
        return found

    def scan_top(self) -> list[Protected]:
        """As `scan`, of the top level and `.git/config` alone."""
        return _Scan(self, whole=False).run()

    def level(self, place: Place, of_parent: bool = False) -> Level:
        """How `place`, or the folder that holds it, is protected, or would be if it existed."""
        if not self._scanned:
            _Scan(self, whole=True).run()  # A symlink anywhere in the tree may protect it.
            self._scanned = True
        level = self._base
        for depth in range(1, len(place.parts) + (not of_parent)):
            parent = place.folders[depth - 1] if depth <= len(place.folders) else None
            level = max(level, self.own_level(place.parts[:depth], parent))
        for link in () if of_parent else place.links:
            level = max(level, self._judge_link(tuple(map(fold, link)), place))
        return level

    def own_level(self, parts: Parts, parent: int | None) -> Level:
        """How a path is protected, apart from what it inherits."""
        folded = tuple(map(fold, parts))
        linked = self._link_targets.get(folded, Level.OPEN)
        return max(linked, self._judge(folded, parent, parts[-1]))

    def _judge(self, folded: Parts, parent: int | None, name: str) -> Level:
        """What the rules say of one path, whatever they say of the folders above it."""
        virtualenv = parent is not None and defaults.is_virtualenv(parent, name)
        hidden = self._hide.decide(folded)
        if hidden is None and parent is not None:
            hidden = defaults.holds_secret(parent, name, folded)
        if hidden and not (virtualenv and folded[-1] == ".env"):
            return Level.HIDDEN
        read_only = self._read_only.decide(folded)
        return Level.READ_ONLY if (virtualenv if read_only is None else read_only) else Level.OPEN

    def _judge_link(self, folded: Parts, target: Place) -> Level:
        exists = len(target.folders) >= len(target.parts)
        return self._judge(folded, target.parent if exists else None, target.name)

    def _may_match(self, name: str) -> bool:
        return (
            self._hide.may_match(name)
            or self._read_only.may_match(name)
            or defaults.may_hold_secret(name)
        )


class _Scan:
    """One walk over the tree."""

    def __init__(self, rules: Protections, whole: bool) -> None:
        self.rules = rules
        self.whole = whole
        self.found: dict[Parts, tuple[Level, bool]] = {(): (rules._base, True)}
        self.seen = 0

    def run(self) -> list[Protected]:
        with locate(self.rules.root, ".") as top, explained(str(self.rules.root)):
            self._visit(top.parent, (), (), self.rules._base)
            if not self.whole:
                self._visit_git_config()
        return list(self._minimal())

    def _visit(self, folder: int, above: Parts, folded_above: Parts, inherited: Level) -> None:
        with os.scandir(folder) as entries:
            for entry in entries:
                self.seen += 1
                if self.seen > MAX_SCANNED:
                    raise TooLarge(
                        f"{self.rules.root} holds more than {MAX_SCANNED:,} files, too many to "
                        "search for secrets. Use a smaller workspace, and add data with mounts."
                    )
                name = fold(entry.name)
                if entry.is_file(follow_symlinks=False) and not self.rules._may_match(name):
                    continue
                parts, folded = (*above, entry.name), (*folded_above, name)
                if entry.is_symlink():
                    if inherited > self.rules._base or self.rules._may_match(name):
                        self._follow(parts, folded, inherited)
                    continue
                is_dir = entry.is_dir(follow_symlinks=False)
                level = self.rules._judge(folded, folder, entry.name)
                if level > inherited:
                    self._add(parts, level, is_dir)
                if is_dir and level < Level.HIDDEN and self._worth_entering(folded):
                    self._descend(folder, parts, folded, max(level, inherited))

    def _worth_entering(self, folded: Parts) -> bool:
        name = folded[-1]
        dull = name in defaults.UNSCANNED or (
            name in defaults.UNSCANNED_IN_GIT and ".git" in folded
        )
        return self.whole and len(folded) < MAX_DEPTH and (not dull or name in self.rules._named)

    def _descend(self, parent: int, parts: Parts, folded: Parts, level: Level) -> None:
        try:
            folder = open_folder(parent, parts[-1])
        except PermissionError:
            # Code could make a folder unreadable for one scan, and then readable again.
            self._add(parts, Level.HIDDEN, is_dir=True)
        except (FileNotFoundError, NotADirectoryError):
            pass
        else:
            try:
                self._visit(folder, parts, folded, level)
            finally:
                os.close(folder)

    def _follow(self, link: Parts, folded: Parts, inherited: Level) -> None:
        """A mount cannot cover a symlink, so it covers the target."""
        with suppress(CellblockError, OSError), locate(self.rules.root, "/".join(link)) as target:
            level = max(inherited, self.rules._judge_link(folded, target))
            if level and target.parts:
                known, key = self.rules._link_targets, tuple(map(fold, target.parts))
                known[key] = max(level, known.get(key, level))
                if (status := target.status()) and not stat.S_ISLNK(status.st_mode):
                    self._add(target.parts, level, stat.S_ISDIR(status.st_mode))

    def _visit_git_config(self) -> None:
        with suppress(CellblockError, OSError), locate(self.rules.root, ".git/config") as config:
            if (
                self.rules._judge_link((".git", "config"), config) is Level.HIDDEN
                and config.status()
            ):
                self._add(config.parts, Level.HIDDEN, is_dir=False)

    def _add(self, parts: Parts, level: Level, is_dir: bool) -> None:
        self.found[parts] = max((level, is_dir), self.found.get(parts, (level, is_dir)))

    def _minimal(self) -> Iterator[Protected]:
        for parts, (level, is_dir) in sorted(self.found.items()):
            above = (self.found.get(parts[:depth]) for depth in range(len(parts)))
            if level > max((entry[0] for entry in above if entry), default=Level.OPEN):
                yield Protected("/".join(parts) or ".", level is Level.HIDDEN, is_dir)


def pinned_folders(protected: Iterable[Protected]) -> list[str]:
    """The writable folders above protected paths, each before its contents.

    Mounted on themselves they cannot be renamed. Otherwise code could carry a secret to where no
    glob finds it, or put its own folder in the place of one that holds something read-only.
    """
    paths = {PurePosixPath(entry.path) for entry in protected}
    above = {folder for path in paths for folder in path.parents[:-1]}
    return [str(path) for path in sorted(above) if paths.isdisjoint((path, *path.parents))]

"""A folder on disk, with a listing of it that `refresh` brings up to date.

Whoever else writes the folder may swap anything at any time. So every path is walked one name at
a time, each opened relative to the folder before it and never through a symlink.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable

from cellblock.injected.volume.listing import (
    FOLDER,
    LINK,
    MAX_DEPTH,
    Entry,
    Listing,
    entry_of,
    joined,
    name_of,
    parent_of,
)
from cellblock.injected.volume.watch import Watch

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # The path, or a folder above it, was replaced.

_DRAFT = re.compile(r"\.cellblock-[0-9a-f]+\.(new|old)\.tmp")


class Overfull(Exception):
    """The tree has more entries than may be listed. The listing is incomplete."""


class Tree:
    """An error that could make a file seem deleted is raised, and never reaches the listing."""

    # Why a folder may fail to open, and be listed as empty.
    passed_over: tuple[int, ...] = (*GONE, errno.EACCES)

    def __init__(self, root: str, watch: Watch, max_entries: int) -> None:
        self.listing, self.watch, self.max_entries = Listing(), watch, max_entries
        self.changed: set[str] = set()  # The paths whose entries changed. Its reader empties it.
        self.drafts: set[str] = set()  # Ours, in use or left by a kill. They are not listed.
        self.entered: set[str] = set()  # The folders whose contents are listed.
        self.root = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self._held: list[tuple[str, int]] = []
        self._shared_inodes: dict[str, int] = {}
        self._written_inodes: set[int] = set()

    def enters(self, folder: str) -> bool:
        """Whether to list what a folder holds."""
        return True

    def lists(self, path: str, entry: Entry) -> bool:
        """Whether to list an entry of a folder that was entered."""
        return True

    def prunes(self, folder: str, names: list[str]) -> bool:
        """Whether to leave a folder alone after all, now that its names are known."""
        return False

    def unlock(self, folder: str) -> None:
        """Called before a folder is entered that its owner may not read."""

    def open_folder(self, parent: int, name: str) -> int:
        """A descriptor for a folder in `parent`, which is never reached through a symlink."""
        return os.open(name, FOLDER_FLAGS, dir_fd=parent)

    def refresh(self) -> None:
        """Afterwards the listing has all that happened before this was called."""
        watch = self.watch
        watch.events.drain()
        touched, watch.touched = watch.touched, set()
        needs_scan, watch.has_lost_track = watch.needs_scan, False
        self.release()
        try:
            if needs_scan:
                self._drop_the_missing()
                self._scan("", self.root, ".")
            else:
                self._look_again(touched)
            self._look_at_other_names(everything_was_seen=needs_scan)
        except BaseException:
            watch.has_lost_track = True
            raise
        finally:
            self.release()

    def folder(self, path: str) -> int:
        """A descriptor, which is good until the next call or `release`."""
        held = self._held
        if held and held[-1][0] == path:
            return held[-1][1]
        while held and path != held[-1][0] and not path.startswith(f"{held[-1][0]}/"):
            os.close(held.pop()[1])
        reached, descriptor = held[-1] if held else ("", self.root)
        if reached == path:
            return descriptor
        for name in path[len(reached) :].lstrip("/").split("/"):
            if name in ("", ".", ".."):
                raise ValueError(f"{path!r} is not a path inside the tree.")
            reached, descriptor = joined(reached, name), self.open_folder(descriptor, name)
            held.append((reached, descriptor))
        return descriptor

    def release(self) -> None:
        """Close the folders that were held open for the next look-up."""
        while self._held:
            os.close(self._held.pop()[1])

    def close(self) -> None:
        """Close all descriptors, the root's too. The tree cannot be used again."""
        self.release()
        os.close(self.root)

    def note(self, path: str, entry: Entry | None) -> None:
        """Put in the listing what is known to be at `path`."""
        if path in self.entered and (entry is None or entry.kind != FOLDER):
            self._leave(path)
        if self.listing.put(path, entry):
            self.changed.add(path)
            if path in self._shared_inodes:
                self._written_inodes.add(self._shared_inodes.pop(path))

    def enter(self, folder: str, descriptor: int) -> None:
        """Begin to watch a folder, which has to come before listing it."""
        self.watch.add(folder, descriptor)
        self.entered.add(folder)

    def _look(self, path: str, parent: int, name: str) -> None:
        """Bring the listing up to date for `path` and all below it."""
        if name.startswith(".cellblock-") and _DRAFT.fullmatch(name):
            if os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
                self.drafts.add(path)
            return
        entry, names = look_up(parent, name)
        if entry and not self.lists(path, entry):
            entry = None
        is_news = entry != self.listing.entries.get(path)
        if is_news:
            is_full = len(self.listing.entries) >= self.max_entries
            if is_full and path not in self.listing.entries:
                raise Overfull
            self.note(path, entry)
        if entry is None:
            return
        if entry.kind == FOLDER:
            if path.count("/") < MAX_DEPTH - 1 and self.enters(path):
                if entry.mode & 0o500 != 0o500:
                    self.unlock(path)
                self._scan(path, parent, name)
            elif path in self.entered:
                self._leave(path)
        elif names > 1 and entry.inode:
            self._shared_inodes[path] = entry.inode
            if is_news:
                self._written_inodes.add(entry.inode)

    def _drop_the_missing(self) -> None:
        """Or what has been deleted from a full tree could keep a scan from ever getting there."""
        if len(self.listing.entries) < self.max_entries:
            return
        for path in sorted(self.listing.entries):
            try:
                os.lstat(name_of(path), dir_fd=self.folder(parent_of(path)))
            except OSError:
                self.note(path, None)

    def _look_again(self, paths: Iterable[str]) -> None:
        scanned: set[str] = set()
        for path in sorted(paths):
            folder = parent_of(path)
            if folder in scanned:
                scanned.add(path)
            elif folder in self.entered:
                try:
                    parent = self.folder(folder)
                except OSError as error:
                    if error.errno not in self.passed_over:
                        raise
                    continue  # What happened to the folder has an event of its own.
                self._look(path, parent, name_of(path))
                scanned.add(path)

    def _look_at_other_names(self, everything_was_seen: bool) -> None:
        """A write to a file with hard links raises an event for only one of its names."""
        inodes = self._written_inodes
        if inodes and not everything_was_seen:
            entries = self.listing.entries.items()
            self._look_again([path for path, entry in entries if entry.inode in inodes])
        self._written_inodes = set()

    def _scan(self, folder: str, parent: int, name: str) -> None:
        try:
            descriptor = self.open_folder(parent, name)
        except OSError as error:
            if not folder or error.errno not in self.passed_over:
                raise
            self._leave(folder)
            return
        try:
            self.enter(folder, descriptor)
            prefix = f"{folder}/" if folder else ""
            names = os.listdir(descriptor)
            if self.prunes(folder, names):
                self._leave(folder)
                return
            found = {prefix + name: name for name in names}
            for path in self.listing.children(folder):
                if path not in found:
                    self.note(path, None)
            for path, name in found.items():
                self._look(path, descriptor, name)
        except PermissionError:  # It can be listed, but not searched.
            if not folder or errno.EACCES not in self.passed_over:
                raise
            self._leave(folder)
        finally:
            os.close(descriptor)

    def _leave(self, folder: str) -> None:
        self.entered.discard(folder)
        self.watch.remove(folder)
        for path in self.listing.children(folder):
            self.note(path, None)


def look_up(parent: int, name: str) -> tuple[Entry | None, int]:
    """What is there now, and how many hard links it has."""
    while True:
        try:
            status = os.lstat(name, dir_fd=parent)
            if not stat.S_ISLNK(status.st_mode):
                return entry_of(status), status.st_nlink
            return Entry(LINK, target=os.readlink(name, dir_fd=parent)), 1
        except FileNotFoundError:
            return None, 0
        except OSError as error:
            if error.errno != errno.EINVAL:  # Else it stopped being a symlink just now.
                raise

"""What a tree holds, as far as `stat` can tell. A path is relative, and the root is ""."""

import os
import stat
from typing import NamedTuple

FILE, FOLDER, LINK, OTHER = "file", "folder", "symlink", "other"
MAX_DEPTH = 64


class Entry(NamedTuple):
    """One version of a path. Any change to a file gives it another entry.

    A folder's entry says nothing of what it holds. `OTHER` is what cannot cross, such as a FIFO.
    """

    kind: str
    mode: int = 0
    size: int = 0
    modified: int = 0  # Times are in nanoseconds.
    changed: int = 0  # The ctime, which no program can set back.
    inode: int = 0
    target: str = ""

    def is_but_for_renames(self, other: "Entry") -> bool:
        """Whether the two differ only in `changed`, which a new name alters."""
        return self[:4] == other[:4] and self[5:] == other[5:]


def entry_of(status: os.stat_result) -> Entry:
    """For anything but a symlink, whose target has to be read."""
    mode = status.st_mode
    if stat.S_ISREG(mode):
        modified, changed = status.st_mtime_ns, status.st_ctime_ns
        return Entry(FILE, mode & 0o777, status.st_size, modified, changed, status.st_ino, "")
    return Entry(FOLDER, mode & 0o777) if stat.S_ISDIR(mode) else Entry(OTHER)


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == FOLDER


def is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == FILE


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


class Listing:
    """Entries by path, with the paths in each folder and the size of all files."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.size = 0
        self._children: dict[str, set[str]] = {}

    def put(self, path: str, entry: Entry | None) -> bool:
        """False if that is what the listing said already."""
        old = self.entries.get(path)
        if old == entry:
            return False
        self.size += (entry.size if entry else 0) - (old.size if old else 0)
        if entry:
            self.entries[path] = entry
            if not old:
                self._children.setdefault(parent_of(path), set()).add(path)
            return True
        del self.entries[path]
        siblings = self._children[parent_of(path)]
        siblings.remove(path)
        if not siblings:
            del self._children[parent_of(path)]
        return True

    def children(self, folder: str) -> list[str]:
        """The paths directly in a folder, as a copy that outlasts changes to the listing."""
        return list(self._children.get(folder, ()))

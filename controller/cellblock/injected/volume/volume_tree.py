"""A tree in the container, where code may lock a folder, map a file or never stop writing."""

import errno
import fcntl
import glob
import os
import re
import signal
import stat
from collections.abc import Iterable
from contextlib import suppress

from cellblock.injected.volume.editor import OPEN_FLAGS
from cellblock.injected.volume.listing import (
    FILE,
    FOLDER,
    MAX_DEPTH,
    is_file,
    name_of,
    parent_of,
)
from cellblock.injected.volume.tree import GONE, Overfull, Tree
from cellblock.injected.volume.watch import Watch

_OPEN_AT_ONCE = 200


class VolumeTree(Tree):
    """It never enters a mount. Those are the `direct` folders: the host's own, and no copy."""

    passed_over = (*GONE, errno.EXDEV)

    def __init__(self, root: str, watch: Watch) -> None:
        super().__init__(root, watch, max_entries=0)
        self.mounts = _mounts_under(root)
        self.is_overfull = False  # Then the listing is incomplete, and `usage` is counted apart.
        self.usage = (0, 0)  # Bytes and entries.
        self.being_written: set[str] = set()
        self._path = root
        self._mounted = [os.stat(path, dir_fd=self.root) for path in self.mounts]

    @property
    def may_be_behind(self) -> bool:
        """Whether `refresh` could find a change: one was heard of, or could go unheard."""
        watch = self.watch
        return watch.needs_scan or bool(watch.touched or watch.opened or self.being_written)

    def open_folder(self, parent: int, name: str) -> int:
        """As in any tree, but a folder that is a mount is refused."""
        descriptor = super().open_folder(parent, name)
        # Its path is no proof, since a mount moves when a folder above it is renamed.
        if any(os.path.samestat(os.fstat(descriptor), top) for top in self._mounted):
            os.close(descriptor)
            raise OSError(errno.EXDEV, "It is a direct folder")
        return descriptor

    def refresh(self) -> None:
        """As in any tree, but first open the root up again if code has locked it."""
        root = os.fstat(self.root)
        if root.st_mode & 0o700 != 0o700 and root.st_uid == os.geteuid():
            os.fchmod(self.root, 0o755)
        self._put_mounts_back()
        try:
            self.watch.touched |= self.being_written
            super().refresh()
            if new_writers := self._find_writers():
                self.watch.touched |= new_writers
                super().refresh()
        except Overfull:
            self.is_overfull, self.usage = True, self._count(self.root, depth=0)
        else:
            self.is_overfull, self.usage = False, (self.listing.size, len(self.listing.entries))

    def unlock(self, folder: str) -> None:
        """Or code could hide files from the limits, and make the others seem deleted."""
        self.grant(folder, 0o500)

    def grant(self, path: str, bits: int) -> None:
        """Add permission bits that code has taken from a file or a folder, if that can be done."""
        entry = self.listing.entries.get(path)
        if entry and entry.kind in (FILE, FOLDER) and entry.mode & bits != bits:
            with suppress(OSError):
                os.chmod(name_of(path), entry.mode | bits, dir_fd=self.folder(parent_of(path)))

    def _put_mounts_back(self) -> None:
        """What code wrote where a direct folder used to be would never reach the host."""
        for number, place in enumerate(self.mounts):
            home = f"{self._path}/{parent_of(place)}"
            with suppress(OSError, IndexError):
                if "/" not in place or _mounts_under(self._path)[number] == place:
                    continue
                if os.path.lexists(home):  # Code has used the name for something else.
                    os.rename(home, f"{home}.{os.urandom(4).hex()}")
                os.makedirs(parent_of(home), 0o755, exist_ok=True)
                os.rename(f"{self._path}/{parent_of(_mounts_under(self._path)[number])}", home)

    def _find_writers(self) -> set[str]:
        """A write through mmap raises no event, so files that are open for writing are tracked.

        Returns those that were not known.
        """
        if not self.watch.opened and not self.being_written:
            return set()
        earlier, entries = self.being_written, self.listing.entries
        # One of them may have been renamed, or opened before its folder was watched.
        changed = self.changed if len(self.changed) < _OPEN_AT_ONCE else ()
        suspects = {*self.watch.opened, *earlier, *changed}
        files = sorted(path for path in suspects if is_file(entries.get(path)))
        self.watch.opened, self.being_written = set(), set()
        for start in range(0, len(files), _OPEN_AT_ONCE):
            descriptors = {}
            for path in files[start : start + _OPEN_AT_ONCE]:
                with suppress(OSError):
                    parent = self.folder(parent_of(path))
                    descriptors[path] = os.open(name_of(path), OPEN_FLAGS, dir_fd=parent)
            # Those opens raised events too. Anyone else's, up to here, the test below will find.
            self.watch.events.drain()
            self.watch.opened -= descriptors.keys()
            for path, descriptor in descriptors.items():
                if _is_open_for_writing(descriptor):
                    self.being_written.add(path)
                os.close(descriptor)
        self.release()
        return self.being_written - earlier

    def _count(self, folder: int, depth: int) -> tuple[int, int]:
        size = count = 0
        with os.scandir(folder) as entries:
            for entry in entries:
                count += 1
                with suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode):
                        size += status.st_size
                    elif stat.S_ISDIR(status.st_mode) and depth < MAX_DEPTH:
                        inner = self.open_folder(folder, entry.name)
                        try:
                            inner_size, inner_count = self._count(inner, depth + 1)
                        finally:
                            os.close(inner)
                        size, count = size + inner_size, count + inner_count
        return size, count


def kill_writers(trees: Iterable[VolumeTree]) -> None:
    """End each process that has a file of these trees open for writing."""
    files: set[tuple[int, int]] = set()
    for tree in trees:
        device = os.fstat(tree.root).st_dev
        files.update((device, entry.inode) for entry in tree.listing.entries.values())
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        pid = int(link.split("/")[2])
        with suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR and pid != os.getpid():
                status = os.stat(link)
                if (status.st_dev, status.st_ino) in files:
                    os.kill(pid, signal.SIGKILL)


def _is_open_for_writing(descriptor: int) -> bool:
    """Linux refuses a lease on such a file. Closing the descriptor ends one that it grants."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end this process.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def _mounts_under(root: str) -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split(b" ")[4] for line in table]
    points = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), each) for each in escaped)
    paths = map(os.fsdecode, points)
    return [path[len(root) + 1 :] for path in paths if path.startswith(f"{root}/")]

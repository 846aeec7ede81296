"""The host's end: a tree that leaves out what never crosses, and writes that are durable."""

import errno
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from typing_extensions import override

from cellblock.errors import StorageError, TooLarge
from cellblock.injected.volume.editor import Editor
from cellblock.injected.volume.listing import FOLDER, Entry, name_of, parent_of
from cellblock.injected.volume.tree import Overfull, Tree
from cellblock.injected.volume.watch import Events, Watch, libc, new_queue
from cellblock.sync.report import amount, listed
from cellblock.sync.volume import Usage
from cellblock.workspace.defaults import LOCAL_MARKERS
from cellblock.workspace.host_rules import HostRules
from cellblock.workspace.opener import Parts, shown
from cellblock.workspace.rules import Rule
from cellblock.workspace.writer import take_owner

CAN_FLUSH_ALL = sys.platform == "linux"


def parts_of(path: str) -> Parts:
    return tuple(path.split("/"))


class HostTree(Tree):
    """Files in `direct` folders are not listed, but the rules hear of them."""

    def __init__(self, rules: HostRules, limits: Usage) -> None:
        self._rules, self._limits = rules, limits
        self._seen_in_direct: list[str] = []
        self._has_learned = False
        if not os.path.isdir(rules.root) or not os.stat(rules.root).st_nlink:
            raise StorageError(
                f"The workspace {rules.root} is missing. Nothing crosses until it is back."
            )
        super().__init__(str(rules.root), Watch(Events(new_queue())), limits.entries)
        self._status = os.fstat(self.root)
        self.inode = self._status.st_ino

    @override
    def enters(self, folder: str) -> bool:
        return self._rules.of(parts_of(folder), is_folder=True) < Rule.LOCAL

    @override
    def open_folder(self, parent: int, name: str) -> int:
        return _if_owner_may_read(super().open_folder(parent, name), self.root)

    @override
    def prunes(self, folder: str, names: list[str]) -> bool:
        # The rules know of virtualenvs only after the first scan, which must not wade through them.
        return not self._has_learned and bool(folder) and not LOCAL_MARKERS.isdisjoint(names)

    @override
    def lists(self, path: str, entry: Entry) -> bool:
        if entry.kind != FOLDER and self._rules.direct and self._rules.is_direct(parts_of(path)):
            self._seen_in_direct.append(path)
            return False
        return True

    def is_still_the_workspace(self) -> bool:
        """False once the folder that was opened has been deleted, moved or replaced."""
        try:
            status = os.stat(self._rules.root)
        except OSError:
            return False
        # A folder that is mounted in a container stays there when it is deleted, with no links.
        return os.path.samestat(status, self._status) and status.st_nlink > 0

    def is_quiet(self) -> bool:
        """Whether it is certain that nothing has changed since `catch_up`."""
        watch = self.watch
        is_behind = watch.needs_scan or watch.touched or self.changed or watch.events.are_waiting()
        return not is_behind and self.is_still_the_workspace()

    def catch_up(self) -> bool:
        """Refresh, and tell the rules. True if that may have changed the rule of any path."""
        have_rules_changed = False
        try:
            while True:
                gone = self.watch.touched.copy() if self._rules.direct else set()
                self.refresh()
                news = [*self.changed, *self._seen_in_direct, *gone]
                self._seen_in_direct = []
                is_first, self._has_learned = not self._has_learned, True
                is_news = self._rules.learn(None if is_first else map(parts_of, news))
                if not is_news and not is_first:
                    break
                have_rules_changed = True
                if not self._reconsider():
                    break
        except Overfull:
            counts = Counter(path.partition("/")[0] for path in self.listing.entries)
            biggest = [f"{shown((name,))} ({count:,})" for name, count in counts.most_common(3)]
            limit = f"{self._limits.entries:,} files and folders (max_workspace_entries)"
            raise _too_large(limit, biggest) from None
        self._check_size()
        return have_rules_changed

    @override
    def close(self) -> None:
        super().close()
        if self.watch.events.queue is not None:
            os.close(self.watch.events.queue)
            self.watch.events.queue = None

    def _reconsider(self) -> bool:
        folders = (path for path, entry in self.listing.entries.items() if entry.kind == FOLDER)
        misjudged = {path for path in folders if self.enters(path) != (path in self.entered)}
        self.watch.touched |= misjudged
        return bool(misjudged)

    def _check_size(self) -> None:
        if self.listing.size <= self._limits.bytes:
            return
        sizes: Counter[str] = Counter()
        for path, entry in self.listing.entries.items():
            if entry.size and self._rules.of(parts_of(path)) < Rule.LOCAL:
                sizes[path.partition("/")[0]] += entry.size
        if sizes.total() > self._limits.bytes:
            biggest = [f"{shown((name,))} ({amount(size)})" for name, size in sizes.most_common(3)]
            raise _too_large(f"{amount(self._limits.bytes)} (max_workspace_bytes)", biggest)


def _too_large(limit: str, biggest: list[str]) -> TooLarge:
    return TooLarge(
        f"The workspace is too large to copy: it has more than {limit}. Its biggest parts are "
        f"{listed(biggest)}. Name a folder in the `direct` setting to mount it with no copy, or "
        "raise the limit."
    )


class HostEditor(Editor):
    """Flushes what it writes to disk. Run as root, it gives that to the workspace's owner."""

    @override
    def open(self, path: str, expected: Entry) -> int:
        return _if_owner_may_read(super().open(path, expected), self.tree.root)

    @override
    def adopt(self, descriptor: int) -> None:
        if os.geteuid() == 0:
            take_owner(descriptor, os.fstat(self.tree.root))

    @override
    def flush(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def take_over(self, descriptor: int, path: str) -> None:
        """Give a draft the owner of the file that it will replace."""
        take_owner(descriptor, os.lstat(name_of(path), dir_fd=self.tree.folder(parent_of(path))))

    def adopt_link(self, draft: str) -> None:
        """As `adopt`, for the draft of a symlink, which cannot be opened."""
        if os.geteuid() == 0:
            owner, parent = os.fstat(self.tree.root), self.tree.folder(parent_of(draft))
            os.chown(
                name_of(draft), owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False
            )

    def flush_all(self) -> None:
        """For many files this is much faster than an fsync of each."""
        if libc.syncfs(self.tree.root) != 0:
            raise OSError(errno.EIO, "The disk did not take what was written")

    def flush_names(self, paths: Iterable[str]) -> None:
        """Flush the folders that hold these paths, so that their names outlast a power cut."""
        for folder in sorted(set(map(parent_of, paths))):
            with suppress(OSError):  # It has been removed too, or its file system has no need.
                os.fsync(self.tree.folder(folder))


def _if_owner_may_read(descriptor: int, root: int) -> int:
    """Root can read anything, but code gets no more than the workspace's owner would."""
    if os.geteuid() != 0:
        return descriptor
    status = os.fstat(descriptor)
    if status.st_mode & stat.S_IROTH:
        return descriptor
    owner = os.fstat(root)
    is_in_group = status.st_gid == owner.st_gid and status.st_mode & stat.S_IRGRP
    if status.st_uid == owner.st_uid or is_in_group:
        return descriptor
    os.close(descriptor)
    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def require_room(descriptor: int, size: int) -> None:
    """Saves copying a large file only to find that it does not fit."""
    disk = os.fstatvfs(descriptor)
    free_blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    if disk.f_blocks and size > free_blocks * disk.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

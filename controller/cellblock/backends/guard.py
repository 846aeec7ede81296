"""Checks that a gateway's mounts still cover what the workspace needs covered."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cellblock.gateway.protocol import About
from cellblock.storage import is_locked, replace_file
from cellblock.workspace import Protected, Workspace


class Guard:
    """Names that sandboxed code itself made are reported once, and then tolerated for as long as
    that gateway lives. Otherwise `git init` in a cell would cost every session its variables."""

    def __init__(self, workspace: Workspace, folder: Path, *, lenient: bool) -> None:
        self._workspace = workspace
        self._file, self._calls = folder / "guard.json", folder / "calls.lock"
        self._lenient = lenient  # A runtime such as gVisor does not show where a mount is from.
        self._about = About()
        self._stamps: list[int] = []
        self._has_git = False
        self._reviewed: tuple[int, int] | None = None

    def is_undisturbed(self) -> bool:
        if not self._about.instance:
            return True  # A stock gateway has no mounts to check.
        if self._stamps != self._mount_stamps():
            return False
        return not self._new_at_the_top()

    def breaches(self, about: About, scanned: list[Protected] | None = None) -> list[str]:
        """Paths that should be protected and are not. The whole tree is read once a gateway."""
        self._about, self._reviewed = about, None
        if not about.instance:
            return []
        self._stamps = self._mount_stamps()
        if about.lost_mounts:
            return list(about.lost_mounts)
        if known := self._recall():
            # Linux keeps a mount when a folder above it is replaced, the workspace itself included.
            if replaced := [p for p, inode in known["inodes"].items() if self._inode(p) != inode]:
                return replaced
            # In this order: a call that made a name is either still open, or has reported it.
            is_the_host_s = self._new_at_the_top() and not is_locked(self._calls)
            return self._new_at_the_top() if is_the_host_s else []
        if scanned is None:
            scanned = self._workspace.protections.scan()
        if not (uncovered := self._uncovered(scanned)):
            self._remember([])
        return uncovered

    @contextmanager
    def open_call(self) -> Iterator[None]:
        """Tell every process that a new name may be this call's work, until it has reported it."""
        descriptor = os.open(self._calls, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # The other side holds it for an instant.
            yield
        finally:
            os.close(descriptor)

    def appeared(self) -> list[str]:
        """After a call: the protected names that have turned up, and that no mount covers."""
        if new := self._about.instance and self._new_at_the_top():
            with suppress(OSError):
                self._remember(new)
        return new or []

    def _new_at_the_top(self) -> list[str]:
        root, config = self._reviewed or (0, 0)
        if root == self._changed(".") and (
            not self._has_git or config == self._changed(".git/config")
        ):
            return []
        times = (self._changed("."), self._changed(".git/config"))
        self._has_git = self._status(".git") is not None
        if new := self._uncovered(self._workspace.protections.scan_top()):
            new = sorted(set(new).difference(self._recall().get("tolerated", ())))
        if not new:
            self._reviewed = times
        return new

    def _uncovered(self, wanted: list[Protected]) -> list[str]:
        mounts = self._about.mounts

        def is_covered(entry: Protected) -> bool:
            path = Path(entry.path)
            if not entry.hidden and mounts.get(entry.path) == "hidden":
                return self._lenient  # Its source was swapped for a symlink as Docker mounted it.
            nearest = next(
                (mounts[str(p)] for p in (path, *path.parents) if str(p) in mounts), None
            )
            return nearest == "hidden" or (nearest == "read_only" and not entry.hidden)

        return [entry.path for entry in wanted if not is_covered(entry)]

    def _mount_stamps(self) -> list[int]:
        # An editor saves by renaming a new file over the old, and that takes the mount away. Its
        # inode would not tell, since numbers are reused; a writable folder's time always changes.
        return [
            self._inode(path) if kind == "writable" else self._changed(path)
            for path, kind in self._about.mounts.items()
        ]

    def _inode(self, path: str) -> int:
        return getattr(self._status(path), "st_ino", 0)

    def _changed(self, path: str) -> int:
        return getattr(self._status(path), "st_ctime_ns", 0)

    def _status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(f"{self._workspace.root}/{path}")
        except OSError:
            return None

    def _recall(self) -> dict[str, Any]:
        """What any process has found out about this gateway."""
        with suppress(OSError, ValueError):
            return dict(json.loads(self._file.read_text()).get(self._about.instance, {}))
        return {}

    def _remember(self, tolerated: list[str]) -> None:
        inodes = {path: self._inode(path) for path in self._about.mounts}
        known = self._recall() or {"inodes": inodes, "tolerated": []}
        known["tolerated"] += tolerated
        replace_file(self._file, json.dumps({self._about.instance: known}).encode())

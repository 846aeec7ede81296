"""Giving paths on the host other versions, through the history, as an undo or an apply does."""

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cellblock.errors import Conflict
from cellblock.workspace.history import Entry
from cellblock.workspace.opener import Parts, explained, shown
from cellblock.workspace.versions import ABSENT, Version, copy_bytes, look, parent_of
from cellblock.workspace.writer import draft_in, give_to_owner, make_folder


class Step(NamedTuple):
    """`found` is what the host had when the step was planned. `content` opens the wanted file."""

    path: Parts
    found: Version
    wanted: Version
    content: Callable[[], BinaryIO | None]


def blocked(root: Path, steps: Iterable[Step]) -> list[Parts]:
    """The paths of the steps that something of the host's is in the way of."""
    planned = {step.path: step for step in steps}

    def kind_afterwards(path: Parts) -> str:
        return (planned[path].wanted if path in planned else look(root, path)).kind

    def is_blocked(step: Step) -> bool:
        if step.wanted == ABSENT:
            return False
        if step.found.kind == "folder" and step.wanted.kind != "folder":
            names = os.listdir(root.joinpath(*step.path))
            return any(kind_afterwards((*step.path, name)) != "absent" for name in names)
        above = (step.path[:depth] for depth in range(1, len(step.path)))
        return step.found == ABSENT and any(
            kind_afterwards(path) not in ("folder", "absent") for path in above
        )

    return [path for path, step in planned.items() if is_blocked(step)]


def carry_out(root: Path, entry: Entry, steps: Iterable[Step]) -> list[Step]:
    """Save what the steps replace, then take them. Returns those that changed something.

    A folder that is to go stays if it still holds files, since those are the host's.
    """
    steps = sorted(steps, key=lambda step: step.path)
    with entry.changing(step.path for step in steps) as batch:
        for step in steps:
            batch.require(step.path)
        for step in steps:
            if step.found.kind == "folder" and step.found.mode & 0o700 != 0o700:
                _set_mode(root, step.path, step.found.mode | 0o700)
        for step in reversed(steps):
            if _needs_removing(step) and _remove(root, step):
                batch.done(step.path)
        for step in steps:
            if step.wanted != ABSENT:
                _make(root, step)
                batch.done(step.path)
        for step in reversed(steps):
            if step.wanted.kind == "folder":
                _set_mode(root, step.path, step.wanted.mode)
                batch.done(step.path)
    return [step for step in steps if step.path in batch.made]


def _needs_removing(step: Step) -> bool:
    is_swap = (step.found.kind == "folder") != (step.wanted.kind == "folder")
    return step.found != ABSENT and (step.wanted == ABSENT or is_swap)


def _remove(root: Path, step: Step) -> bool:
    with explained(shown(step.path)), parent_of(root, step.path) as folder:
        if step.found.kind != "folder":
            _require_unchanged(root, step.path, step.found)
            os.unlink(step.path[-1], dir_fd=folder)
            return True
        try:
            os.rmdir(step.path[-1], dir_fd=folder)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                return False
            raise
        return True


def _make(root: Path, step: Step) -> None:
    name, wanted = step.path[-1], step.wanted
    with explained(shown(step.path)), parent_of(root, step.path, make_folder) as folder:
        if wanted.kind == "folder":
            with suppress(FileExistsError):
                make_folder(folder, name)
            return
        with draft_in(folder) as draft:
            if wanted.target is not None:
                os.symlink(wanted.target, draft, dir_fd=folder)
            else:
                _write(folder, draft, step)
            give_to_owner(folder, draft, like=name)
            _require_unchanged(root, step.path, ABSENT if _needs_removing(step) else step.found)
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _write(folder: int, draft: str, step: Step) -> None:
    source = step.content()
    if source is None:
        raise _just_changed(step.path)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with source, open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
        copy_bytes(source, file, step.wanted.size)
        file.flush()
        os.fchmod(file.fileno(), step.wanted.mode)
        os.utime(file.fileno(), ns=(step.wanted.mtime_ns, step.wanted.mtime_ns))
        if step.found.kind == "file":
            os.fsync(file.fileno())


def _set_mode(root: Path, path: Parts, mode: int) -> None:
    with explained(shown(path)), parent_of(root, (*path, "")) as folder:
        # A set-group-id folder, as teams share them, passes that bit on to the folders made in it.
        os.fchmod(folder, os.fstat(folder).st_mode & 0o7000 | mode)


def _require_unchanged(root: Path, path: Parts, found: Version) -> None:
    if not look(root, path).is_same(found):
        raise _just_changed(path)


def _just_changed(path: Parts) -> Conflict:
    return Conflict(f"Another program has just changed {shown(path)}, so the rest was not done.")

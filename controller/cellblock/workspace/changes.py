"""What the owner can do with changes: list them, see them, undo them, apply and discard them."""

import io
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

from cellblock.errors import Conflict, InvalidRequest, NotFound, Refused
from cellblock.models.files import (
    MAX_CHANGES,
    ApplyRequest,
    Changed,
    Diff,
    DiffRequest,
    FileHistory,
    HeldPaths,
    HistoryRequest,
    UndoRequest,
)
from cellblock.workspace.history_database import MAX_INLINE_BYTES
from cellblock.workspace.opener import Parts, shown, within
from cellblock.workspace.rules import Rule
from cellblock.workspace.saved_changes import Row, SavedChanges
from cellblock.workspace.steps import Step, blocked, carry_out
from cellblock.workspace.unified import unified
from cellblock.workspace.versions import ABSENT, Version, change_of
from cellblock.workspace.workspace import Workspace

Chooser = Callable[[Parts], bool]
Content = Callable[[], BinaryIO | None]
# A path, what it was and what it became, and how to open each.
Pair = tuple[Parts, Version, Content, Version, Content]


class Changes:
    """It works on the host alone, and every method blocks.

    An undo or an apply checks all of its paths before it changes any, and is itself an entry in the
    history. The sandbox learns of it as it does of any other edit on the host.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._root, self._rules = workspace.root, workspace.rules
        self._history, self._held = workspace.history, workspace.held
        self._without_alias = workspace.without_alias
        self._saved = SavedChanges(workspace.history)

    def history(self, request: HistoryRequest) -> FileHistory:
        """The entries that are asked for, once those that are too old have been dropped."""
        with self._history.lock():
            self._history.expire()
            entries = self._saved.entries(request.limit, request.before)
            return FileHistory(entries=entries, held=len(_innermost(self._held.paths())))

    def diff(self, request: DiffRequest, max_bytes: int) -> Diff:
        """Unified text of at most `max_bytes`, of entries in the history or of what is held."""
        if request.held and request.since is not None:
            raise InvalidRequest("Give since or held, not both: held changes are in no entry yet.")
        self._rules.refresh()
        is_chosen = self._chooser([request.path] if request.path else None)
        with self._history.lock():
            diff = Diff(text="", changes=[], total=0, revision=self._held.revision())
            text, is_full = io.BytesIO(), False
            pairs = (
                self._held_pairs() if request.held else self._saved_pairs(request.since, is_chosen)
            )
            for pair in pairs:
                path, old, _, new, _ = pair
                if not is_chosen(path) or old.is_same(new):
                    continue
                diff.total += 1
                if diff.total <= MAX_CHANGES:
                    diff.changes.append(change_of(path, old, new, held=request.held))
                # Git's own data would drown the rest. An owner who applies must see everything.
                is_dull = ".git" in path and not request.held
                is_plain_folder = {old.kind, new.kind} == {"folder", "absent"}
                if not (is_full or is_dull or is_plain_folder):
                    is_full = not _write_while_it_fits(text, self._lines(pair), max_bytes)
        diff.text, diff.truncated = text.getvalue().decode(), is_full
        if is_full:
            diff.text += (
                f"[The diff is cut here. It covers {diff.total} paths; ask for one path.]\n"
            )
        return diff

    def undo(self, request: UndoRequest) -> Changed:
        """Put back what some entries changed, but nothing that the host has changed since."""
        self._rules.refresh()
        is_chosen = self._chooser(request.paths)
        with self._history.lock():
            first, last, what = self._entries_to_undo(request.to, is_chosen)
            steps, refused, covered = [], {}, []
            for rows in self._saved.by_path(first, last):
                path = rows[0].path
                if not is_chosen(path):
                    continue
                covered.append(path)
                now = self._saved.on_host(path)
                # The host's own commits may have come to need an object that code added.
                is_new_object = path[:2] == (".git", "objects") and rows[0].old == ABSENT
                if is_new_object or self._is_back(rows[0], now):
                    continue
                if fault := self._why_not_undone(rows, now, request.refuse_review):
                    refused[path] = fault
                else:
                    content = partial(self._saved.open_old, rows[0])
                    steps.append(Step(path, now._replace(data=None), rows[0].old, content))
            if request.paths and not covered:
                raise NotFound(f"Nothing was undone: {what} changed none of those paths.")
            refused |= dict.fromkeys(blocked(self._root, steps), "changed on the host since")
            if refused and not request.skip_changed:
                raise Conflict(
                    f"Nothing was undone, because of {_with_reasons(refused)}. To undo the rest "
                    "and leave those as they are, give undo skip_changed (--skip-changed)."
                )
            entry = self._history.entry("undo", summary=what)
            done = carry_out(self._root, entry, (s for s in steps if s.path not in refused))
            self._history.mark_undone(covered, first, last, revive=request.to is not None)
            held = len(_innermost(self._held.paths()))
        text = f"Undid {what}: {_counted(done)}."
        if refused:
            text += f" Left as they are: {_with_reasons(refused)}."
        if held:
            text += f" Held changes stay as they are: {held}."
        return _changed(text, done, skipped=refused)

    def apply(self, request: ApplyRequest, announce: Callable[..., None]) -> Changed:
        """`announce` is given the `paths` first, and may raise to stop it. So too in `discard`."""
        self._rules.refresh()
        with self._history.lock():
            paths = self._held_among(request.paths, with_folders_above=True)
            steps, refused = [], {}
            for path in paths:
                change = self._held.get(path)
                assert change is not None
                now, wanted = self._saved.on_host(path), change.version or ABSENT
                if request.if_revision is not None and change.serial > request.if_revision:
                    refused[path] = f"changed in the sandbox since revision {request.if_revision}"
                elif self._rules.of(path, wanted.kind == "folder") > Rule.REVIEW:
                    refused[path] = "protected"
                elif now.is_same(wanted):
                    continue
                elif not now.is_same(change.base):
                    refused[path] = "changed on the host since it was held"
                else:
                    wanted = wanted._replace(data=None, mtime_ns=time.time_ns())
                    content = partial(self._held.open, path)
                    steps.append(Step(path, now._replace(data=None), wanted, content))
            refused |= dict.fromkeys(blocked(self._root, steps), "something is in its way")
            if refused:
                raise Conflict(
                    f"Nothing was applied, because of {_with_reasons(refused)}. Look at the diff "
                    "again, and discard those or apply the other paths."
                )
            announce(paths=[shown(path) for path in paths])
            entry = self._history.entry("apply", summary=_named(_innermost(paths)))
            done = carry_out(self._root, entry, steps)
            self._release(paths)
        return _changed(f"Applied {_counted(done)}." if paths else "Nothing is held.", done)

    def discard(self, request: HeldPaths, announce: Callable[..., None]) -> Changed:
        """Drop held changes. `announce` hears their paths first, and may prevent it by raising."""
        with self._history.lock():
            held = self._held.paths()
            paths = self._held_among(request.paths, with_folders_above=False)
            announce(paths=[shown(path) for path in paths])
            self._release(paths)
        dropped = [Step(p, held[p].base, held[p].version or ABSENT, lambda: None) for p in paths]
        return _changed(f"Discarded {_counted(dropped)}." if paths else "Nothing is held.", dropped)

    def open_saved(self, entry: int, path: str) -> tuple[BinaryIO, int]:
        """A file that starts with the version that an entry saved, and that version's size."""
        self._rules.refresh()
        parts = self._parts(path)
        with self._history.lock():
            version, source = self._saved.saved_by(entry, parts)
        is_hidden = self._is_hidden(parts, source.read(self._rules.sniff_bytes(parts)))
        source.seek(0)
        return source, 0 if is_hidden else version.size

    def _entries_to_undo(self, to: int | None, is_chosen: Chooser) -> tuple[int, int, str]:
        """The first and the last of them, and what to call them."""
        if to is not None:
            newest = self._history.newest_id()
            self._saved.require_all_after(to, newest)
            return to + 1, newest, f"all after entry {to}"
        entry = self._saved.newest(is_chosen, standing=True)
        if entry is None:
            raise NotFound("There is nothing to undo: no such change in the history still stands.")
        return entry, entry, f"entry {entry}, {self._saved.entry(entry).label()}"

    def _is_back(self, first: Row, now: Version) -> bool:
        return now.is_same(self._saved.old(first))

    def _why_not_undone(self, rows: list[Row], now: Version, refuse_review: bool) -> str | None:
        rule = self._rules.of(rows[0].path, "folder" in (rows[0].old.kind, now.kind))
        if rule > Rule.REVIEW:
            return "protected"
        if rule is Rule.REVIEW and refuse_review:
            return "needs the owner's review"
        is_unbroken = all(map(self._saved.follows, rows, rows[1:]))
        if not is_unbroken or not now.is_same(self._saved.new(rows[-1])):
            return "changed on the host since"
        return None

    def _held_among(self, chosen: Sequence[str] | None, with_folders_above: bool) -> list[Parts]:
        held = self._held.paths()
        for name in chosen or ():
            if not any(map(self._chooser([name]), held)):
                raise NotFound(f"No change to {name} is held. Nothing was done.")
        paths = set(filter(self._chooser(chosen), held))
        if with_folders_above:
            above = {path[:depth] for path in paths for depth in range(1, len(path))}
            paths |= {path for path in above & held.keys() if held[path].version is not None}
        return sorted(paths)

    def _release(self, paths: list[Parts]) -> None:
        self._held.drop(*paths)
        self._held.announce()

    def _saved_pairs(self, since: int | None, is_chosen: Chooser) -> Iterator[Pair]:
        saved, last = self._saved, self._history.newest_id()
        if since is not None:
            saved.require_all_after(since, last)
            first = since + 1
        else:
            first = last = saved.newest(is_chosen) or 0
        for rows in saved.by_path(first, last):
            open_old, open_new = partial(saved.open_old, rows[0]), partial(saved.open_new, rows[-1])
            yield rows[0].path, saved.old(rows[0]), open_old, saved.new(rows[-1]), open_new

    def _held_pairs(self) -> Iterator[Pair]:
        for path in self._held.paths():
            change = self._held.get(path)
            assert change is not None
            new = change.version or ABSENT
            yield path, change.base, lambda: None, new, partial(self._held.open, path)

    def _lines(self, pair: Pair) -> Iterator[str]:
        path, old, open_old, new, open_new = pair
        old, new = _with_content(old, open_old), _with_content(new, open_new)
        if any(self._is_hidden(path, version.data or b"") for version in (old, new)):
            old, new = old._replace(data=None), new._replace(data=None)
        return unified(shown(path), old, new)

    def _is_hidden(self, path: Parts, content: bytes) -> bool:
        head = content[: self._rules.sniff_bytes(path)]
        return self._rules.of(path) is Rule.HIDDEN or self._rules.is_secret(path, head)

    def _chooser(self, names: Sequence[str] | None) -> Chooser:
        """Whether a path is one of these, or in one. With None, every path is."""
        if names is None:
            return lambda _: True
        chosen = {shown(self._parts(name)) for name in names}
        return lambda path: any(shown(path[:depth]) in chosen for depth in range(len(path) + 1))

    def _parts(self, name: str) -> Parts:
        """A path as the history has it. It may be gone, so no symlink is followed."""
        inside = within(self._root, self._without_alias(name))
        path = os.path.normpath(name if inside is None else inside)
        if path.split("/")[0] in ("", ".."):
            raise Refused(f"{name} leads outside the workspace. Use a path inside it.")
        return () if path == "." else tuple(path.split("/"))


def _with_content(version: Version, content: Content) -> Version:
    if version.kind != "file" or version.data is not None or version.size > MAX_INLINE_BYTES:
        return version
    if (file := content()) is None:
        return version
    with file:
        return version._replace(data=file.read(version.size))


def _write_while_it_fits(text: BinaryIO, lines: Iterable[str], max_bytes: int) -> bool:
    for line in map(str.encode, lines):
        if text.tell() + len(line) > max_bytes:
            return False
        text.write(line)
    return True


def _changed(text: str, steps: Sequence[Step], skipped: Iterable[Parts] = ()) -> Changed:
    return Changed(
        text=text,
        changes=[change_of(step.path, step.found, step.wanted) for step in steps[:MAX_CHANGES]],
        total=len(steps),
        skipped=[shown(path) for path in skipped][:MAX_CHANGES],
    )


def _counted(steps: Sequence[Step]) -> str:
    if not steps:
        return "no file differed"
    paths = _innermost([step.path for step in steps])
    return f"{len(paths)} change{'s' if len(paths) > 1 else ''}, to {_named(paths)}"


def _innermost(paths: Collection[Parts]) -> list[Parts]:
    """A folder goes without saying when something in it is named."""
    return sorted(set(paths) - {path[:-1] for path in paths})


def _named(paths: Sequence[Parts]) -> str:
    return _first_few([shown(path) for path in paths[:5]], len(paths))


def _with_reasons(faults: dict[Parts, str]) -> str:
    first = sorted(faults)[:5]
    return _first_few([f"{shown(path)} ({faults[path]})" for path in first], len(faults))


def _first_few(texts: list[str], total: int) -> str:
    return ", ".join(texts) + (f" and {total - len(texts)} more" if total > len(texts) else "")

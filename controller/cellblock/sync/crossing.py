"""Carries out one plan. Whatever fails is left as it was, and comes up again in a later pass."""

import errno
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import BinaryIO

from cellblock.injected.volume.editor import Changed, is_race
from cellblock.injected.volume.listing import (
    FILE,
    FOLDER,
    LINK,
    OTHER,
    Entry,
    is_file,
    is_folder,
    parent_of,
)
from cellblock.models.files import ChangeKind
from cellblock.sync.fates import Fate, mode_in_volume, mode_on_host
from cellblock.sync.host import CAN_FLUSH_ALL, parts_of, require_room
from cellblock.sync.record import NEVER_SEEN, UNKNOWN, Agreed
from cellblock.sync.report import Report, amount
from cellblock.sync.survey import Survey
from cellblock.workspace import Workspace, history
from cellblock.workspace.held import Draft, HeldChange
from cellblock.workspace.rules import Rule

logger = logging.getLogger(__name__)

BATCH = 500
MANY_FILES = 50
PROGRESS_SECONDS = 2
STAND_IN = Entry(FILE, mode=0o444)

NO_ROOM_IN_HISTORY = "the history has no room for what it replaces"
UNSAFE_LINK = "the symlink leads outside the workspace, or to a protected path"


class Crossing:
    """`unfinished` ends up with the paths that are still to do, each with its error."""

    def __init__(
        self, survey: Survey, workspace: Workspace, entry: history.Entry, report: Report, umask: int
    ) -> None:
        self.unfinished: dict[str, OSError] = {}
        self.has_touched_held = False
        self._survey, self._workspace, self._entry = survey, workspace, entry
        self._report, self._umask = report, umask
        self._host, self._volume = survey.host, survey.volume
        self._on_host, self._in_volume = survey.on_host, survey.in_volume
        self._agreed: dict[str, Agreed] = {}
        self._to_hold: dict[str, str] = {}

    def carry_out(self, fates: dict[str, Fate]) -> None:
        """Do for each path what its fate says, and record what the two sides now agree on."""
        having: dict[Fate, list[str]] = {fate: [] for fate in Fate}
        for path in sorted(fates):
            having[fates[path]].append(path)
        try:
            for path in having[Fate.IGNORE]:
                if path in self._survey.record.agreed:
                    self._agreed[path] = NEVER_SEEN
            for path in (*having[Fate.AGREE], *having[Fate.STAY]):
                self._agree(path)
            self._report.stayed.update(
                path for path in having[Fate.STAY] if path in self._in_volume
            )
            self._to_hold = dict.fromkeys(having[Fate.HOLD], "review")
            self._fetch(having[Fate.FETCH])
            self._hold()
            saved = [path for path in having[Fate.CONFLICT] if self._save_conflict(path)]
            self._send(sorted([*having[Fate.SEND], *having[Fate.UNDO], *saved]))
            self._report.conflicts.update(set(saved) - self.unfinished.keys())
            self._report.undone.update(set(having[Fate.UNDO]) - self.unfinished.keys())
        finally:
            self._host.tree.release()
            self._record()

    def show_held(self, held: Mapping[str, HeldChange]) -> None:
        """Give the volume held changes that it lacks: a new volume, or ones made on the host."""
        deleted = sorted((path for path in held if held[path].version is None), reverse=True)
        for path in (*deleted, *sorted(held.keys() - deleted)):
            with self._attempt(path):
                self._show(path, held[path])
                self._agreed[path] = self._present(path)._replace(held=held[path].serial)
        self._record()

    # To the host.

    def _fetch(self, paths: list[str]) -> None:
        removed: list[str] = []
        folders: list[str] = []
        others: list[str] = []
        for path in paths:
            old, new = self._on_host.get(path), self._crossing(self._in_volume.get(path))
            if new and new.kind == LINK and not self._is_safe(path, new.target):
                self._to_hold[path] = UNSAFE_LINK
                continue
            if old and (new is None or is_folder(old) != is_folder(new)):
                removed.append(path)
            if new:
                (folders if new.kind == FOLDER else others).append(path)
        # A repository's refs must not name objects that it does not have yet.
        others.sort(key=lambda path: "/objects/" not in path)
        for batch in _batches(removed[::-1]):
            self._change_host(batch, dict.fromkeys(batch), removing=True)
        for batch in _batches(folders):
            self._change_host(self._still_to_do(batch), {}, removing=False)
        for batch in _batches(others):
            self._fetch_files(self._still_to_do(batch))

    def _is_safe(self, path: str, target: str) -> bool:
        is_the_hosts_own = self._survey.situation(path).same_content
        return is_the_hosts_own or self._workspace.rules.link_is_safe(parts_of(path), target)

    def _still_to_do(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if path not in self.unfinished and path not in self._to_hold]

    def _fetch_files(self, paths: list[str]) -> None:
        wanted = []
        for path in paths:
            new = self._in_volume[path]
            with self._attempt(path):
                self._host.require(path, self._on_host.get(path))
                if new.kind == FILE:
                    start = self._kept_on_host(path) or 0
                    require_room(self._host.tree.folder(parent_of(path)), new.size - start)
                    wanted.append((path, new, start))
        drafts: dict[str, tuple[str, Entry] | None] = {}
        try:
            flush_each = len(wanted) < MANY_FILES or not CAN_FLUSH_ALL
            if wanted:
                self._volume.ask_files(wanted)
            for path, new, start in wanted:
                with self._attempt(path):
                    drafts[path] = self._receive_draft(path, new, start, flush_each)
            if not flush_each:
                self._host.flush_all()
            self._change_host(self._still_to_do(paths), drafts, removing=False)
        finally:
            for draft in filter(None, drafts.values()):
                self._host.discard(draft[0])

    def _kept_on_host(self, path: str) -> int | None:
        """The bytes of the host's file that stay, if it is to be changed in place."""
        old, common = self._on_host.get(path), self._survey.common_bytes.get(path)
        is_kept = old is not None and common == old.size and self._host.can_extend(path)
        return common if is_kept else None

    def _receive_draft(self, path: str, new: Entry, start: int, flush: bool) -> tuple[str, Entry]:
        """The draft's path and its entry. It holds what follows `start`."""
        try:
            draft, descriptor = self._host.draft_file(path)
        except OSError:
            self._volume.receive(None, new.size - start)
            raise
        try:
            self._volume.receive(descriptor, new.size - start)
            if is_file(self._on_host.get(path)):
                self._host.take_over(descriptor, path)
            else:
                self._host.adopt(descriptor)
            written = self._host.finish_file(descriptor, self._mode_on_host(path), new.modified)
            if flush:
                self._host.flush(descriptor)
        except BaseException:
            self._host.discard(draft)
            raise
        finally:
            os.close(descriptor)
        return draft, written

    def _mode_on_host(self, path: str) -> int:
        old, new = self._on_host.get(path), self._in_volume[path]
        before = None
        if old and old.kind == new.kind:
            before = old.mode, mode_in_volume(old.mode, is_folder(old))
        return mode_on_host(new.mode, is_folder(new), self._umask, before)

    def _change_host(
        self, paths: list[str], drafts: dict[str, tuple[str, Entry] | None], removing: bool
    ) -> None:
        if not paths:
            return
        in_place = {
            parts_of(path)
            for path, draft in drafts.items()
            if draft and self._is_tail(path, draft[1])
        }
        with self._entry.changing(map(parts_of, paths), in_place) as batch:
            for path in paths:
                old = self._on_host.get(path)
                if not batch.covers(parts_of(path)):
                    self._to_hold[path] = NO_ROOM_IN_HISTORY
                    continue
                with self._attempt(path):
                    if removing:
                        assert old
                        self._host.remove(path, old)
                    else:
                        self._put_on_host(path, drafts.get(path), parts_of(path) in in_place)
                    batch.done(parts_of(path))
                    self._note_crossed(path, old)
            self._host.flush_names(paths)
        self._record()

    def _is_tail(self, path: str, draft: Entry) -> bool:
        old = self._on_host.get(path)
        is_shorter = draft.size < self._in_volume[path].size
        return is_shorter or (old is not None and self._kept_on_host(path) == 0)

    def _put_on_host(self, path: str, draft: tuple[str, Entry] | None, in_place: bool) -> None:
        host, old, new = self._host, self._on_host.get(path), self._in_volume[path]
        if new.kind == FOLDER:
            host.make_folder(path, old, self._mode_on_host(path))
        elif draft is None:
            link = host.draft_link(path, new.target)
            try:
                host.adopt_link(link)
                host.install(path, old, link, Entry(LINK, target=new.target))
            finally:
                host.discard(link)
        elif in_place:
            assert old
            tail = host.open(*draft)
            try:
                host.extend(path, old, tail, draft[1].mode, new.modified)
            finally:
                os.close(tail)
        else:
            host.install(path, old, *draft)

    def _note_crossed(self, path: str, old: Entry | None) -> None:
        new = self._on_host.get(path)
        if new is None and self._crossing(self._in_volume.get(path)):
            self._agreed[path] = NEVER_SEEN  # It has made way for another kind of thing.
        else:
            self._agree(path)
        is_only_touched = old and new and old.mode == new.mode
        if not (is_only_touched and self._survey.situation(path).same_content):
            self._report.add_crossed(path, _kind_of_change(old, new))

    # To the host's stores.

    def _hold(self) -> None:
        for path, reason in sorted(self._to_hold.items()):
            new = self._crossing(self._in_volume.get(path))
            with self._attempt(path), self._content(path) as file:
                draft = None
                if new and new.kind == LINK:
                    draft = Draft("symlink", target=new.target)
                elif new and new.kind == FILE:
                    draft = Draft("file", self._mode_on_host(path), file)
                elif new:
                    draft = Draft("folder", self._mode_on_host(path))
                self.has_touched_held = True
                if not self._workspace.held.put(parts_of(path), draft, reason):
                    raise OSError(errno.ENOSPC, "cellblock's home has no room for it")
                change = self._workspace.held.get(parts_of(path))
                assert change
                self._agreed[path] = self._present(path)._replace(held=change.serial)
                self._report.held[path] = _kind_of_change(self._on_host.get(path), new)

    def _save_conflict(self, path: str) -> bool:
        entry = self._crossing(self._in_volume.get(path))
        if entry is None or entry.kind == FOLDER:
            return True
        with self._attempt(path):
            if entry.size > self._workspace.history.max_bytes:
                raise OSError(errno.EFBIG, "both sides changed it, and the history cannot hold it")
            with self._content(path) as file:
                if not self._entry.keep_conflict(parts_of(path), file, entry.mode or 0o644):
                    raise OSError(errno.ENOSPC, "both sides changed it, and the history is full")
            return True
        return False

    @contextmanager
    def _content(self, path: str) -> Iterator[BinaryIO]:
        """The sandbox's version. That of a symlink is its target."""
        entry = self._in_volume.get(path)
        if entry is None or entry.kind != FILE:
            yield BytesIO(os.fsencode(entry.target if entry else ""))
            return
        with tempfile.TemporaryFile(dir=self._survey.record.path.parent) as file:
            require_room(file.fileno(), 2 * entry.size)
            self._volume.ask_files([(path, entry, 0)])
            self._volume.receive(file.fileno(), entry.size)
            yield file

    # To the volume.

    def _send(self, paths: list[str]) -> None:
        removed, put = [], []
        for path in paths:
            old, new = self._in_volume.get(path), self._crossing(self._on_host.get(path))
            if old and (new is None or is_folder(old) != is_folder(new)):
                removed.append(path)
            if new:
                put.append(path)
            elif not old:
                self._agree(path)
        for batch in _batches(removed[::-1]):
            self._volume.begin_edits()
            for path in batch:
                self._volume.edit(path, None)
            for path in self._end_edits(batch):
                if self._crossing(self._on_host.get(path)):
                    self._agreed[path] = NEVER_SEEN
                else:
                    self._agree(path)
            self._record()
        progress = _Progress(sum(self._on_host[path].size for path in put))
        for batch in _batches(put):
            self._send_batch(self._still_to_do(batch), progress)

    def _send_batch(self, paths: list[str], progress: "_Progress") -> None:
        # After a kill, a stand-in that was not recorded must not pass for a file that code emptied.
        for path in paths:
            agreed = self._survey.agreed(path)
            if agreed.host and not agreed.hidden_by and self._survey.rule(path) is Rule.HIDDEN:
                self._agreed[path] = agreed._replace(host=UNKNOWN)
        self._record()
        hidden_by = {}
        self._volume.begin_edits()
        for path in paths:
            try:
                hidden_by[path] = self._send_one(path, self._on_host[path], progress)
            except OSError as error:
                self._fail_to_send(path, error)
        for path in self._end_edits(list(hidden_by)):
            self._agreed[path] = Agreed(self._on_host[path], self._in_volume[path], hidden_by[path])
        self._record()

    def _send_one(self, path: str, entry: Entry, progress: "_Progress") -> str:
        """Returns what hides it, if anything does."""
        hidden_by = "name" if self._survey.rule(path) is Rule.HIDDEN else ""
        if entry.kind == FOLDER:
            self._volume.edit(path, entry._replace(mode=mode_in_volume(entry.mode, is_folder=True)))
        elif hidden_by:
            self._send_stand_in(path)
        elif entry.kind == LINK:
            self._volume.edit(path, entry)
        elif not self._send_file(path, entry, progress):
            self._send_stand_in(path)
            return "content"
        return hidden_by

    def _send_file(self, path: str, entry: Entry, progress: "_Progress") -> bool:
        """False if it must not be seen: it holds a secret, or this user may not read it."""
        rules = self._workspace.rules
        try:
            source = self._host.open(path, entry)
        except PermissionError:
            return False
        try:
            # The bytes that are judged are the very ones that are sent.
            head_size = min(entry.size, rules.sniff_bytes(parts_of(path)))
            head = os.pread(source, head_size, 0)
            if rules.is_secret(parts_of(path), head):
                return False
            if len(head) < head_size:
                raise Changed
            old, kept = self._in_volume.get(path), self._survey.common_bytes.get(path)
            if old is None or old.size != kept:
                kept = None
            if entry.size - (kept or 0) > self._volume.free_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            mode = mode_in_volume(entry.mode, is_folder=False)
            self._volume.edit(path, Entry(FILE, mode, entry.size, entry.modified), kept)
            is_intact = partial(self._host.is_intact, path, source, entry)
            self._volume.wire.write_file(
                source, kept or 0, entry.size, is_intact, head, progress.add
            )
        finally:
            os.close(source)
        return True

    def _send_stand_in(self, path: str) -> None:
        self._volume.edit(path, STAND_IN._replace(modified=self._on_host[path].modified))
        self._volume.wire.write_file(None, 0, 0, lambda: True)

    def _show(self, path: str, change: HeldChange) -> None:
        version, old = change.version, self._in_volume.get(path)
        if old and (version is None or is_folder(old) != (version.kind == FOLDER)):
            self._edit_now(path, None)
        if version is None:
            return
        parts = parts_of(path)
        for folder in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            if folder not in self._in_volume:
                self._edit_now(folder, Entry(FOLDER, 0o755))
        if version.kind == LINK:
            self._edit_now(path, Entry(LINK, target=version.target or ""))
        elif version.kind == FOLDER:
            self._edit_now(path, Entry(FOLDER, mode_in_volume(version.mode, is_folder=True)))
        else:
            mode = mode_in_volume(version.mode, is_folder=False)
            with self._workspace.held.open(parts) as file:
                self._edit_now(path, Entry(FILE, mode, version.size, time.time_ns()), file)

    def _edit_now(self, path: str, new: Entry | None, content: BinaryIO | None = None) -> None:
        self._volume.begin_edits()
        self._volume.edit(path, new)
        if new and isinstance(content, BytesIO):
            self._volume.wire.write_file(None, 0, new.size, lambda: True, content.getvalue())
        elif new and content:
            self._volume.wire.write_file(content.fileno(), 0, new.size, lambda: True)
        (error,) = self._volume.end_edits([path])
        if error:
            raise error

    def _end_edits(self, paths: list[str]) -> Iterator[str]:
        """The paths whose edits were made."""
        for path, error in zip(paths, self._volume.end_edits(paths), strict=True):
            if error:
                self._fail_to_send(path, error)
            else:
                yield path

    def _fail_to_send(self, path: str, error: OSError) -> None:
        self.unfinished[path] = error
        if not is_race(error):
            self._report.not_sent[path] = str(error.strerror)

    # Keeping track.

    @contextmanager
    def _attempt(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.unfinished[path] = error
            if not is_race(error):
                self._report.not_saved[path] = str(error.strerror)

    def _crossing(self, entry: Entry | None) -> Entry | None:
        return None if entry is None or entry.kind == OTHER else entry

    def _present(self, path: str) -> Agreed:
        host = self._on_host.get(path)
        is_hidden = host is not None and self._survey.rule(path) is Rule.HIDDEN
        return Agreed(host, self._in_volume.get(path), "name" if is_hidden else "")

    def _agree(self, path: str) -> None:
        self._agreed[path] = self._present(path)

    def _record(self) -> None:
        agreed, self._agreed = self._agreed, {}
        if not agreed:
            return
        held = self._survey.held
        outdated = [
            parts_of(path)
            for path in held.keys() & agreed.keys()
            if agreed[path].held is None and self._survey.agreed(path).held == held[path].serial
        ]
        if outdated:
            self.has_touched_held = True
            self._workspace.held.drop(*outdated)
        self._survey.record.update(agreed)


class _Progress:
    """Says nothing unless a copy takes a while."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._next = total, 0, time.monotonic() + PROGRESS_SECONDS

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + PROGRESS_SECONDS
            logger.info("copying the workspace: %s of %s", amount(self._done), amount(self._total))


def _batches(paths: list[str]) -> Iterator[list[str]]:
    return (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))


def _kind_of_change(old: Entry | None, new: Entry | None) -> ChangeKind:
    if new is None:
        return "deleted"
    return "modified" if old else "created"

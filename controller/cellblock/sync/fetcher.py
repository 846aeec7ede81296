"""Takes the sandbox's versions to the host: to its folder, its held changes or its history."""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import BinaryIO

from cellblock.injected.volume.listing import (
    FILE,
    FOLDER,
    LINK,
    Entry,
    is_file,
    is_folder,
    parent_of,
)
from cellblock.models.files import ChangeKind
from cellblock.sync.fates import mode_in_volume, mode_on_host
from cellblock.sync.host import CAN_FLUSH_ALL, parts_of, require_room
from cellblock.sync.ledger import Ledger, batches, crossable
from cellblock.sync.record import NEVER_SEEN
from cellblock.sync.survey import Survey
from cellblock.workspace import Workspace, history
from cellblock.workspace.held import Draft

MANY_FILES = 50
NO_ROOM_IN_HISTORY = "the history has no room for what it replaces"
UNSAFE_LINK = "the symlink leads outside the workspace, or to a protected path"


class Fetcher:
    """Nothing on the host changes until the history covers it, and unless it is as expected."""

    def __init__(
        self, survey: Survey, ledger: Ledger, workspace: Workspace, entry: history.Entry, umask: int
    ) -> None:
        self._survey, self._ledger, self._workspace = survey, ledger, workspace
        self._entry, self._umask = entry, umask
        self._host, self._volume = survey.host, survey.volume
        self._on_host, self._in_volume = survey.on_host, survey.in_volume
        self._to_hold: dict[str, str] = {}

    def fetch(self, paths: list[str]) -> None:
        """Give the host the sandbox's versions. What may not go there is left to `hold`."""
        removed: list[str] = []
        folders: list[str] = []
        others: list[str] = []
        for path in paths:
            old, new = self._on_host.get(path), crossable(self._in_volume.get(path))
            if new and new.kind == LINK and not self._is_safe(path, new.target):
                self._to_hold[path] = UNSAFE_LINK
                continue
            if old and (new is None or is_folder(old) != is_folder(new)):
                removed.append(path)
            if new:
                (folders if new.kind == FOLDER else others).append(path)
        # A repository's refs must not name objects that it does not have yet.
        others.sort(key=lambda path: "/objects/" not in path)
        for batch in batches(removed[::-1]):
            self._change_host(batch, dict.fromkeys(batch), removing=True)
        for batch in batches(folders):
            self._change_host(self._still_to_do(batch), {}, removing=False)
        for batch in batches(others):
            self._fetch_files(self._still_to_do(batch))

    def _is_safe(self, path: str, target: str) -> bool:
        is_the_hosts_own = self._survey.situation(path).same_content
        return is_the_hosts_own or self._workspace.rules.link_is_safe(parts_of(path), target)

    def _still_to_do(self, paths: Iterable[str]) -> list[str]:
        return [
            path
            for path in paths
            if path not in self._ledger.unfinished and path not in self._to_hold
        ]

    def _fetch_files(self, paths: list[str]) -> None:
        wanted = []
        for path in paths:
            new = self._in_volume[path]
            with self._ledger.saving(path):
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
                with self._ledger.saving(path):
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
            # The history went by path. A folder that has been moved since is not what it saved.
            self._host.tree.release()
            for path in paths:
                old = self._on_host.get(path)
                if not batch.covers(parts_of(path)):
                    self._to_hold[path] = NO_ROOM_IN_HISTORY
                    continue
                with self._ledger.saving(path):
                    if removing:
                        assert old
                        self._host.remove(path, old)
                    else:
                        self._put_on_host(path, drafts.get(path), parts_of(path) in in_place)
                    batch.done(parts_of(path))
                    self._note_crossed(path, old)
            self._host.flush_names(paths)
        self._ledger.record()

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
        if new is None and crossable(self._in_volume.get(path)):
            self._ledger.agreed[path] = NEVER_SEEN  # It has made way for another kind of thing.
        else:
            self._ledger.agree(path)
        is_only_touched = old and new and old.mode == new.mode
        if not (is_only_touched and self._survey.situation(path).same_content):
            self._ledger.report.add_crossed(path, _kind_of_change(old, new))

    def hold(self, paths: list[str]) -> None:
        """Put these by for review, and with them what `fetch` has left."""
        reasons = dict.fromkeys(paths, "review") | self._to_hold
        for path, reason in sorted(reasons.items()):
            new = crossable(self._in_volume.get(path))
            with self._ledger.saving(path), self._content(path) as file:
                draft = None
                if new and new.kind == LINK:
                    draft = Draft("symlink", target=new.target)
                elif new and new.kind == FILE:
                    draft = Draft("file", self._mode_on_host(path), file)
                elif new:
                    draft = Draft("folder", self._mode_on_host(path))
                self._ledger.has_touched_held = True
                if not self._workspace.held.put(parts_of(path), draft, reason):
                    raise OSError(errno.ENOSPC, "cellblock's home has no room for it")
                change = self._workspace.held.get(parts_of(path))
                assert change
                self._ledger.agreed[path] = self._ledger.present(path)._replace(held=change.serial)
                self._ledger.report.held[path] = _kind_of_change(self._on_host.get(path), new)

    def save_conflict(self, path: str) -> bool:
        """Put the sandbox's version in the history. Only then may it be replaced."""
        entry = crossable(self._in_volume.get(path))
        if entry is None or entry.kind == FOLDER:
            return True
        with self._ledger.saving(path):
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


def _kind_of_change(old: Entry | None, new: Entry | None) -> ChangeKind:
    if new is None:
        return "deleted"
    return "modified" if old else "created"

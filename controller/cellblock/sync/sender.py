"""Takes the host's versions to the volume."""

import errno
import logging
import os
import time
from collections.abc import Iterator, Mapping
from functools import partial
from io import BytesIO
from typing import BinaryIO

from cellblock.injected.volume.editor import Changed
from cellblock.injected.volume.listing import (
    FILE,
    FOLDER,
    LINK,
    Entry,
    is_folder,
)
from cellblock.sync.fates import mode_in_volume
from cellblock.sync.host import parts_of
from cellblock.sync.ledger import Ledger, batches, crossable
from cellblock.sync.record import NEVER_SEEN, UNKNOWN, Agreed
from cellblock.sync.report import amount
from cellblock.sync.survey import Survey
from cellblock.workspace import Workspace
from cellblock.workspace.held import HeldChange
from cellblock.workspace.rules import Rule

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 2
STAND_IN = Entry(FILE, mode=0o444)


class _Progress:
    """Says nothing unless a copy takes a while."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._next = total, 0, time.monotonic() + PROGRESS_SECONDS

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + PROGRESS_SECONDS
            logger.info("copying the workspace: %s of %s", amount(self._done), amount(self._total))


class Sender:
    """What is hidden, by its name or by what it holds, goes as an empty stand-in."""

    def __init__(self, survey: Survey, ledger: Ledger, workspace: Workspace) -> None:
        self._survey, self._ledger, self._workspace = survey, ledger, workspace
        self._host, self._volume = survey.host, survey.volume
        self._on_host, self._in_volume = survey.on_host, survey.in_volume

    def send(self, paths: list[str]) -> None:
        """Make the volume like the host at these paths, which are sorted."""
        removed, put = [], []
        for path in paths:
            old, new = self._in_volume.get(path), crossable(self._on_host.get(path))
            if old and (new is None or is_folder(old) != is_folder(new)):
                removed.append(path)
            if new:
                put.append(path)
            elif not old:
                self._ledger.agree(path)
        for batch in batches(removed[::-1]):
            self._volume.begin_edits()
            for path in batch:
                self._volume.edit(path, None)
            for path in self._end_edits(batch):
                if crossable(self._on_host.get(path)):
                    self._ledger.agreed[path] = NEVER_SEEN
                else:
                    self._ledger.agree(path)
            self._ledger.record()
        progress = _Progress(sum(self._on_host[path].size for path in put))
        for batch in batches(put):
            self._send_batch([p for p in batch if p not in self._ledger.unfinished], progress)

    def show_held(self, held: Mapping[str, HeldChange]) -> None:
        """Give the volume held changes that it lacks: a new volume, or ones made on the host."""
        deleted = sorted((path for path in held if held[path].version is None), reverse=True)
        for path in (*deleted, *sorted(held.keys() - deleted)):
            with self._ledger.saving(path):
                self._show(path, held[path])
                self._ledger.agreed[path] = self._ledger.present(path)._replace(
                    held=held[path].serial
                )
        self._ledger.record()

    def _send_batch(self, paths: list[str], progress: _Progress) -> None:
        # After a kill, a stand-in that was not recorded must not pass for a file that code emptied.
        for path in paths:
            agreed = self._survey.agreed(path)
            if agreed.host and not agreed.hidden_by and self._survey.rule(path) is Rule.HIDDEN:
                self._ledger.agreed[path] = agreed._replace(host=UNKNOWN)
        self._ledger.record()
        hidden_by = {}
        self._volume.begin_edits()
        for path in paths:
            try:
                hidden_by[path] = self._send_one(path, self._on_host[path], progress)
            except OSError as error:
                self._ledger.fail_to_send(path, error)
        for path in self._end_edits(list(hidden_by)):
            self._ledger.agreed[path] = Agreed(
                self._on_host[path], self._in_volume[path], hidden_by[path]
            )
        self._ledger.record()

    def _send_one(self, path: str, entry: Entry, progress: _Progress) -> str:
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

    def _send_file(self, path: str, entry: Entry, progress: _Progress) -> bool:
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
                self._ledger.fail_to_send(path, error)
            else:
                yield path

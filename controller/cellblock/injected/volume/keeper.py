"""The process in the container that lists, reads and writes the volume for controllers.

It decides nothing, and has no more rights than code has. Controllers trust nothing that it says.

It also keeps a *mark* where the gateway can read it: a number that changes whenever the listing
does, or `UNSURE` while the listing may be behind. The gateway reports the mark with each cell, and
a controller that knows it already has nothing to ask.
"""

import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from cellblock.injected.volume.editor import Editor, is_race
from cellblock.injected.volume.listing import (
    FOLDER,
    LINK,
    Entry,
    parent_of,
)
from cellblock.injected.volume.volume_tree import VolumeTree, kill_writers
from cellblock.injected.volume.watch import Events, Watch
from cellblock.injected.volume.wire import PROTOCOL, Broken, Wire

UNSURE = -1
BATCH = 500

_IDENTITY = "user.cellblock.volume"
_OVERSHOOT = 2 << 30  # More than a fast disk takes between two of a controller's looks.
_REST_SECONDS = 0.05  # Between two looks that nobody asked for.


class Keeper:
    """Holds the volume's listing, and counts what is in it against the limits."""

    def __init__(self, root: str, counted: Iterable[str], queue: int | None, mark: int) -> None:
        """`counted` are the other folders that the limits cover."""
        self._root, self._counted, self._mark = root, counted, mark
        self._events = Events(queue)
        self._trees: list[VolumeTree] = []
        self._editor: Editor | None = None  # There is none if the root is the host's own folder.
        self._max_bytes = self._max_entries = 0
        self._bytes = self._entries = 0
        self._version = time.time_ns()
        self._identity = os.urandom(16).hex()
        self._unsent: dict[Wire, set[str]] = {}

    def serve(
        self, first: socket.socket, listener: int, accept: Callable[[], socket.socket]
    ) -> None:
        """Serve `first`, and what `accept` returns when `listener` is readable, until it raises."""
        os.umask(0)  # Modes come from the controller.
        self._unsent[Wire(first)] = set()
        rested = 0.0
        while True:
            wires = {wire.socket.fileno(): wire for wire in self._unsent}
            waiter, rest = select.poll(), rested - time.monotonic()
            for descriptor in (listener, *wires):
                waiter.register(descriptor, select.POLLIN)
            if rest <= 0 and self._trees and self._events.queue is not None:
                waiter.register(self._events.queue, select.POLLIN)
            for descriptor, _ in waiter.poll(rest * 1000 if rest > 0 else None):
                if descriptor == listener:
                    with suppress(ConnectionError):
                        self._unsent[Wire(accept())] = set()
                elif descriptor in wires:
                    self._answer(wires[descriptor])
                else:
                    self._keep_up()
                    rested = time.monotonic() + _REST_SECONDS

    def _keep_up(self) -> None:
        """Read the queue before it overflows. A scan is left until someone asks."""
        self._publish(UNSURE)
        self._events.drain()
        if not any(tree.watch.needs_scan for tree in self._trees):
            with suppress(OSError):
                self._refresh()

    def _answer(self, wire: Wire) -> None:
        requests: dict[str, Callable[..., None]] = {
            "hello": self._hello,
            "look": self._look,
            "checksums": self._checksums,
            "read": self._read,
            "edit": self._edit,
            "probe": self._probe,
        }
        try:
            request, arguments = wire.read()
            self._publish(UNSURE)
            requests[request](wire, **arguments)
            wire.flush()
        except (Broken, OSError) as error:
            if not isinstance(error, Broken):
                print(f"The volume cannot be served: {error!r}", flush=True)
            del self._unsent[wire]
            wire.socket.close()
        finally:
            for tree in self._trees:
                tree.release()

    def _hello(self, wire: Wire, protocol: int, **terms: Any) -> None:
        if protocol != PROTOCOL:
            wire.write({"protocol": PROTOCOL})
            return
        self._max_bytes, self._max_entries = terms["max_bytes"], terms["max_entries"]
        if not self._trees:
            self._open_trees(terms["is_copy"])
        for tree in self._trees:
            # Room above the limit, so that a tree which has just passed it can still be listed.
            tree.max_entries = self._max_entries + self._max_entries // 4 + BATCH
        if self._editor:
            self._unsent[wire] = set(self._editor.tree.listing.entries)
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read().strip()
        mounts = self._trees[-1].mounts if self._editor else []
        wire.write({"protocol": PROTOCOL, "volume": self._identity, "boot": boot, "mounts": mounts})

    def _open_trees(self, is_copy: bool) -> None:
        for folder in self._counted:
            if os.access(folder, os.R_OK):
                self._trees.append(VolumeTree(folder, Watch(self._events)))
        if not is_copy:
            return
        self._trees.append(VolumeTree(self._root, Watch(self._events, with_opens=True)))
        self._editor = Editor(self._trees[-1])
        # Where it cannot be stored, the volume counts as a new one at each start.
        with suppress(OSError):
            os.setxattr(self._root, _IDENTITY, self._identity.encode(), os.XATTR_CREATE)
        with suppress(OSError):
            self._identity = os.getxattr(self._root, _IDENTITY)[:32].decode("latin-1")

    def _look(self, wire: Wire) -> None:
        """Sends what this controller has not heard yet, in batches, and then how things stand."""
        self._refresh()
        is_listed = not (self._editor and self._trees[-1].is_overfull)
        if self._editor:
            self._sweep(self._editor)
        if self._editor and is_listed:
            entries, unsent = self._editor.tree.listing.entries, list(self._unsent[wire])
            for start in range(0, len(unsent), BATCH):
                wire.write([(path, entries.get(path)) for path in unsent[start : start + BATCH]])
                wire.flush()
            self._unsent[wire].clear()
        disk = os.statvfs(self._root)
        usage = {
            "bytes": self._bytes,
            "entries": self._entries,
            "free": disk.f_bavail * disk.f_frsize,
        }
        wire.write({"mark": self._version, "listed": is_listed} | usage)

    def _sweep(self, editor: Editor) -> None:
        """Whoever asks holds the controllers' lock, so no draft is in use."""
        while editor.tree.drafts:
            editor.discard(editor.tree.drafts.pop())

    def _probe(self, wire: Wire, name: str) -> None:
        """Leaves a draft in the root until the next look."""
        os.symlink(name, name, dir_fd=self._trees[-1].root)
        wire.write(None)

    def _checksums(self, wire: Wire, files: list[Any]) -> None:
        assert self._editor
        for path, entry, size in files:
            self._prepare_to_read(path, Entry(*entry))
            wire.write(self._editor.checksum(path, Entry(*entry), size))
            if size > 1 << 20:
                wire.flush()

    def _read(self, wire: Wire, files: list[Any]) -> None:
        assert self._editor
        for path, fields, start in files:
            entry = Entry(*fields)
            self._prepare_to_read(path, entry)
            try:
                source = self._editor.open(path, entry)
            except OSError:
                wire.write(False)
                continue
            try:
                wire.write(True)
                is_intact = partial(self._editor.is_intact, path, source, entry)
                wire.write_file(source, start, entry.size, is_intact)
            finally:
                os.close(source)

    def _prepare_to_read(self, path: str, entry: Entry) -> None:
        assert self._editor
        if not entry.mode & 0o400:
            self._trees[-1].grant(path, 0o400)
        if path in self._trees[-1].being_written:
            # A write through mmap stamps the file only if it is the first to a clean page.
            with suppress(OSError), ExitStack() as stack:
                descriptor = self._editor.open(path, entry)
                stack.callback(os.close, descriptor)
                os.fdatasync(descriptor)

    def _edit(self, wire: Wire) -> None:
        """Reads edits up to a null. Answers with each new entry, or why not: "" for a race."""
        assert self._editor
        outcomes: list[Entry | str | None] = []
        done = {}
        while edit := wire.read():
            path, old, new, kept = edit
            try:
                done[path] = self._apply(wire, path, old and Entry(*old), new and Entry(*new), kept)
                outcomes.append(done[path])
            except OSError as error:
                outcomes.append("" if is_race(error) else str(error.strerror))
        self._events.drain()
        self._share_changes()
        entries = self._editor.tree.listing.entries
        self._unsent[wire] -= {path for path, entry in done.items() if entries.get(path) == entry}
        wire.write(outcomes)

    def _apply(
        self, wire: Wire, path: str, old: Entry | None, new: Entry | None, kept: int | None
    ) -> Entry | None:
        """If `kept` is a number, that many bytes of the file stay, and only the rest follow."""
        editor = self._editor
        assert editor
        self._trees[-1].grant(parent_of(path), 0o700)
        if new is None:
            assert old
            editor.remove(path, old)
            return None
        if new.kind == FOLDER:
            return editor.make_folder(path, old, new.mode)
        if new.kind == LINK:
            return editor.install(path, old, editor.draft_link(path, new.target), new)
        if old is None and (created := self._create(wire, editor, path, new)):
            return created
        size = new.size - (kept or 0)
        try:
            draft, descriptor = editor.draft_file(path)
        except OSError:
            wire.read_file(None, size)
            raise
        try:
            if old and kept is not None and not editor.can_extend(path):
                try:
                    editor.copy(path, old, descriptor)
                except OSError:
                    wire.read_file(None, size)
                    raise
                kept = None
            wire.read_file(descriptor, size)
            if old and kept is not None:
                extended = editor.extend(path, old, descriptor, new.mode, new.modified)
                editor.discard(draft)
                return extended
            written = editor.finish_file(descriptor, new.mode, new.modified)
            return editor.install(path, old, draft, written)
        except BaseException:
            editor.discard(draft)
            raise
        finally:
            os.close(descriptor)

    def _create(self, wire: Wire, editor: Editor, path: str, new: Entry) -> Entry | None:
        """The quick way, which a first copy takes. None if it cannot be taken."""
        descriptor = editor.nameless_draft(path, new.mode)
        if descriptor is None:
            return None
        try:
            wire.read_file(descriptor, new.size)
            return editor.name_draft(path, descriptor, new.modified)
        finally:
            os.close(descriptor)

    def _refresh(self) -> None:
        for tree in self._trees:
            tree.refresh()
        self._share_changes()
        self._events.drain()
        earlier = self._bytes
        self._bytes = sum(tree.usage[0] for tree in self._trees)
        self._entries = sum(tree.usage[1] for tree in self._trees)
        # A controller stops the call that passes the limit. This is for what no call covers.
        if self._bytes > max(earlier, self._max_bytes + _OVERSHOOT) and earlier:
            kill_writers(self._trees)
        is_within_limits = self._bytes <= self._max_bytes and self._entries <= self._max_entries
        is_sure = is_within_limits and not any(tree.may_be_behind for tree in self._trees)
        self._publish(self._version if is_sure else UNSURE)

    def _share_changes(self) -> None:
        for tree in self._trees:
            if self._editor and tree is self._editor.tree and tree.changed:
                self._version += 1
                for unsent in self._unsent.values():
                    unsent |= tree.changed
            tree.changed.clear()

    def _publish(self, mark: int) -> None:
        os.pwrite(self._mark, struct.pack("q", mark), 0)

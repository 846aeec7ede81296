"""The controller's view of the volume, through the keeper. All that it says is checked here."""

import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cellblock.errors import GatewayError
from cellblock.injected.volume.editor import Changed
from cellblock.injected.volume.listing import (
    FILE,
    FOLDER,
    LINK,
    MAX_DEPTH,
    OTHER,
    Entry,
    Listing,
)
from cellblock.injected.volume.wire import PROTOCOL, Broken, Wire

MAX_NAME_BYTES = 255
MAX_TARGET_BYTES = 4096

_FIELD_TYPES = [str, int, int, int, int, int, str]


class Usage(NamedTuple):
    """How much a volume holds, or may hold. An entry is a file, a folder or a symlink."""

    bytes: int
    entries: int


class Volume:
    """One connection to the keeper. After `Broken`, nothing more can be done with it."""

    def __init__(self, connection: socket.socket, limits: Usage, is_copy: bool) -> None:
        self.wire, self.listing, self._limits = Wire(connection), Listing(), limits
        self.mark: int | None = None
        self.usage, self.free_bytes = Usage(0, 0), 0
        self.is_listed = False  # False while it has too many entries, and `listing` is stale.
        terms = {"max_bytes": limits.bytes, "max_entries": limits.entries, "is_copy": is_copy}
        self.wire.write(["hello", {"protocol": PROTOCOL} | terms])
        hello = self.wire.read()
        if _field(hello, "protocol", int) != PROTOCOL:
            raise GatewayError(
                "Another version of cellblock is using this sandbox. Run `cellblock gateway stop`."
            )
        self.identity: str = _field(hello, "volume", str)[:64]
        self.boot: str = _field(hello, "boot", str)[:64]
        self.mounts = [_path(path) for path in _field(hello, "mounts", list)]

    def close(self) -> None:
        """Hang up. The keeper goes on, for other controllers."""
        self.wire.socket.close()

    def look(self) -> set[str]:
        """Bring `listing` up to date. Returns the paths that changed."""
        self.wire.write(["look", {}])
        changed: set[str] = set()
        room = 4 * self._limits.entries + 10_000
        while isinstance(message := self.wire.read(), list):
            room -= len(message) or 1
            for row in message:
                if not isinstance(row, list) or len(row) != 2:
                    raise Broken("it sent a malformed listing")
                if self.listing.put(_path(row[0]), _entry(row[1])):
                    changed.add(row[0])
            if room < 0 or len(self.listing.entries) > 4 * self._limits.entries + 10_000:
                raise Broken("it listed more entries than the limit allows")
        self.mark, self.is_listed = _field(message, "mark", int), _field(message, "listed", bool)
        self.free_bytes = _field(message, "free", int)
        # The keeper could understate its use of the volume, but not what it would have us copy.
        self.usage = Usage(
            max(_field(message, "bytes", int), self.listing.size * self.is_listed),
            max(_field(message, "entries", int), len(self.listing.entries) * self.is_listed),
        )
        return changed

    def probe(self, name: str) -> None:
        """Have a draft of this name put in the root. The next `look` removes it."""
        self.wire.write(["probe", {"name": name}])
        self.wire.read()

    def ask_checksums(self, files: Sequence[tuple[str, Entry, int]]) -> Iterator[object]:
        """The keeper starts on them at once. Read every answer."""
        self.wire.write(["checksums", {"files": files}])
        self.wire.flush()
        return (self.wire.read() for _ in files)

    def ask_files(self, files: Sequence[tuple[str, Entry, int]]) -> None:
        """Each from the offset given. Call `receive` for each, in order."""
        self.wire.write(["read", {"files": files}])

    def receive(self, target: int | None, size: int) -> None:
        """Read the next file that was asked for into `target`. Raises `Changed` if it has."""
        if self.wire.read() is not True:
            raise Changed
        self.wire.read_file(target, size)

    def begin_edits(self) -> None:
        """Tell the keeper that the messages which follow are changes to make."""
        self.wire.write(["edit", {}])

    def edit(self, path: str, new: Entry | None, kept: int | None = None) -> None:
        """A file's bytes must follow, but for the first `kept`, which stay."""
        self.wire.write([path, self.listing.entries.get(path), new, kept])

    def end_edits(self, paths: Sequence[str]) -> list[OSError | None]:
        """What went wrong with each. `listing` has what went right."""
        self.wire.write(None)
        outcomes = self.wire.read()
        if not isinstance(outcomes, list) or len(outcomes) != len(paths):
            raise Broken("it did not answer every edit")
        errors: list[OSError | None] = []
        for path, outcome in zip(paths, outcomes, strict=True):
            if isinstance(outcome, str):
                errors.append(OSError(0, outcome[:100]) if outcome else Changed())
            else:
                self.listing.put(path, _entry(outcome))
                errors.append(None)
        return errors


def _field(message: Any, name: str, kind: type) -> Any:
    if not isinstance(message, dict) or type(message.get(name)) is not kind:
        raise Broken(f"its answer had no {name}")
    return message[name]


def _path(path: Any) -> str:
    names = _text(path).split(b"/")
    are_plain = all(0 < len(name) <= MAX_NAME_BYTES and name not in (b".", b"..") for name in names)
    if not are_plain or len(names) > MAX_DEPTH:
        raise Broken("it named a path that no volume can have")
    return str(path)


def _entry(fields: Any) -> Entry | None:
    if fields is None:
        return None
    if not isinstance(fields, list) or list(map(type, fields)) != _FIELD_TYPES:
        raise Broken("it sent a malformed entry")
    entry = Entry._make(fields)
    is_possible = (
        entry.kind in (FILE, FOLDER, LINK, OTHER)
        and 0 <= entry.mode <= 0o777
        and 0 <= entry.size < 1 << 63
        and -(1 << 63) <= entry.modified // 10**9 < 1 << 63
        and (entry.kind == LINK) == bool(entry.target)
        and (not entry.target or len(_text(entry.target)) <= MAX_TARGET_BYTES)
    )
    if not is_possible:
        raise Broken("it sent an entry that no volume can have")
    return entry


def _text(text: Any) -> bytes:
    """Two strings can stand for the same bytes, and the rules must see the usual one."""
    try:
        data = os.fsencode(text)
    except (TypeError, UnicodeError):
        raise Broken("it sent a malformed name") from None
    if b"\0" in data or os.fsdecode(data) != text:
        raise Broken("it sent a malformed name")
    return data

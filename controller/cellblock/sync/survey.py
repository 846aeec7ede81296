"""Puts each path's situation together, from the two listings, the record and the rules."""

from collections.abc import Iterable, Mapping

from cellblock.injected.volume.listing import (
    FILE,
    OTHER,
    Entry,
    is_folder,
    joined,
    parent_of,
)
from cellblock.sync.fates import Fate, Situation, fate_of, mode_in_volume
from cellblock.sync.host import HostEditor, parts_of
from cellblock.sync.record import NEVER_SEEN, Agreed, Record
from cellblock.sync.volume import Volume
from cellblock.workspace.defaults import LOCAL_MARKERS
from cellblock.workspace.held import HeldChange
from cellblock.workspace.rules import Rule, Rules

# A smaller file that has grown is copied whole, which costs less than comparing it first.
SMALLEST_APPENDED = 1 << 20
CHECKSUMS_AT_ONCE = 1000


class Survey:
    """One pass's view of both trees. Its answers are from before the pass changed anything."""

    def __init__(
        self,
        host: HostEditor,
        volume: Volume,
        record: Record,
        rules: Rules,
        held: Mapping[str, HeldChange],
    ) -> None:
        self.host, self.volume, self.record, self.rules, self.held = (
            host,
            volume,
            record,
            rules,
            held,
        )
        self.on_host, self.in_volume = host.tree.listing.entries, volume.listing.entries
        # The files of which the shorter version is how the longer begins, or both are the same.
        self.common_bytes: dict[str, int] = {}
        self._situations: dict[str, Situation] = {}
        self._rules: dict[str, Rule] = {}
        self._environments: dict[str, bool] = {}

    def agreed(self, path: str) -> Agreed:
        """What the record has for the path, or `NEVER_SEEN`."""
        return self.record.agreed.get(path, NEVER_SEEN)

    def situation(self, path: str) -> Situation:
        """All that the path's fate depends on. It is worked out once."""
        if path not in self._situations:
            self._situations[path] = self._assess(path)
        return self._situations[path]

    def fate(self, path: str) -> Fate:
        """What this pass should do with the path."""
        return fate_of(self.situation(path))

    def rule(self, path: str) -> Rule:
        """What the lists say, for the kinds of thing that the two sides have there."""
        if path not in self._rules:
            self._rules[path] = self._judge(path)
        return self._rules[path]

    def _judge(self, path: str) -> Rule:
        parts, rules = parts_of(path), self.rules
        if rules.direct and rules.is_direct(parts):
            return Rule.DIRECT
        host, volume = self.on_host.get(path), self.in_volume.get(path)
        rule = rules.of(parts, is_folder(host or volume))
        if host and volume and is_folder(host) != is_folder(volume):
            rule = max(rule, rules.of(parts, is_folder(volume)))
        if not host and self._is_sandboxes_environment(
            path if is_folder(volume) else parent_of(path)
        ):
            return Rule.LOCAL
        return rule

    def compare(self, paths: Iterable[str]) -> None:
        """Find the files that need not be copied, or not whole. Both ends read at once."""
        files = []
        for path in paths:
            host, volume = self.on_host.get(path), self.in_volume.get(path)
            if host and volume and host.kind == volume.kind == FILE:
                size = self._worth_comparing(path, host, volume)
                if size is not None:
                    files.append((path, volume, size))
        for start in range(0, len(files), CHECKSUMS_AT_ONCE):
            batch = files[start : start + CHECKSUMS_AT_ONCE]
            theirs = self.volume.ask_checksums(batch)
            for path, _, size in batch:
                ours = self.host.checksum(path, self.on_host[path], size)
                if next(theirs) == ours and ours is not None:
                    self.common_bytes[path] = size
                    del self._situations[path]

    def _worth_comparing(self, path: str, host: Entry, volume: Entry) -> int | None:
        now = self.situation(path)
        if now.rule not in (Rule.ORDINARY, Rule.REVIEW, Rule.READ_ONLY):
            return None
        if host.size == volume.size:
            return host.size if now.host_changed or now.volume_changed else None
        longer_has_changed = now.host_changed if host.size > volume.size else now.volume_changed
        shorter = min(host.size, volume.size)
        return shorter if longer_has_changed and shorter >= SMALLEST_APPENDED else None

    def _assess(self, path: str) -> Situation:
        host, volume, agreed = self.on_host.get(path), self.in_volume.get(path), self.agreed(path)
        rule = self.rule(path)
        volume_changed = volume != agreed.volume
        is_held = agreed.held is not None and path in self.held
        was_applied_or_discarded = agreed.held is not None and not is_held
        hiding_changed = bool(host) and (rule is Rule.HIDDEN) != (agreed.hidden_by == "name")
        # A FIFO or a device is nothing to the sandbox, but must not be replaced.
        is_in_the_way = volume_changed and host is not None and host.kind == OTHER
        host_changed = host != agreed.host and not self._was_being_appended_to(path)
        host_changed = host_changed or was_applied_or_discarded or hiding_changed or is_in_the_way

        if (
            agreed.hidden_by == "content"
            and not host_changed
            and rule not in (Rule.DIRECT, Rule.LOCAL)
        ):
            rule = Rule.HIDDEN
        elif rule is Rule.HIDDEN and self._is_in_hosts_hidden_folder(path):
            rule = Rule.READ_ONLY

        same_content = same_mode = False
        if host and volume and host.kind == volume.kind and host.kind != OTHER:
            if host.kind == FILE:
                same_content = host.size == volume.size and path in self.common_bytes
            else:
                same_content = host.target == volume.target
            same_mode = bool(host.target) or volume.mode == mode_in_volume(
                host.mode, is_folder(host)
            )
        is_sandboxes_own = agreed.host is None and agreed.volume is not None and agreed.held is None
        return Situation(
            rule,
            _kind(host),
            _kind(volume),
            _kind(agreed.volume),
            host_changed,
            volume_changed,
            is_held,
            is_sandboxes_own,
            same_content,
            same_mode,
        )

    def _was_being_appended_to(self, path: str) -> bool:
        """A kill can leave the host's file with only a part of what code added to its end."""
        if path not in self.common_bytes:
            return False
        host, volume, before = self.on_host[path], self.in_volume[path], self.agreed(path).host
        if before is None or (before.inode, before.mode) != (host.inode, host.mode):
            return False
        return before.size < host.size < volume.size

    def _is_in_hosts_hidden_folder(self, path: str) -> bool:
        while path := parent_of(path):
            if is_folder(self.on_host.get(path)):
                return self.rules.of(parts_of(path), is_folder=True) is Rule.HIDDEN
        return False

    def _is_sandboxes_environment(self, folder: str) -> bool:
        """Whether code made a virtualenv or a cache here or above, where the host has nothing."""
        if not folder:
            return False
        if folder not in self._environments:
            if self.host.tree.listing.children(folder):
                self._environments[folder] = False
                return False
            is_marked = any(joined(folder, name) in self.in_volume for name in LOCAL_MARKERS)
            is_inside = self._is_sandboxes_environment(parent_of(folder))
            self._environments[folder] = is_marked or is_inside
        return self._environments[folder]


def _kind(entry: Entry | None) -> str | None:
    return None if entry is None or entry.kind == OTHER else entry.kind

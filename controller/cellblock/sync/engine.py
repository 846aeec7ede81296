"""Brings the host's folder and one volume in step, a pass at a time. All of it blocks."""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cellblock.errors import GatewayError
from cellblock.injected.volume.editor import is_race
from cellblock.injected.volume.listing import FOLDER, is_file, name_of, parent_of
from cellblock.injected.volume.tree import look_up
from cellblock.injected.volume.wire import Broken
from cellblock.settings import Settings
from cellblock.sync.fates import HOST_WINS, Fate, plan
from cellblock.sync.fetcher import Fetcher
from cellblock.sync.host import HostEditor, HostTree, parts_of
from cellblock.sync.ledger import Ledger
from cellblock.sync.record import NEVER_SEEN, UNKNOWN, Agreed, Record, Terms
from cellblock.sync.report import Report
from cellblock.sync.sender import Sender
from cellblock.sync.survey import Survey
from cellblock.sync.volume import Usage, Volume
from cellblock.workspace import Workspace, history, secret_content
from cellblock.workspace.held import HeldChange
from cellblock.workspace.opener import open_file, shown
from cellblock.workspace.rules import Rule

ATTEMPTS = 4


class Engine:
    """A pass looks at both trees, plans for the paths that are pending, and carries that out.

    A path becomes pending when either listing or the record changes for it, and stays so until a
    pass has dealt with it. A pass holds the history's lock, so passes of several processes, undo
    and apply never overlap. Use an engine from one thread. Another may ask `is_quiet` between
    passes.
    """

    def __init__(self, workspace: Workspace, settings: Settings, folder: Path) -> None:
        self.limits = Usage(settings.max_workspace_bytes, settings.max_workspace_entries)
        self.volume: Volume | None = None
        self._workspace, self._record = workspace, Record(folder / "agreed.jsonl")
        self._is_copy = () not in workspace.rules.direct
        lists = (settings.hide, settings.read_only, settings.review, secret_content.VERSION)
        self._lists = hashlib.sha256(ascii(lists).encode()).hexdigest()[:16]
        self._host: HostEditor | None = None
        self._tree: HostTree | None = None
        self._pending: set[str] = set()
        self._are_terms_checked = False
        self._first_seen: dict[str, float] = {}  # Of the new files that are settling.
        self._held: dict[str, HeldChange] = {}
        self._signal = os.fspath(workspace.held.signal)
        self._last_signal: object = "unread"
        self._umask = os.umask(0o077)
        os.umask(self._umask)

    @property
    def has_pending(self) -> bool:
        """Whether any path is left for a later pass."""
        return bool(self._pending)

    @property
    def is_over_limit(self) -> bool:
        """Whether the volume had too many bytes or entries when the keeper last counted."""
        if self.volume is None:
            return False
        usage = self.volume.usage
        return usage.bytes > self.limits.bytes or usage.entries > self.limits.entries

    def is_quiet(self) -> bool:
        """Whether the volume is sure to have all that the host has. It takes microseconds."""
        return (
            self.volume is not None
            and self._tree is not None
            and not self._pending
            and self._tree.is_quiet()
            and self._read_signal() == self._last_signal
        )

    def step(
        self,
        connect: Callable[[], socket.socket],
        entry: history.Entry,
        report: Report,
        *,
        settle: float = 0,
        only_for_host: bool = False,
    ) -> float:
        """Returns the seconds until the new files that were left to settle may cross, or 0.

        A file that is new on the host crosses once it has kept its name for `settle` seconds. With
        `only_for_host`, the volume is left alone unless the host has something for it.
        """
        with self._workspace.history.lock():
            try:
                seconds = self._step(connect, entry, report, settle, only_for_host)
            except Broken as error:
                self.disconnect()
                raise GatewayError(f"Cannot reach the sandbox's files: {error}.") from None
            except BaseException:
                self.disconnect()  # It may be in the middle of a message.
                raise
        report.has_every_failure = True
        return seconds

    def has_news(self) -> bool:
        """Whether a pass would have something to do, as far as that can be told without a scan."""
        if self.volume is None or self._tree is None:
            return False
        try:
            with self._workspace.history.lock():
                self._pending |= (changed := self.volume.look())
        except Broken:
            self.disconnect()
            return False
        return bool(changed) or not (self._tree.watch.needs_scan or self.is_quiet())

    def look_at_host(self) -> None:
        """Raises if the folder is missing or too large."""
        if self._tree and not self._tree.is_still_the_workspace():
            self._tree.close()
            self._tree = None
        if self._tree is None:
            self._tree = HostTree(self._workspace.rules, self.limits)
            self._host, self._are_terms_checked = HostEditor(self._tree), False
        if self._tree.catch_up():
            self._pending.update(self._tree.listing.entries, self._record.agreed)
        self._pending |= self._tree.changed
        self._tree.changed.clear()

    def disconnect(self) -> None:
        """Hang up on the keeper. The next pass connects again."""
        if self.volume:
            self.volume.close()
        self.volume = None

    def close(self) -> None:
        """Hang up, and let go of the record and of the watches on the host's folder."""
        self.disconnect()
        self._record.close()
        if self._tree:
            self._tree.close()
        self._tree = None

    def _step(
        self,
        connect: Callable[[], socket.socket],
        entry: history.Entry,
        report: Report,
        settle: float,
        only_for_host: bool,
    ) -> float:
        news = self._record.catch_up()
        self._pending |= news
        self._read_held(in_any_case=bool(news))
        self.look_at_host()
        if only_for_host and self.volume and self._are_terms_checked and self._drop_the_agreed():
            return 0
        for attempt in range(ATTEMPTS):
            if attempt:
                self.look_at_host()
            self._look_at_volume(connect)
            if not self._is_copy:
                self._pending.clear()
                return 0
            assert self.volume
            if not self.volume.is_listed:
                return 0
            self._sweep(entry)
            if not self._pending:
                return 0
            seconds_to_settle, has_raced = self._cross(
                entry, report, settle, attempt == ATTEMPTS - 1
            )
            if not has_raced:
                break
        return seconds_to_settle

    def _survey(self) -> Survey:
        assert self._host and self.volume
        return Survey(self._host, self.volume, self._record, self._workspace.rules, self._held)

    def _drop_the_agreed(self) -> bool:
        """Our own writes raise events too. True if nothing else is pending."""
        survey = self._survey()
        self._pending = {
            path
            for path in self._pending
            if survey.fate(path) not in (Fate.NOTHING, Fate.HELD, Fate.IGNORE)
            or self._is_unshown(path)
            or (survey.fate(path) is Fate.IGNORE and path in self._record.agreed)
        }
        return not self._pending

    def _cross(
        self, entry: history.Entry, report: Report, settle: float, is_last_attempt: bool
    ) -> tuple[float, bool]:
        """Returns the seconds that new files still need, and whether to try again at once."""
        report.not_saved, report.not_sent = {}, {}
        survey = self._survey()
        survey.compare(self._pending)
        fates = plan(
            self._pending, survey.situation, survey.host.tree.listing, survey.volume.listing
        )
        settling = self._settling(fates, survey, settle)
        postponed = set(settling)
        if self.is_over_limit:
            crosses = (Fate.FETCH, Fate.HOLD)
            postponed.update(p for p in fates if fates[p] in crosses and p in survey.in_volume)
        self._pending.update(fates)
        ledger = Ledger(survey, self._workspace.held, report, is_last_attempt)
        fetcher = Fetcher(survey, ledger, self._workspace, entry, self._umask)
        sender = Sender(survey, ledger, self._workspace)
        try:
            _carry_out(
                {p: fates[p] for p in fates.keys() - postponed}, survey, ledger, fetcher, sender
            )
        finally:
            survey.host.tree.release()
            ledger.record()
            self._read_held(in_any_case=ledger.has_touched_held)
        left = postponed | ledger.unfinished.keys()
        unshown = [path for path in self._held if path not in left and self._is_unshown(path)]
        sender.show_held({path: self._held[path] for path in unshown})
        self._pending = postponed | ledger.unfinished.keys()
        return max(settling.values(), default=0), any(map(is_race, ledger.unfinished.values()))

    def _settling(self, fates: dict[str, Fate], survey: Survey, settle: float) -> dict[str, float]:
        """An editor writes a secret under a name of its own making, and then renames it."""
        now, clock, seen_before = time.time(), time.monotonic(), self._first_seen
        self._first_seen, waits = {}, {}
        for path, fate in fates.items():
            entry = survey.on_host.get(path)
            if fate not in HOST_WINS or entry is None or not is_file(entry):
                continue
            first_seen = seen_before.get(path, clock)
            age = max(now - entry.changed / 1e9, clock - first_seen)
            is_new = not is_file(survey.agreed(path).host)
            if age < settle and is_new and survey.rule(path) is not Rule.HIDDEN:
                self._first_seen[path], waits[path] = first_seen, settle - age
        return waits

    def _look_at_volume(self, connect: Callable[[], socket.socket]) -> None:
        if self.volume:
            try:
                self._pending |= self.volume.look()
            except Broken:
                self.disconnect()  # Its container may have been replaced since the last pass.
        if self.volume is None:
            connection = connect()
            try:
                self.volume = Volume(connection, self.limits, self._is_copy)
            except BaseException:
                connection.close()
                raise
            self._are_terms_checked = False
            self.volume.look()
        if self._is_copy and self.volume.is_listed and not self._are_terms_checked:
            self._check_terms(self.volume)
            self._are_terms_checked = True

    def _check_terms(self, volume: Volume) -> None:
        """Take from the record only what still holds good, and make every path pending."""
        assert self._tree
        record, in_volume = self._record, volume.listing.entries
        old, terms = (
            record.terms,
            Terms(volume.identity, volume.boot, self._tree.inode, self._lists),
        )
        is_same_pair = old is not None and (old.volume, old.root) == (terms.volume, terms.root)
        self._require_a_copy(volume, is_known=is_same_pair)
        if not volume.is_listed:
            raise Broken("it filled up while it was being checked")
        changes: dict[str, Agreed] = {}
        # A volume is not flushed to disk, so after a power cut its differences may be damage.
        may_be_damaged = old is None or old.boot != terms.boot or not in_volume
        if not is_same_pair or may_be_damaged:
            for path in in_volume.keys() | record.agreed.keys():
                agreed = record.agreed.get(path, NEVER_SEEN)
                if in_volume.get(path) == agreed.volume and agreed.volume:
                    continue
                if path not in in_volume:
                    changes[path] = NEVER_SEEN
                elif agreed.host or not is_same_pair:
                    changes[path] = Agreed(UNKNOWN, UNKNOWN)
        if old and old.lists != terms.lists:  # What each file holds must be judged again.
            for path, agreed in record.agreed.items():
                if (
                    is_file(agreed.host)
                    and agreed.held is None
                    and in_volume.get(path) == agreed.volume
                ):
                    changes[path] = agreed._replace(host=UNKNOWN)
        if changes or terms != old:
            record.rewrite(terms, changes)
        self._pending.update(self._tree.listing.entries, in_volume, record.agreed, self._held)

    def _require_a_copy(self, volume: Volume, is_known: bool) -> None:
        """To treat the host's own folder as the copy would put stand-ins over its secrets."""
        assert self._tree
        rules = self._workspace.rules
        live = [path for path in volume.mounts if not rules.is_direct(parts_of(path))]
        if volume.listing.entries and not is_known:
            probe = f".cellblock-{secrets.token_hex(8)}.new.tmp"
            volume.probe(probe)
            if look_up(self._tree.root, probe)[0]:
                live = [""]
            volume.look()
        if live:
            raise GatewayError(
                f"The sandbox mounts {shown(parts_of(live[0]))} from the host, but the `direct` "
                "setting does not name it. Give the controller and the gateway the same `direct`."
            )

    def _sweep(self, entry: history.Entry) -> None:
        """Remove the drafts that a kill has left on the host. Under the lock, none is in use."""
        assert self._tree and self._host
        drafts, self._tree.drafts = self._tree.drafts, set()
        for draft in drafts:
            if not draft.endswith(".old.tmp") or self._is_saved(draft, entry):
                self._host.discard(draft)
        self._tree.release()

    def _is_saved(self, draft: str, entry: history.Entry) -> bool:
        """It may be a version that the host wrote at the very instant of a swap."""
        assert self._tree
        with suppress(OSError):
            parent = self._tree.folder(parent_of(draft))
            found, _ = look_up(parent, name_of(draft))
            if found is None or not is_file(found):
                return True
            with open_file(parent, name_of(draft)) as file:
                return entry.keep_conflict(parts_of(draft), file, found.mode)
        return False

    def _read_signal(self) -> object:
        try:
            status = os.stat(self._signal)
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_ctime_ns

    def _read_held(self, in_any_case: bool) -> None:
        signal = self._read_signal()
        if signal == self._last_signal and not in_any_case:
            return
        held = {"/".join(parts): change for parts, change in self._workspace.held.paths().items()}
        self._pending.update(_differing(held, self._held))
        self._held, self._last_signal = held, signal

    def _is_unshown(self, path: str) -> bool:
        """Whether a change to `path` is held, and the volume does not have it."""
        change = self._held.get(path)
        if change is None or self._record.agreed.get(path, NEVER_SEEN).held == change.serial:
            return False
        is_folder = change.version is not None and change.version.kind == FOLDER
        return self._workspace.rules.of(parts_of(path), is_folder) in (Rule.ORDINARY, Rule.REVIEW)


def _carry_out(
    fates: dict[str, Fate], survey: Survey, ledger: Ledger, fetcher: Fetcher, sender: Sender
) -> None:
    having: dict[Fate, list[str]] = {fate: [] for fate in Fate}
    for path in sorted(fates):
        having[fates[path]].append(path)
    for path in having[Fate.IGNORE]:
        if path in survey.record.agreed:
            ledger.agreed[path] = NEVER_SEEN
    for path in (*having[Fate.AGREE], *having[Fate.STAY]):
        ledger.agree(path)
    fetcher.fetch(having[Fate.FETCH])
    fetcher.hold(having[Fate.HOLD])
    saved = [path for path in having[Fate.CONFLICT] if fetcher.save_conflict(path)]
    sender.send(sorted([*having[Fate.SEND], *having[Fate.UNDO], *saved]))
    ledger.report.stayed.update(survey.in_volume.keys() & having[Fate.STAY])
    ledger.report.conflicts.update(set(saved) - ledger.unfinished.keys())
    ledger.report.undone.update(set(having[Fate.UNDO]) - ledger.unfinished.keys())


def _differing(one: dict[str, HeldChange], other: dict[str, HeldChange]) -> Iterable[str]:
    return (path for path in one.keys() | other.keys() if one.get(path) != other.get(path))

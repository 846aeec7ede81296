"""The rule that decides what happens to each path. Nothing here touches a file.

A path has three versions: the host's, the volume's, and the pair that was last agreed. A side has
changed if it differs from its half of that pair. `fate_of` decides from that alone, and `plan`
then makes the fates of a folder and of what it holds fit together.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from cellblock.injected.volume.listing import FOLDER, Listing, parent_of
from cellblock.workspace.rules import Rule

# SQLite would apply these to whichever database it finds beside them.
_COMPANIONS = ("-wal", "-shm", "-journal")


class Fate(Enum):
    """What one pass does with one path."""

    IGNORE = auto()  # The path never crosses.
    NOTHING = auto()
    AGREE = auto()  # Both sides stay as they are, and that is recorded.
    SEND = auto()  # The volume gets the host's version.
    UNDO = auto()  # The same, over a write that was not allowed.
    CONFLICT = auto()  # The same, once the sandbox's version is in the history.
    FETCH = auto()  # The host gets the sandbox's version, once its own is in the history.
    HOLD = auto()  # The sandbox's version is put by for the owner.
    HELD = auto()  # It has been already.
    STAY = auto()  # Code made a file under a hidden name. It is the sandbox's own.


HOST_WINS = frozenset({Fate.SEND, Fate.UNDO, Fate.CONFLICT})
HOLDING = frozenset({Fate.HOLD, Fate.HELD})


class Situation(NamedTuple):
    """`host`, `volume` and `agreed` are kinds of entry, or None where there is nothing."""

    rule: Rule
    host: str | None
    volume: str | None
    agreed: str | None  # The volume's half.
    host_changed: bool
    volume_changed: bool
    is_held: bool = False
    is_sandboxes_own: bool = False  # What was agreed is in the volume alone.
    same_content: bool = False
    same_mode: bool = False


def fate_of(now: Situation) -> Fate:
    if now.rule in (Rule.LOCAL, Rule.DIRECT):
        return Fate.IGNORE
    if not now.host_changed and not now.volume_changed:
        return Fate.HELD if now.is_held else Fate.NOTHING
    if now.host is None and now.volume is None:
        return Fate.AGREE

    has_sandboxes_work = now.volume_changed or now.is_held or now.is_sandboxes_own
    may_cross_freely = now.rule is Rule.ORDINARY and not now.host_changed
    nothing_would_be_lost = now.same_content and (now.same_mode or now.host_changed)
    if not has_sandboxes_work or (nothing_would_be_lost and not may_cross_freely):
        return Fate.SEND

    if now.rule is Rule.READ_ONLY:
        return Fate.UNDO
    if now.rule is Rule.HIDDEN and not now.host_changed:
        return Fate.STAY if now.host is None else Fate.UNDO
    # Both sides deleted it, and then code used the name for something else.
    is_new = now.host is None and now.agreed and (now.agreed == FOLDER) != (now.volume == FOLDER)
    if now.host_changed and (not is_new or now.rule is Rule.HIDDEN):
        return Fate.CONFLICT
    return Fate.HOLD if now.rule is Rule.REVIEW else Fate.FETCH


def plan(
    paths: Iterable[str], situation: Callable[[str], Situation], host: Listing, volume: Listing
) -> dict[str, Fate]:
    """The fates of `paths`, and of any others that they bear on."""
    fates = {path: fate_of(situation(path)) for path in paths}

    def fate(path: str) -> Fate:
        if path not in fates:
            fates[path] = fate_of(situation(path))
        return fates[path]

    for path in [path for path in fates if path.endswith(_COMPANIONS)]:
        database = path.rpartition("-")[0]
        if fates[path] is Fate.FETCH and database in volume.entries and situation(path).volume:
            if fate(database) in HOLDING:
                fates[path] = Fate.HOLD
            elif fate(database) in HOST_WINS and not situation(database).same_content:
                fates[path] = Fate.CONFLICT

    levels: dict[int, set[str]] = defaultdict(set)
    for path, decided in fates.items():
        if decided is not Fate.IGNORE:
            levels[path.count("/")].add(path)
    only_in_volume = []
    for depth in range(max(levels, default=0), -1, -1):
        for path in levels[depth]:
            now = situation(path)
            if now.host == FOLDER and now.volume != FOLDER:
                fates[path] = _hosts_folder(now, fate(path), {*map(fate, host.children(path))})
            elif now.volume == FOLDER and now.host != FOLDER:
                fates[path] = _volumes_folder(now, fate(path), {*map(fate, volume.children(path))})
                only_in_volume.append(path)
            if depth:
                levels[depth - 1].add(parent_of(path))

    waiting = only_in_volume  # The shallowest is last.
    while waiting:
        folder = waiting.pop()
        for path in volume.children(folder):
            inherited = _inside(fates[folder], fate(path))
            if inherited is not fates[path]:
                fates[path] = inherited
                waiting.append(path)
    return fates


def _hosts_folder(now: Situation, fate: Fate, contents: set[Fate]) -> Fate:
    """For a folder that the volume lacks. It leaves the host only if all that it holds does."""
    if fate in HOST_WINS or fate is Fate.IGNORE:
        return fate
    if contents & HOST_WINS:
        return Fate.CONFLICT if now.volume else Fate.SEND
    if fate is not Fate.FETCH or contents <= {Fate.FETCH}:
        return fate
    if contents & HOLDING:
        return Fate.HOLD
    return Fate.CONFLICT if now.volume else Fate.AGREE  # What never crosses keeps it there.


def _volumes_folder(now: Situation, fate: Fate, contents: set[Fate]) -> Fate:
    """For a folder that the host lacks. It is made again if code has put something new in it."""
    holds_new_work = Fate.FETCH in contents or contents & HOLDING
    if now.host or not holds_new_work or fate is Fate.FETCH or fate in HOLDING:
        return fate
    return {Rule.ORDINARY: Fate.FETCH, Rule.REVIEW: Fate.HOLD}.get(now.rule, fate)


def _inside(folder: Fate, fate: Fate) -> Fate:
    """For a path in a folder that the host lacks."""
    if folder in HOST_WINS and fate not in HOST_WINS and fate is not Fate.AGREE:
        return Fate.SEND if fate is Fate.IGNORE else Fate.CONFLICT
    if fate is Fate.FETCH and folder is not Fate.FETCH:
        return Fate.HOLD if folder in HOLDING else Fate.STAY
    return fate


def mode_in_volume(host_mode: int, is_folder: bool) -> int:
    return host_mode | (0o700 if is_folder else 0o400)


def mode_on_host(mode: int, is_folder: bool, umask: int, old: tuple[int, int] | None) -> int:
    """`old` is the host's mode and the volume's, as they were before code changed the latter."""
    mode = mode & 0o777 | (0o700 if is_folder else 0o400)
    if old is None:
        # Code's own umask took the right to write from the others. Here the caller's decides.
        return (mode | (mode & 0o044) >> 1 if mode & 0o200 else mode) & ~umask
    on_host, in_volume = old
    added, removed = mode & ~in_volume, in_volume & ~mode
    return on_host & ~removed | added & ~umask

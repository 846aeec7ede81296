"""What crossed during one call, and what did not, for its result."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from cellblock.injected.volume.listing import parent_of
from cellblock.models.files import Change, ChangeKind
from cellblock.models.notices import Notice
from cellblock.workspace.opener import shown

MAX_CHANGES = 200
MAX_NAMED = 5


class Report:
    """It is filled by any number of passes, and tells their net effect."""

    def __init__(self) -> None:
        self.crossed: dict[str, ChangeKind] = {}
        self.held: dict[str, ChangeKind] = {}
        self.conflicts: set[str] = set()
        self.undone: set[str] = set()
        self.stayed: set[str] = set()
        self.not_saved: dict[str, str] = {}  # With the reason.
        self.not_sent: dict[str, str] = {}
        self.has_every_failure = False  # Then any earlier one that it lacks has been overcome.

    def add_crossed(self, path: str, kind: ChangeKind) -> None:
        """Note a change that reached the host. A path created and then deleted is left out."""
        self.held.pop(path, None)
        earlier = self.crossed.pop(path, None)
        if earlier == "created" and kind != "deleted":
            self.crossed[path] = "created"
        elif earlier == "deleted":
            self.crossed[path] = "modified"
        elif earlier != "created":
            self.crossed[path] = kind

    def add(self, later: "Report") -> None:
        """Merge in the report of a later pass."""
        for path, kind in later.crossed.items():
            self.add_crossed(path, kind)
        self.held |= later.held
        self.conflicts |= later.conflicts
        self.undone |= later.undone
        self.stayed |= later.stayed
        if later.has_every_failure:
            self.not_saved, self.not_sent = {}, {}
        self.not_saved |= later.not_saved
        self.not_sent |= later.not_sent

    def changes(self) -> list[Change]:
        """The held ones first, so that the bound never hides them behind the others."""
        rows = [(path, self.held[path], True) for path in _innermost(self.held)]
        rows += [(path, self.crossed[path], False) for path in _innermost(self.crossed)]
        return [
            Change(path=_shown(p), kind=kind, held=held) for p, kind, held in rows[:MAX_CHANGES]
        ]

    def notices(self) -> Iterator[Notice]:
        """One that sums up the changes, and one for each reason that a path did not cross."""
        if self.crossed:
            paths = _innermost(self.crossed)
            counts: Counter[str] = Counter(self.crossed[path] for path in paths)
            fields = {kind: counts[kind] for kind in ("created", "modified", "deleted")}
            kinds = [kind for kind in fields if kind in counts]
            sums = [f"{k} {_named([p for p in paths if self.crossed[p] == k])}" for k in kinds]
            yield Notice("files_changed", f"Files: {'; '.join(sums)}.", **fields)
        sentences = {
            "files_held": (
                _innermost(self.held),
                "Held for review: {}. Code sees these changes, but the user's folder gets them "
                "only once the user applies them (`cellblock files diff --held` shows them, and "
                "`cellblock files apply` applies them).",
            ),
            "files_conflict": (
                _innermost(self.conflicts),
                "The user's folder also changed {}, and its version stays. What the sandbox had "
                "is in the history. Read it again before changing it.",
            ),
            "files_undone": (
                _innermost(self.undone),
                "Changes to {} were undone: the workspace's read_only and hide lists protect it.",
            ),
            "files_not_shared": (
                _innermost(self.stayed),
                "The user's folder will not get {}: such names are for secrets, and never cross.",
            ),
        }
        for code, (paths, sentence) in sentences.items():
            if paths:
                yield Notice(code, sentence.format(_named(paths)), **_fields(paths))
        failures = {
            "files_not_saved": (self.not_saved, "The user's folder did not get the change to"),
            "files_not_sent": (self.not_sent, "The sandbox did not get the user's version of"),
        }
        for code, (reasons, opening) in failures.items():
            if reasons:
                paths = sorted(reasons)
                reason = shown((reasons[paths[0]],))
                text = f"{opening} {_named(paths)} ({reason}). Each call tries again."
                yield Notice(code, text, reason=reason, **_fields(paths))


def amount(size: int) -> str:
    if size >= 1 << 30:
        return f"{size / (1 << 30):.1f} GiB"
    return f"{size / (1 << 20):.1f} MiB"


def listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def _innermost(paths: Collection[str]) -> list[str]:
    """A folder goes without saying when something in it is named."""
    return sorted(set(paths) - set(map(parent_of, paths)))


def _shown(path: str) -> str:
    return shown(tuple(path.split("/")))


def _named(paths: Sequence[str]) -> str:
    names = [_shown(path) for path in paths[:MAX_NAMED]]
    names = [name if len(name) <= 120 else f"...{name[-117:]}" for name in names]
    if len(paths) > MAX_NAMED:
        names.append(f"{len(paths) - MAX_NAMED:,} more")
    return listed(names)


def _fields(paths: Sequence[str]) -> dict[str, object]:
    return {"paths": [_shown(path) for path in paths[:MAX_NAMED]], "count": len(paths)}

"""Which rule applies to a path in the workspace. Nothing here touches a file."""

from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

from cellblock.errors import InvalidSetting
from cellblock.workspace import defaults, secret_content
from cellblock.workspace.globs import Globs, fold, folded
from cellblock.workspace.opener import Parts

MAX_CACHED_FOLDERS = 50_000


class Rule(IntEnum):
    """What crosses between the host and the sandbox. Where several apply, the highest does."""

    ORDINARY = 0
    DIRECT = 1
    REVIEW = 2
    READ_ONLY = 3
    LOCAL = 4  # Each side keeps its own: virtualenvs, caches and editors' drafts.
    HIDDEN = 5


# The rules that protect a path, and the setting in which `!` lifts each.
SETTING_OF = {Rule.REVIEW: "review", Rule.READ_ONLY: "read_only", Rule.HIDDEN: "hide"}


class Rules:
    """The four lists, applied to names.

    A folder's rule covers all that is in it, so a path's rule is the highest of its own and its
    folders'. What names alone cannot tell, such as where a repository keeps its hooks, is given
    with `protect` and `mark`; `HostRules` finds it.
    """

    def __init__(
        self,
        root: Path,
        *,
        hide: Sequence[str] = (),
        read_only: Sequence[str] = (),
        review: Sequence[str] = (),
        direct: Sequence[Parts] = (),
    ) -> None:
        self.root, self.direct = root, list(direct)
        self._hide = Globs(root, [*defaults.HIDE, *hide])
        self._owners_hide = Globs(root, hide)
        self._read_only = Globs(
            root, [*defaults.READ_ONLY, *defaults.own_install(root), *read_only]
        )
        self._review = Globs(root, [*defaults.REVIEW, *review])
        if self._hide.decide(()):
            raise InvalidSetting(
                "Bad setting: hide names the whole workspace. Use an empty folder."
            )
        self._direct = {folded(folder) for folder in direct}
        self._protected: dict[Parts, Rule] = {}
        self._markers: dict[Parts, frozenset[str]] = {}
        self._folders: dict[Parts, tuple[Parts, Rule]] = {}
        self.revision = 0  # Grows whenever an answer may have changed.

    def of(self, parts: Parts, is_folder: bool = False) -> Rule:
        """The rule for a path, whether or not it exists."""
        if is_folder or not parts:
            return self._folder(parts)[1]
        above, inherited = self._folder(parts[:-1])
        return max(inherited, self._own((*above, fold(parts[-1])), parts[-1], is_folder=False))

    def sniff_bytes(self, parts: Parts) -> int:
        """How much of a file's start `is_secret` needs."""
        is_pem = ".pem" in parts[-1].lower()
        return secret_content.PEM_SNIFF_BYTES if is_pem else secret_content.SNIFF_BYTES

    def is_secret(self, parts: Parts, head: bytes) -> bool:
        """Whether a host's file that starts with `head` is hidden for what it holds."""
        path = (*self._folder(parts[:-1])[0], _original(fold(parts[-1])))
        if not secret_content.holds_secret(path, head):
            return False
        # Lifting `.git` shows the history. It must not show a password in the configuration too.
        depths = [len(path)] if ".git" in path else range(1, len(path) + 1)
        return not any(self._owners_hide.decide(path[:depth]) is False for depth in depths)

    def is_direct(self, parts: Parts) -> bool:
        """Whether a `direct` folder covers a path, whatever else does."""
        return self._is_in_direct(folded(parts))

    def is_on_the_way(self, parts: Parts) -> bool:
        """Whether a symlink here could put an unprotected file at a protected path."""
        path = folded(parts)
        is_above = any(protected[: len(path)] == path for protected in list(self._protected))
        return is_above or self._read_only.reaches_into(path) or self._review.reaches_into(path)

    def is_lifted(self, parts: Parts, rule: Rule) -> bool:
        """Whether the settings say, with `!`, that `rule` is not for this path."""
        globs = {Rule.HIDDEN: self._owners_hide, Rule.READ_ONLY: self._read_only}
        return globs.get(rule, self._review).decide(folded(parts)) is False

    def protect(self, parts: Parts, rule: Rule | None) -> None:
        """Give a path a rule that its name does not, unless it is lifted. None takes that back."""
        path = folded(parts)
        if rule is None:
            if self._protected.pop(path, None):
                self._start_afresh()
        elif rule > self._protected.get(path, Rule.ORDINARY) and not self.is_lifted(parts, rule):
            self._protected[path] = rule
            self._start_afresh()

    def mark(self, folder: Parts, markers: frozenset[str]) -> None:
        """Say which of `LOCAL_MARKERS` a folder holds."""
        if not folder or not (markers or self._markers):
            return
        if markers != self._markers.get(folded(folder), frozenset()):
            self._markers[folded(folder)] = markers
            self._start_afresh()

    def _start_afresh(self) -> None:
        # A new dictionary, so that another thread cannot put an outdated answer back.
        self._folders = {}
        self.revision += 1

    def _folder(self, parts: Parts) -> tuple[Parts, Rule]:
        """A folder's folded path and its rule."""
        cache = self._folders
        if parts in cache:
            return cache[parts]
        if len(cache) > MAX_CACHED_FOLDERS:
            cache.clear()
        path, rule = cache.get(parts[:-1]) or ((), self._root_rule())
        for name in parts[len(path) :]:
            path = (*path, fold(name))
            rule = max(rule, self._own(path, name, is_folder=True))
        cache[parts] = path, rule
        return path, rule

    def _root_rule(self) -> Rule:
        if self._read_only.decide(()):
            return Rule.READ_ONLY
        if self._review.decide(()):
            return Rule.REVIEW
        return Rule.DIRECT if () in self._direct else Rule.ORDINARY

    def _own(self, path: Parts, name: str, is_folder: bool) -> Rule:
        """What the lists say of a folded path, whatever they say of the folders above it."""
        markers = self._markers.get(path) if is_folder else None
        is_environment = bool(markers and markers & defaults.ENVIRONMENT_MARKERS)
        is_virtualenv_named_env = is_environment and path[-1] == ".env"
        if self._is_hidden(path) and not is_virtualenv_named_env:
            return Rule.HIDDEN
        rule = self._protected.get(path, Rule.ORDINARY)
        is_local = (
            markers
            or path[-1] in defaults.LOCAL_FOLDERS
            or defaults.EDITORS_DRAFT.fullmatch(name)
            or (".git" in path and defaults.GITS_DRAFT.fullmatch(name))
        )
        if is_local and not self._is_in_direct(path):
            return max(rule, Rule.LOCAL)
        if self._read_only.decide(path):
            return max(rule, Rule.READ_ONLY)
        if ".git" in path:
            rule = max(rule, self._in_git(path, is_folder))
        needs_review = self._review.decide(path)
        if needs_review is None:
            # Git takes any folder with a HEAD, objects and refs for a repository, and obeys it.
            is_git_head = path[-1] == "head" and not is_folder and ".git" not in path
            needs_review = is_git_head or is_environment
        if needs_review:
            return max(rule, Rule.REVIEW)
        return max(rule, Rule.DIRECT) if path in self._direct else rule

    def _is_hidden(self, path: Parts) -> bool:
        hidden = self._hide.decide(path)
        if hidden is None and (original := _original(path[-1])) != path[-1]:
            hidden = self._hide.decide((*path[:-1], original))
        return bool(hidden)

    def _is_in_direct(self, path: Parts) -> bool:
        return any(path[: len(folder)] == folder for folder in self._direct)

    def _in_git(self, path: Parts, is_folder: bool) -> Rule:
        """What is still protected in a `.git` that has been lifted."""
        depth = path.index(".git") + 1
        repository, inside = path[:depth], path[depth:]
        if self._read_only.decide((*repository, "config")) is False:
            return Rule.ORDINARY  # All of it is lifted, as `direct` needs.
        if depth > 1 or self._read_only.decide(repository):
            return Rule.READ_ONLY
        if not inside:
            return Rule.ORDINARY if is_folder else Rule.READ_ONLY
        if self._is_in_direct(path):
            return Rule.READ_ONLY
        if inside[0] in defaults.GIT_PLANS:
            return Rule.REVIEW
        names_other_repositories = inside[0] == "objects" and inside[-1].endswith("alternates")
        if defaults.GIT_DATA.fullmatch(inside[0]) and not names_other_repositories:
            return Rule.ORDINARY
        return Rule.READ_ONLY


def _original(name: str) -> str:
    """The name of the file that this is a draft or a backup of, or else the name itself."""
    copy = defaults.COPY_OF.fullmatch(name)
    return copy[copy.lastindex or 0] if copy else name

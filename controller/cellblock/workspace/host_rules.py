"""The rules of one real folder: those of the lists, and what only a look at the host can add."""

import hashlib
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from cellblock.errors import CellblockError, InvalidSetting, Refused
from cellblock.workspace import defaults, git, secret_content
from cellblock.workspace.globs import fold
from cellblock.workspace.opener import (
    MOUNT_POINT,
    Parts,
    explained,
    locate,
    regular_files,
    shown,
    within,
)
from cellblock.workspace.rules import SETTING_OF, Rule, Rules

GIT_LAYOUT = frozenset({"HEAD", "objects", "refs"})
GIT_BULK = frozenset({"objects", "refs", "logs", "lfs", "rr-cache"})
# `refresh` walks a small tree again once this many times the last walk's length has passed, and
# a tree whose walk a caller would notice only every few minutes.
REST_PER_WALK = 20
NOTICED_SECONDS = 0.1
LONG_REST_SECONDS = 300
MAX_SNIFFED_FOR_A_LIST = 2000
MAX_COMPARED_FILES = 1000
MAX_COMPARED_BYTES = 1 << 20


class HostRules(Rules):
    """Rules that know the host's symlinks, virtualenvs and repositories.

    `learn` must hear of each path that changes on the host before that path is judged. A protection
    that comes from a symlink or from git's configuration is never taken back, since both go missing
    for a moment whenever an editor saves them. All but `of` and `check_direct` block.
    """

    def __init__(
        self,
        root: Path,
        memos: Path,
        *,
        hide: Sequence[str] = (),
        read_only: Sequence[str] = (),
        review: Sequence[str] = (),
        direct: Sequence[str] = (),
    ) -> None:
        folders = sorted({_direct_folder(root, name) for name in direct})
        super().__init__(root, hide=hide, read_only=read_only, review=review, direct=folders)
        self._memos = memos
        # What a repository was checked against.
        self._fingerprint = [secret_content.VERSION, *defaults.HIDE, *hide]
        self._lock = threading.RLock()
        self._links: set[Parts] = set()
        self._hidden_targets: set[Parts] = set()  # Of symlinks.
        self._hidden_by_name: set[Parts] = set()
        self._repositories: dict[Parts, git.Repository] = {}
        self._unsafe_repositories: dict[Parts, str] = {}
        self._config_stamps: dict[Path | None, object] = {}
        self._exposed: dict[Parts, Rule] = {}  # Protected, and yet under a direct folder.
        self._reported_revision = 0
        self._next_walk: float | None = None

    def learn(self, changed: Iterable[Parts] | None) -> bool:
        """Look at these paths, or at all. True means that other paths' rules may have changed."""
        with self._lock:
            if changed is None or self._next_walk is None:
                self._survey_everything()
            else:
                self._survey(changed)
            is_news = self.revision != self._reported_revision
            self._reported_revision = self.revision
            return is_news

    def refresh(self) -> None:
        """Catch up, for a caller who is told of no changes. It does nothing if it just has."""
        with self._lock:
            if self._next_walk is None or time.monotonic() >= self._next_walk:
                self._survey_everything()

    def link_is_safe(self, parts: Parts, target: str) -> bool:
        """Whether a symlink that code made may be made on the host."""
        names = [name for name in target.split("/") if name not in ("", ".")]
        # After a name, `..` leads wherever a later symlink of that name makes it lead.
        climbs = names.count("..")
        if target.startswith("/") or names[:climbs] != [".."] * climbs or self.is_on_the_way(parts):
            return False
        try:
            with locate(self.root, os.path.normpath(os.path.join(*parts[:-1], target))) as place:
                passed = [place.parts, *place.links]
        except CellblockError:
            return False
        rules = [self.of(path, is_folder) for path in passed for is_folder in (False, True)]
        return not any(rule in SETTING_OF for rule in rules if rule > self.of(()))

    def check_direct(self) -> None:
        """Raise `Refused` while a direct folder covers a path that another list protects."""
        exposed = sorted(self._exposed.copy().items())
        if not exposed:
            return
        cures = [f"{SETTING_OF[rule]}: {_lifting(path, rule)}" for path, rule in exposed[:5]]
        more = f" and {len(exposed) - 5} more" if len(exposed) > 5 else ""
        raise Refused(
            f"Nothing ran, because direct covers {', '.join(shown(p) for p, _ in exposed[:5])}"
            f"{more}, and a direct folder can protect nothing. Name a narrower folder in direct, "
            f"move what is protected out of it, or lift the protection ({'; '.join(cures)})."
        )

    def hidden(self) -> Iterator[tuple[Parts, str]]:
        """What is hidden now, and why: repositories, then the rest from the top down."""
        with self._lock:
            self.refresh()
            unsafe = dict(self._unsafe_repositories)
        yield from unsafe.items()
        sniffed = 0
        for parts, entry, rule in self._walk(()):
            if rule is Rule.HIDDEN and parts not in unsafe:
                is_target = parts in self._hidden_targets
                yield parts, "a hidden symlink leads to it" if is_target else "its name"
            elif rule < Rule.LOCAL and entry.is_file(follow_symlinks=False):
                sniffed += 1
                is_likely = entry.name.endswith((".pem", ".key"))
                if (is_likely or sniffed <= MAX_SNIFFED_FOR_A_LIST) and self._holds_secret(parts):
                    yield parts, "it holds a key or a password"

    def _survey_everything(self) -> None:
        started = time.monotonic()
        self._survey([()])
        self._read_config(None, self.root)
        for above in self.root.parents:
            self._read_config(above / ".git/config", above)
        seconds = time.monotonic() - started
        rest = seconds * REST_PER_WALK if seconds < NOTICED_SECONDS else LONG_REST_SECONDS
        self._next_walk = time.monotonic() + rest

    def _survey(self, changed: Iterable[Parts]) -> None:
        # Nobody reports changes inside a hidden folder, so these are asked again unprompted.
        repositories = {
            folder for folder in self._unsafe_repositories if self._repositories[folder].may_clear()
        }
        walked: Parts | None = None
        links_changed = False
        for parts in sorted(() if path == ("",) else path for path in changed):
            if walked is not None and parts[: len(walked)] == walked:
                continue
            inside = [known for known in self._repositories if parts[: len(known)] == known]
            repositories.update(inside)
            if parts and parts[-1] in defaults.LOCAL_MARKERS | GIT_LAYOUT:
                self._note_folder(parts[:-1], _listing(self._path(parts[:-1])), repositories)
            try:
                mode = (os.lstat if parts else os.stat)(self._path(parts)).st_mode
            except OSError:
                repositories.update(r for r in self._repositories if r[: len(parts)] == parts)
                continue
            links_changed |= stat.S_ISLNK(mode) or stat.S_ISDIR(mode)
            self._note(parts, self.of(parts, stat.S_ISDIR(mode)), stat.S_ISLNK(mode))
            if stat.S_ISDIR(mode) and not _is_git_bulk(parts):
                walked = parts
                for path, entry, rule in self._walk(parts, repositories):
                    if rule is not Rule.ORDINARY:
                        self._note(path, rule, entry.is_symlink())
        if links_changed:
            checked_against = len(self._hidden_targets)
            self._follow_links()
            if len(self._hidden_targets) > checked_against:
                repositories.update(self._repositories)
                self._repositories = {}
        for folder in repositories:
            self._check_repository(folder)
        self._exposed = {
            path: rule for path, rule in self._exposed.items() if self._is_exposed(path)
        }

    def _walk(
        self, top: Parts, repositories: set[Parts] | None = None
    ) -> Iterator[tuple[Parts, os.DirEntry[str], Rule]]:
        """Each entry under `top`, level by level. Given `repositories`, it notes each folder."""
        pending = deque([top])
        while pending:
            folder = pending.popleft()
            entries = _listing(self._path(folder))
            if repositories is not None:
                self._note_folder(folder, entries, repositories)
            if self.of(folder, is_folder=True) >= Rule.LOCAL:
                continue
            for name, entry in entries.items():
                parts, is_folder = (*folder, name), entry.is_dir(follow_symlinks=False)
                if is_folder and name == ".env" and repositories is not None:
                    self._note_folder(parts, _listing(entry.path), repositories)
                rule = self.of(parts, is_folder)
                yield parts, entry, rule
                is_dull = name in defaults.LOCAL_FOLDERS or _is_git_bulk(parts)
                if is_folder and (not is_dull or name == ".venv"):
                    pending.append(parts)

    def _note_folder(
        self, folder: Parts, entries: dict[str, os.DirEntry[str]], repositories: set[Parts]
    ) -> None:
        self.mark(folder, defaults.LOCAL_MARKERS.intersection(entries))
        if folder and entries.keys() >= GIT_LAYOUT:
            repositories.add(folder)
            if ".git" not in folder:
                self.protect(folder, Rule.READ_ONLY)
        if self.direct:
            self._note(folder, self.of(folder, is_folder=True), is_link=False, is_folder=True)

    def _note(self, parts: Parts, rule: Rule, is_link: bool, is_folder: bool = False) -> None:
        if is_link and rule in SETTING_OF and rule > self.of(()):
            self._links.add(parts)
        if rule is Rule.HIDDEN:
            self._hidden_by_name.add(parts)
        if not self.direct or not self.is_direct(parts):
            return
        is_part_of_an_environment = not defaults.LOCAL_FOLDERS.isdisjoint(parts[:-1])
        if is_part_of_an_environment or not defaults.LOCAL_MARKERS.isdisjoint(parts):
            return
        if rule is Rule.DIRECT and not is_folder and self._is_likely_secret(parts):
            rule = Rule.HIDDEN
        is_outermost = parts in self.direct or self.of(parts[:-1], is_folder=True) < rule
        if rule in SETTING_OF and is_outermost:
            self._exposed[parts] = rule

    def _is_exposed(self, parts: Parts) -> bool:
        path = self._path(parts)
        if not os.path.lexists(path):
            return False
        return self.of(parts, os.path.isdir(path)) in SETTING_OF or self._is_likely_secret(parts)

    def _is_likely_secret(self, parts: Parts) -> bool:
        is_likely = bool(parts) and secret_content.is_likely_place(fold(parts[-1]))
        return is_likely and self._holds_secret(parts)

    def _holds_secret(self, parts: Parts) -> bool:
        try:
            with locate(self.root, "/".join(parts)) as place, place.open() as file:
                head = file.read(self.sniff_bytes(parts))
                return not place.links and self.is_secret(parts, head)
        except (CellblockError, OSError):
            return False

    def _follow_links(self) -> None:
        """A protected symlink protects its target, and each symlink on the way there."""
        for link in self._links:
            self._protect_path("/".join(link), self.of(link))

    def _protect_path(self, path: str, rule: Rule) -> None:
        with suppress(CellblockError), locate(self.root, path) as place:
            # A symlink to the root cannot make a secret of everything, nor need it.
            for parts in filter(None, (place.parts, *place.links)):
                if self.of(parts) < rule:
                    self.protect(parts, rule)
                    if rule is Rule.HIDDEN:
                        self._hidden_targets.add(parts)
                    self._note(parts, self.of(parts), is_link=False)

    def _check_repository(self, folder: Parts) -> None:
        worktree = folder[:-1]
        if ".git" in worktree:  # That of the submodule a/b is .git/modules/a/b.
            depth = folder.index(".git")
            worktree = (
                *folder[:depth],
                *(name for name in folder[depth + 1 :] if name != "modules"),
            )
        path = Path(self._path(folder))
        for name in ("config", "config.worktree"):
            self._read_config(path / name, Path(self._path(worktree)))
        if folder not in self._repositories:
            terms = [folder, self._fingerprint, sorted(self._hidden_targets)]
            memo = hashlib.sha256(ascii(terms).encode()).hexdigest()[:16]
            self._repositories[folder] = git.Repository(path, worktree, self, self._memos / memo)
        if self.is_lifted(folder, Rule.HIDDEN):
            return
        if reason := self._repositories[folder].why_unsafe(self._hidden_files):
            self._unsafe_repositories[folder] = shown((reason,))
            self.protect(folder, Rule.HIDDEN)
            self._note(folder, Rule.HIDDEN, is_link=False)
        elif self._unsafe_repositories.pop(folder, None):
            self.protect(folder, None)
            self._survey([folder])

    def _read_config(self, config: Path | None, worktree: Path) -> None:
        try:
            status = config and config.stat()
        except OSError:
            return
        stamp = status and (status.st_ino, status.st_size, status.st_ctime_ns)
        if self._config_stamps.get(config, "unread") == stamp:
            return
        self._config_stamps[config] = stamp
        for path in git.obeyed_paths(config, worktree):
            for inside in self._in_workspace(path):
                self._protect_path(inside, Rule.REVIEW)

    def _in_workspace(self, path: str) -> list[str]:
        inside = within(self.root, path)
        if inside == "":
            return list(defaults.GIT_HOOKS)
        if inside is not None:
            return [inside]
        if str(self.root) != MOUNT_POINT:
            return []
        # In a container, the host's name for the workspace is not known. Any ending may be ours.
        names = path.split("/")
        endings = ("/".join(names[start:]) for start in range(1, len(names)))
        return [ending for ending in endings if (self.root / ending).exists()][:1]

    def _hidden_files(self) -> Iterator[tuple[str, bytes]]:
        for parts in self._hidden_by_name - self._unsafe_repositories.keys():
            path = "/".join(parts)
            with suppress(CellblockError, OSError), locate(self.root, path) as place:
                with place.open() as file:
                    yield path, file.read(MAX_COMPARED_BYTES)
                continue
            for name, file in islice(regular_files(self.root, path), MAX_COMPARED_FILES):
                yield f"{path}/{name}", file.read(MAX_COMPARED_BYTES)

    def _path(self, parts: Parts) -> str:
        return "/".join((str(self.root), *parts))


def _listing(path: str) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return {entry.name: entry for entry in entries}
    except OSError:
        return {}


def _is_git_bulk(parts: Parts) -> bool:
    return ".git" in parts and not GIT_BULK.isdisjoint(parts[parts.index(".git") :])


def _lifting(path: Parts, rule: Rule) -> str:
    if rule is Rule.READ_ONLY and ".git" in path:
        return f"!{shown(path[: path.index('.git') + 1])}/**"
    return f"!{shown(path)}"


def _direct_folder(root: Path, name: str) -> Parts:
    try:
        with locate(root, name.strip()) as place, explained(name):
            status = place.status()
            if status is not None and stat.S_ISDIR(status.st_mode):
                return place.parts
    except CellblockError as error:
        raise InvalidSetting(f"Bad setting: direct: {error}") from None
    raise InvalidSetting(
        f"Bad setting: direct names {name!r}, which is no folder in {root}. It takes folders that "
        "exist, such as data or . for the whole workspace, and no globs."
    )

"""What a git repository means for the rules: where its hooks are, and whether it holds secrets.

Git obeys a repository's configuration, and that can name programs. So git never runs in the user's
repository. It runs in an empty one of ours, and is only shown the other's objects and index.
"""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from cellblock.storage import private_folder, replace_file
from cellblock.workspace.opener import Parts
from cellblock.workspace.rules import Rule, Rules

# A private key of 16,384 bits takes 13 kB.
MAX_SNIFFED_BLOB = 16 << 10
SHA256_DIGITS = 64
RECHECK_SECONDS = 2

HiddenFiles = Callable[[], Iterable[tuple[str, bytes]]]  # Each one's path and content.


def obeyed_paths(config: Path | None, worktree: Path) -> Iterator[str]:
    """The folders of hooks that a configuration names, and the files that it includes.

    None stands for the user's own configuration, which applies to every repository.
    """
    source = ["--global"] if config is None else ["--file", str(config)]
    wanted = r"^(core\.hookspath|include(if\..*)?\.path)$"
    command = ["git", "config", *source, "--includes", "--null", "--get-regexp", wanted]
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(command, cwd="/", capture_output=True, timeout=10).stdout
        for setting in os.fsdecode(listed).split("\0")[:-1]:
            key, _, value = setting.partition("\n")
            base = worktree if key == "core.hookspath" else config and config.parent
            if base and value:
                yield os.path.normpath(base / os.path.expanduser(value))


class Repository:
    """A repository's own folder, such as `.git`, and what has been checked in it so far.

    Packs and loose objects never change, so each is checked once, and `memo` remembers that from
    one process to the next. The memo is a cache: it may be deleted at any time.
    """

    def __init__(self, folder: Path, worktree: Parts, rules: Rules, memo: Path) -> None:
        self._folder, self._worktree, self._rules, self._memo = folder, worktree, rules, memo
        self._environment: dict[str, str] = {}
        self._checked: set[str] = set()
        self._asked_at = 0.0
        self._leak: tuple[str, str] | None = None  # A blob's id and its path.
        with suppress(OSError, ValueError, TypeError):
            checked, leak = json.loads(memo.read_bytes())
            self._checked, self._leak = set(checked), leak and tuple(leak)

    def why_unsafe(self, hidden_files: HiddenFiles) -> str | None:
        """How the history would give back a hidden file, or None if it would not."""
        self._asked_at = time.monotonic()
        if shutil.which("git") is None:
            return "git is not installed, so its history cannot be checked for secrets"
        # The host's own git may be in the middle of packing, or of adding.
        for pause in (0, 0.1):
            time.sleep(pause)
            with suppress(OSError, subprocess.CalledProcessError):
                return self._check(hidden_files)
        return "git cannot read it, so its history cannot be checked for secrets"

    def may_clear(self) -> bool:
        """Whether it was unsafe for a reason that passes, and long enough ago to ask again."""
        return self._leak is None and time.monotonic() > self._asked_at + RECHECK_SECONDS

    def _check(self, hidden_files: HiddenFiles) -> str | None:
        stores = set(self._stores())
        if not stores or (stores <= self._checked and self._leak is None):
            return None
        with self._own_repository(stores):
            if self._leak is None or not any(self._describe([self._leak[0]])):
                was_adding = (self._folder / "index.lock").exists()
                self._leak, unnamed = self._search(stores - self._checked)
                staged = None if self._leak else _staged_once(unnamed, hidden_files)
                if staged and was_adding:  # The index may be about to give it an innocent name.
                    return f"its history holds {staged[1]}"
                self._leak = self._leak or staged
                if self._leak is None:
                    self._checked = stores
                self._save_memo()
        return self._leak and f"its history holds {self._leak[1]}"

    def _save_memo(self) -> None:
        with suppress(OSError):
            private_folder(self._memo.parent)
            replace_file(self._memo, json.dumps([sorted(self._checked), self._leak]).encode())

    def _stores(self) -> Iterator[str]:
        """The name of each pack, and the id of each loose object."""
        for folder in _names(self._folder / "objects"):
            for name in _names(self._folder / "objects" / folder):
                if folder == "pack" and name.endswith(".pack") and name.startswith("pack-"):
                    yield name
                elif len(folder) == 2 and name.isalnum():
                    yield folder + name

    def _search(self, stores: set[str]) -> tuple[tuple[str, str] | None, set[str]]:
        """The first hidden blob among these, and else the blobs that have no path."""
        commits, sizes = [], {}
        for object_id, kind, size in self._describe(self._ids(stores)):
            if kind == "commit":
                commits.append(object_id)
            elif kind == "blob" and size:
                sizes[object_id] = size
        paths: dict[str, str] = {}
        for object_id, path in self._named_blobs(commits):
            if object_id in sizes:
                if self._rules.of(self._in_workspace(path)) is Rule.HIDDEN:
                    return (object_id, path), set()
                paths[object_id] = path
        small = (object_id for object_id, size in sizes.items() if size <= MAX_SNIFFED_BLOB)
        with self._git("cat-file", "--batch", "--buffer", lines=small) as blobs:
            for header in blobs:
                object_id, _, size_text = header.decode().split()
                path = paths.get(object_id, "a private key")
                if self._rules.is_secret(self._in_workspace(path), blobs.read(int(size_text) + 1)):
                    return (object_id, path), set()
        return None, sizes.keys() - paths.keys()

    def _in_workspace(self, path: str) -> Parts:
        return (*self._worktree, *path.split("/"))

    def _ids(self, stores: set[str]) -> Iterator[str]:
        for name in stores:
            if not name.endswith(".pack"):
                yield name
                continue
            index = (self._folder / "objects/pack" / name).with_suffix(".idx")
            if not index.is_file():
                raise OSError("A pack has no index yet.")
            with index.open("rb") as file, self._git("show-index", stdin=file) as listed:
                yield from (line.split()[1].decode() for line in listed)

    def _describe(self, ids: Iterable[str]) -> Iterator[tuple[str, str, int]]:
        with self._git("cat-file", "--batch-check", "--buffer", lines=ids) as described:
            for line in described:
                fields = line.decode().split()
                if fields[1] != "missing":
                    yield fields[0], fields[1], int(fields[2])

    def _named_blobs(self, commits: list[str]) -> Iterator[tuple[str, str]]:
        """Ids and their paths, in the index and then in these commits."""
        if (self._folder / "index").is_file():
            with self._git("ls-files", "--stage", "-z") as listed:
                for entry in os.fsdecode(listed.read()).split("\0")[:-1]:
                    facts, _, path = entry.partition("\t")
                    yield facts.split()[1], path
        options = ("--objects", "--no-walk", "--missing=allow-any", "--ignore-missing", "--stdin")
        with self._git("rev-list", *options, lines=commits) as listed:
            for line in listed:
                object_id, _, path = os.fsdecode(line[:-1]).partition(" ")
                yield object_id, path

    @contextmanager
    def _own_repository(self, stores: set[str]) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="cellblock-git-") as folder:
            (Path(folder) / "refs").mkdir()
            (Path(folder) / "HEAD").write_text("ref: refs/heads/none\n")
            if any(len(name) >= SHA256_DIGITS for name in stores):
                config = "[core]\nrepositoryformatversion=1\n[extensions]\nobjectformat=sha256\n"
                (Path(folder) / "config").write_text(config)
            self._environment = {
                "PATH": os.environ.get("PATH", os.defpath),
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_DIR": folder,
                "GIT_OBJECT_DIRECTORY": str(self._folder / "objects"),
                "GIT_INDEX_FILE": str(self._folder / "index"),
            }
            yield

    @contextmanager
    def _git(
        self, *arguments: str, lines: Iterable[str] = (), stdin: IO[bytes] | None = None
    ) -> Iterator[IO[bytes]]:
        """Git's output, as it comes. Its input is a file, so that neither waits for the other."""
        with tempfile.TemporaryFile() as given:
            given.writelines(f"{line}\n".encode() for line in lines)
            given.seek(0)
            with subprocess.Popen(
                ["git", *arguments],
                cwd=self._environment["GIT_DIR"],
                env=self._environment,
                stdin=stdin or given,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            ) as git:
                assert git.stdout is not None
                yield git.stdout
                was_read_to_the_end = not git.stdout.read(1)
            if git.returncode and was_read_to_the_end:
                raise subprocess.CalledProcessError(git.returncode, git.args)


def _staged_once(unnamed: set[str], hidden_files: HiddenFiles) -> tuple[str, str] | None:
    """`git add .env` leaves a blob behind, even after `git reset`. Only its content names it."""
    if not unnamed:
        return None
    algorithm = "sha256" if len(next(iter(unnamed))) == SHA256_DIGITS else "sha1"
    for path, content in hidden_files():
        for stored in {content, content.replace(b"\r\n", b"\n")}:
            blob = b"blob %d\0%s" % (len(stored), stored)
            object_id = hashlib.new(algorithm, blob).hexdigest()
            if object_id in unnamed:
                return object_id, path
    return None


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []

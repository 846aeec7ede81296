"""Random work on both sides of a workspace, with passes, undo, two controllers, races and kills.

SYNC_TEST_SECONDS=3600 makes `test_for_as_long_as_asked` try new seeds for an hour.
"""

import itertools
import os
import random
import shutil
import stat
import time
import traceback
from contextlib import suppress

import pytest

from cellblock.errors import CellblockError
from cellblock.models.files import ApplyRequest, HeldPaths, UndoRequest
from cellblock.sync.report import Report
from cellblock.workspace.changes import Changes
from projects import PRIVATE_KEY, snapshot
from syncing import Pair

PLAIN = ("a", "b", "c", os.fsdecode(b"\xff \n"))
HIDDEN, READ_ONLY, REVIEW, LOCAL = ".env", "locked", "AGENTS.md", "__pycache__"
NAMES = (*PLAIN[:3] * 5, PLAIN[3], HIDDEN, READ_ONLY, REVIEW, LOCAL)
EDITS = (
    *("write",) * 4,
    *("rewrite", "append", "mkdir", "rename") * 2,
    *("delete", "chmod", "symlink", "hard link", "swap", "key", "fifo"),
)
SECRET = b"SECRET"
STEPS = 60


def has(path, *names):
    return any(name in names for name in path.split("/"))


def is_draft(path):
    return ".cellblock-" in path


def is_plain(path):
    return not has(path, HIDDEN, READ_ONLY, REVIEW, LOCAL) and not is_draft(path)


def look(root):
    """The other side's process may be at work in it."""
    while True:
        with suppress(OSError):
            return snapshot(root)


def files(tree):
    """But for new drafts, which are no version of anything yet."""
    regular = {path: content for path, (mode, content) in tree.items() if stat.S_ISREG(mode)}
    return {path: content for path, content in regular.items() if not path.endswith(".new.tmp")}


def is_among(content, contents):
    """A version that was appended to lives on as the start of the longer one."""
    return any(other.startswith(content) for other in contents)


class Model:
    """Does the work of the user and of code, and knows what must hold whatever the engine does."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.pair = Pair(
            folder,
            has_inotify=lambda: self.random.random() < 0.8,
            read_only=[READ_ONLY],
            smallest_appended=1,
        )
        self.host, self.volume = self.pair.host, self.pair.volume
        self.changes = Changes(self.pair.workspace)
        self.numbers = itertools.count()
        self.log = []
        self.whole_versions = {b""}
        self.unseen = {}  # What the user wrote, and code cannot have seen yet.
        self.uncrossed = set()  # What code wrote, and is nowhere else yet.
        self.troubles = set()  # All that has happened since the trees were last in step.
        self.last_seen = {}  # Each side, as its own writer left it.

    def run(self):
        actions = {
            self.user_works: 30,
            self.code_works: 30,
            self.call: 14,
            self.call_begins: 4,
            self.call_is_disturbed: 18,
            self.process_dies: 2,
            self.owner_steps_in: 4,
            self.volume_is_lost: 1,
        }
        self.call()
        for action in self.random.choices(list(actions), list(actions.values()), k=STEPS):
            action()
        self.call()
        with suppress(CellblockError):
            self.changes.discard(HeldPaths(), announce=dict)
        self.call()

    # What happens.

    def user_works(self):
        before = files(look(self.host))
        self.edit(self.host)
        self.note_users_work(before)

    def note_users_work(self, before):
        self.uncrossed = {each for each in self.uncrossed if not is_among(each, before.values())}
        self.last_seen["host"] = look(self.host)
        after = files(self.last_seen["host"])
        self.whole_versions.update(after.values())
        self.unseen = {path: old for path, old in self.unseen.items() if after.get(path) == old}
        self.unseen |= {path: new for path, new in after.items() if before.get(path) != new}
        self.note("host")

    def code_works(self):
        before = files(look(self.volume)).values()
        self.forget_what_was_seen(before)
        self.edit(self.volume)
        self.last_seen["volume"] = look(self.volume)
        after = files(self.last_seen["volume"])
        self.whole_versions.update(after.values())
        self.uncrossed |= set(after.values()) - set(before)
        keys = {path for path, entry in look(self.host).items() if is_key(entry)}
        self.uncrossed &= {after[path] for path in after.keys() - keys if is_plain(path)}
        self.note("volume")

    def forget_what_was_seen(self, contents):
        self.unseen = {p: new for p, new in self.unseen.items() if not is_among(new, contents)}

    def note(self, side):
        self.troubles.add("work after a kill" if "kill" in self.troubles else side)

    def call(self):
        name = self.random.choice(["one", "two"])
        self.log.append(("call", name))
        report = self.checked_pass(name)
        assert isinstance(report, Report), report
        assert not report.not_saved and not report.not_sent, vars(report)
        self.check_convergence()
        sides = self.troubles - {"kill"}
        if sides in ({"host"}, {"volume"}):
            self.check_one_side_won(*sides)
        self.troubles = set()

    def call_begins(self):
        name = self.random.choice(["one", "two"])
        self.log.append(("call begins", name))
        assert isinstance(self.checked_pass(name, only_for_host=True), Report)
        self.troubles.add("kill")  # It too may leave work undone.
        host, volume = files(look(self.host)), files(look(self.volume))
        if "volume" not in self.troubles and len(self.troubles) <= 2 and "host" in self.troubles:
            for path, content in self.unseen.items():
                if is_plain(path) and SECRET not in content and path in host:
                    assert volume.get(path) == content, f"the call does not see {path!a}"

    def call_is_disturbed(self):
        name = self.random.choice(["one", "two"])
        paused = self.random.choice([name, name, "keeper"])
        count = self.random.randint(1, self.random.choice([10, 30, 100]))
        disturbance = self.random.choice(["kill", "kill", "host", "volume"])
        self.log.append(("call", name, "at", count, "of", paused, disturbance))
        self.checked_pass(name, (paused, count, disturbance))
        self.troubles.add("kill")

    def process_dies(self):
        name = self.random.choice(["one", "two", "keeper"])
        self.log.append(("kill", name))
        self.pair.kill(name)
        if name == "keeper" and not os.listdir(self.volume):
            self.troubles.add("lost")

    def volume_is_lost(self):
        self.log.append("the volume is lost")
        self.pair.kill("keeper")
        shutil.rmtree(self.volume)
        self.volume.mkdir()
        self.uncrossed, self.troubles = set(), {"host"}
        self.last_seen["host"] = look(self.host)

    def owner_steps_in(self):
        commands = {
            "undo": lambda: self.changes.undo(UndoRequest()),
            "apply": lambda: self.changes.apply(ApplyRequest(), announce=dict),
            "discard": lambda: self.changes.discard(HeldPaths(), announce=dict),
        }
        name = self.random.choice(list(commands))
        self.log.append(name)
        before = files(look(self.host))
        with suppress(CellblockError):
            commands[name]()
        self.check_nothing_lost(before.values())
        self.note_users_work(before)
        self.troubles.add("owner")
        self.uncrossed = self.uncrossed if name == "undo" else set()

    def edit(self, root):
        """One random change, by way of no symlink."""
        choose, tree = self.random.choice, look(root)
        existing = sorted(path for path in tree if not is_draft(path))
        folders = ["", *(p for p in existing if stat.S_ISDIR(tree[p][0]) and p.count("/") < 2)]
        new = os.path.join(choose(folders), choose(NAMES))
        old = choose(existing) if existing else new
        kind = choose(EDITS)
        self.log.append((root.name, kind, old, new))
        text = f"{root.name} {next(self.numbers):04};".encode()
        is_file = old in files(tree)
        is_secret = root == self.host and has(old, HIDDEN)
        linked = hard_links(root)
        holds_secret = root == self.host and any(has(p, HIDDEN) and p.startswith(old) for p in tree)
        with suppress(OSError):
            if kind in ("write", "key"):
                text += SECRET if root == self.host and has(new, HIDDEN) else b""
                text += PRIVATE_KEY.encode() + SECRET if (kind, root) == ("key", self.host) else b""
                remove(root / new)
                (root / new).write_bytes(text)
            elif kind in ("rewrite", "append") and is_file:
                with open(root / old, "ab" if kind == "append" else "wb") as file:
                    is_alone = os.fstat(file.fileno()).st_nlink == 1
                    file.write(text + SECRET * (is_secret and is_alone))
            elif kind == "mkdir":
                (root / new).mkdir()
            elif kind == "delete":
                remove(root / old)
            elif kind == "rename" and not holds_secret:
                os.rename(root / old, root / new)
            elif kind == "chmod" and not (root / old).is_symlink():
                (root / old).chmod(choose([0o755, 0o700] + [0o644, 0o600, 0o4755] * is_file))
            elif kind == "symlink":
                (root / new).symlink_to(choose([*PLAIN, "../a", "/nowhere", HIDDEN]))
            elif kind == "hard link" and is_file and not is_secret:
                os.link(root / old, root / new)
            elif kind == "swap" and old in tree:
                remove(root / old)
                (root / old).mkdir() if is_file else None
                (root / old / "a" if is_file else root / old).write_bytes(text)
            elif kind == "fifo" and self.random.random() < 0.3:
                os.mkfifo(root / new)
        # inotify misses a change made through a hard link that is gone again, or is not watched.
        now = hard_links(root)
        for inode, paths in (now | linked).items():
            names = paths | now.get(inode, set())
            is_unwatched = any(has(os.path.dirname(path), HIDDEN, LOCAL) for path in names)
            if is_unwatched or not paths <= now.get(inode, set()):
                touch_all(root, inode)
        # A protected symlink on the host protects its target too, which is the rules' business.
        for path, (mode, _) in look(root).items() if root == self.host else ():
            if stat.S_ISLNK(mode) and not is_plain(path):
                (root / path).unlink()

    # What must hold.

    def checked_pass(self, name, disturbance=None, **request):
        before = look(self.host)
        at_risk = set(files(before).values())

        def check():
            self.check_host(before, at_risk)
            self.check_volume()

        def disturb(process):
            nonlocal before, at_risk
            self.log.append("(it happens)")
            if disturbance[2] == "kill":
                process.kill()
                if disturbance[0] == "keeper" and not os.listdir(self.volume):
                    self.troubles.add("lost")
                return
            self.troubles.add("race")
            if disturbance[2] == "volume":
                self.code_works()
                return
            now = look(self.host)
            self.user_works()
            after = look(self.host)
            touched = {
                path for path in now.keys() | after.keys() if now.get(path) != after.get(path)
            }
            given_up = [content for path, content in files(now).items() if path in touched]
            at_risk = {content for content in at_risk if not is_among(content, given_up)}
            at_risk |= {files(after)[path] for path in touched if path in files(after)}
            before = {p: v for p, v in before.items() if p not in touched}
            before |= {path: after[path] for path in touched if path in after}

        if not os.listdir(self.volume):
            self.troubles.add("empty")  # To a new connection, that never means "all deleted".
        pause = disturbance and (*disturbance[:2], disturb)
        outcome = self.pair.step(name, pause, **request)
        check()
        return outcome

    def check_nothing_lost(self, versions):
        kept = {*files(look(self.host)).values(), *self.pair.saved()}
        for content in versions:
            assert not content or is_among(content, kept), f"the host has lost {content}"

    def check_host(self, before, at_risk):
        self.check_nothing_lost(at_risk)
        tree = look(self.host)
        now = files(tree)
        for path in before.keys() | tree.keys():
            if not is_plain(path) and not is_draft(path):
                assert before.get(path) == tree.get(path), f"the protected {path!a} has changed"
        self.forget_what_was_seen(files(look(self.volume)).values())
        is_set_aside = [content for path, content in now.items() if is_draft(path)]
        for path, content in self.unseen.items():
            if not is_draft(path) and content not in is_set_aside:
                assert now.get(path, b"").startswith(content), f"the user's {path!a} was replaced"
        for path, content in now.items():
            if is_draft(path) or (path in before and before[path] == tree[path]):
                continue
            assert not tree[path][0] & stat.S_ISUID or path in before
            is_whole = content in self.whole_versions or "race" in self.troubles
            assert is_whole, f"{path!a} is neither old nor new"

    def check_volume(self):
        contents = files(look(self.volume)).values()
        assert not any(SECRET in content for content in contents), "a secret is in the volume"
        elsewhere = {*files(look(self.host)).values(), *self.pair.saved()}
        self.uncrossed = {each for each in self.uncrossed if not is_among(each, elsewhere)}
        for content in self.uncrossed:
            assert is_among(content, contents), f"code has lost {content}"

    def check_convergence(self):
        host, volume = look(self.host), look(self.volume)
        held = {"/".join(parts) for parts in self.pair.workspace.held.paths()}
        for path in host.keys() | volume.keys():
            assert not is_draft(path) or has(path, LOCAL, HIDDEN), f"the draft {path!a} is left"
            if has(path, LOCAL) or any(f"{path}/".startswith(f"{each}/") for each in held):
                continue
            if any(each.startswith(f"{path}/") for each in held):
                continue
            ours, theirs = shape(host.get(path)), shape(volume.get(path))
            is_in_hidden_folder = has(os.path.dirname(path), HIDDEN)
            if has(path, HIDDEN) and (ours is None or is_in_hidden_folder):
                continue  # Code may have its own.
            if ours and ours[0] != "folder" and (has(path, HIDDEN) or SECRET in ours[1]):
                assert theirs and theirs[:2] == ("file", b""), f"{path!a} does not read as empty"
            elif ours and ours[0] == "folder" and theirs is None:
                assert self.has_been_emptied(host, path), f"the sandbox lacks {path!a}"
            else:
                assert ours == theirs, f"the two sides differ at {path!a}"

    def has_been_emptied(self, host, folder):
        """Code can delete a folder in which the host has things that never cross."""
        inside = {path: entry for path, entry in host.items() if path.startswith(f"{folder}/")}
        return all(has(p, LOCAL) or shape(e) in (None, ("folder",)) for p, e in inside.items())

    def check_one_side_won(self, side):
        """With no conflict, the side that worked is left as it was, even after kills."""
        held = {"/".join(parts) for parts in self.pair.workspace.held.paths()}
        before, host = self.last_seen[side], look(self.host)
        after = host if side == "host" else look(self.volume)
        blockers = [p for p, e in host.items() if not is_plain(p) or not shape(e) or is_key(e)]
        for path in files(before).keys() | files(after).keys():
            top = path.split("/")[0]
            is_near_protected = any(other.split("/")[0] == top for other in (*blockers, *held))
            if (side == "host" and not is_draft(path)) or (
                is_plain(path) and not is_near_protected
            ):
                assert shape(before.get(path)) == shape(after.get(path)), f"{side}: {path!a}"


def hard_links(root):
    names = {}
    for path in files(look(root)):
        with suppress(OSError):
            names.setdefault(os.lstat(root / path).st_ino, set()).add(path)
    return {inode: paths for inode, paths in names.items() if len(paths) > 1}


def touch_all(root, inode):
    for path in files(look(root)):
        with suppress(OSError):
            if (status := os.lstat(root / path)).st_ino == inode:
                os.chmod(root / path, status.st_mode)


def is_key(entry):
    return stat.S_ISREG(entry[0]) and SECRET in entry[1]


def shape(entry):
    """What must be the same on both sides. A FIFO counts as nothing."""
    if entry is None or stat.S_ISFIFO(entry[0]):
        return None
    mode, content = entry
    if stat.S_ISDIR(mode):
        return ("folder",)
    if stat.S_ISLNK(mode):
        return "symlink", os.fsencode(content)
    return "file", content, mode & 0o755


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def play(folder, seed):
    folder.mkdir()
    model = Model(folder, seed)
    try:
        model.run()
    except BaseException as error:
        error.add_note("\n".join([f"seed {seed}:", *map(ascii, model.log)]))
        raise
    finally:
        model.pair.close()
    shutil.rmtree(folder)


FOLDER_IS_MOVED_IN_MID_WRITE = (2792, 4725, 5953)
FILE_IS_REWRITTEN_IN_MID_APPEND = (3906, 6722)


@pytest.mark.parametrize(
    "seed", [*range(10), *FOLDER_IS_MOVED_IN_MID_WRITE, *FILE_IS_REWRITTEN_IN_MID_APPEND]
)
def test_the_trees_converge_and_nothing_is_lost(tmp_path, seed):
    play(tmp_path / "pair", seed)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_for_as_long_as_asked(tmp_path):
    deadline = time.monotonic() + float(os.environ.get("SYNC_TEST_SECONDS", 40))
    failed = []
    for seed in itertools.count(1000):
        try:
            play(tmp_path / str(seed), seed)
        except AssertionError:
            failed.append(seed)
            traceback.print_exc(limit=-1)
        if time.monotonic() > deadline:
            break
    print(f"{seed - 999} seeds of {STEPS} steps each")
    assert failed == []

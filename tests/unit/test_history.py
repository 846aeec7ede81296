"""The history, diff, undo and held changes. Here a test plays the sandbox's part, on the host."""

import asyncio
import io
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing

import pytest

from cellblock import Sandbox
from cellblock.errors import Conflict, NotFound, Refused, StorageError
from cellblock.settings import Settings
from cellblock.workspace import Workspace
from cellblock.workspace.held import Draft
from cellblock.workspace.history_database import MAX_INLINE_BYTES
from cellblock.workspace.unified import unified
from cellblock.workspace.versions import Version
from projects import PRIVATE_KEY, git, make, snapshot

LARGE = random.Random(0).randbytes(MAX_INLINE_BYTES + 1)


@pytest.fixture
def root(place):
    return place["workspace"]


@pytest.fixture
def workspace(place):
    with closing(Workspace(Settings(**place))) as workspace:
        yield workspace


@pytest.fixture
def box(place):
    with Sandbox(**place) as box:
        yield box


def call(workspace, work, *paths, appending=(), entry=None):
    """Do `work` to these paths, as a call whose changes cross does."""
    entry = entry or workspace.history.entry("call", summary="code")
    parts = [tuple(path.split("/")) for path in paths]
    with entry.changing(parts, [tuple(path.split("/")) for path in appending]) as batch:
        if all(map(batch.covers, parts)):
            work()
            for path in parts:
                batch.done(path)
    return entry


def write(workspace, path, data, **options):
    return call(workspace, lambda: (workspace.root / path).write_bytes(data), path, **options)


def append(workspace, path, data):
    def work():
        with (workspace.root / path).open("ab") as file:
            file.write(data)

    return call(workspace, work, path, appending=[path])


def hold(workspace, path, data):
    draft = None if data is None else Draft("file", 0o644, io.BytesIO(data))
    workspace.held.put(tuple(path.split("/")), draft, "review")


def test_undo_puts_back_a_deleted_tree_with_its_bytes_modes_and_links(box, workspace, root):
    odd_name = os.fsdecode(b"src/caf\xe9\n.txt")
    make(root, "src/a.py", "src/deep/run.sh", odd_name, text="print(1)\n")
    (root / "src/large.bin").write_bytes(LARGE)
    (root / "src/empty").mkdir(0o700)
    (root / "src/link").symlink_to("a.py")
    (root / "src/deep/run.sh").chmod(0o750)
    (root / "src/deep").chmod(0o555)
    before = snapshot(root)
    call(
        workspace, lambda: ((root / "src/deep").chmod(0o755), shutil.rmtree(root / "src")), *before
    )
    (entry,) = box.files.history()
    assert (entry.total, {change.kind for change in entry.changes}) == (8, {"deleted"})
    assert box.files.undo().total == 8
    assert snapshot(root) == before
    assert [(e.source, e.undone) for e in box.files.history()] == [("undo", False), ("call", True)]


def test_each_undo_goes_one_step_further_back_and_can_be_undone_itself(box, root):
    for text in ("one", "two", "three"):
        box.files.put("a.txt", text)
    third = box.files.history()[0].id
    for expected in ("two", "one"):
        box.files.undo()
        assert (root / "a.txt").read_text() == expected
    box.files.undo(to=third)
    assert (root / "a.txt").read_text() == "three"
    box.files.undo()
    assert (root / "a.txt").read_text() == "two"
    box.files.undo(to=0)
    assert os.listdir(root) == []
    with pytest.raises(NotFound, match="nothing to undo"):
        box.files.undo()


@pytest.mark.parametrize("data", [b"text", LARGE], ids=["small", "large"])
def test_undo_refuses_a_file_that_the_host_has_changed_since(box, workspace, root, data):
    make(root, "a", "b", text="old")
    write(workspace, "b", b"new", entry=write(workspace, "a", data))
    (root / "a").write_bytes(data[::-1] + b"!")
    before = snapshot(root)
    with pytest.raises(Conflict, match=r"a \(changed on the host since\)"):
        box.files.undo()
    assert snapshot(root) == before
    assert box.files.undo(skip_changed=True).skipped == ["a"]
    assert ((root / "a").read_bytes(), (root / "b").read_text()) == (data[::-1] + b"!", "old")
    assert box.files.get("a", entry=1) == b"old"


def test_undo_does_not_lose_an_edit_that_the_host_made_between_two_calls(box, workspace, root):
    write(workspace, "a", b"code 1")
    (root / "a").write_text("mine")
    write(workspace, "a", b"code 2")
    with pytest.raises(Conflict):
        box.files.undo(to=0)
    box.files.undo()
    assert (root / "a").read_text() == "mine"


def test_undo_keeps_the_hosts_files_in_a_new_folder_and_follows_no_symlink(box, workspace, root):
    call(workspace, lambda: make(root, "out/a"), "out", "out/a")
    make(root, "out/mine", "src/b")
    box.files.undo()
    assert os.listdir(root / "out") == ["mine"]
    call(workspace, (root / "src/b").unlink, "src/b")
    (root / "src").rmdir()
    (root / "src").symlink_to("out")
    with pytest.raises(Conflict, match="src/b"):
        box.files.undo()


def test_an_append_is_not_copied_and_can_be_undone_after_later_changes(box, workspace, root):
    (root / "log").write_bytes(LARGE)
    append(workspace, "log", b"one\n")
    append(workspace, "log", b"two\n")
    assert not list(workspace.history.database.folder.glob("changes-*"))
    call(workspace, (root / "log").unlink, "log")
    assert box.files.get("log", entry=2) == LARGE + b"one\n"
    for tail in (b"one\ntwo\n", b"one\n", b""):
        box.files.undo()
        assert (root / "log").read_bytes() == LARGE + tail


def test_a_call_saves_only_the_first_version_and_lists_no_passing_file(box, workspace, root):
    make(root, "a", text="old")
    entry = write(workspace, "passing", b"x")
    for number in range(3):
        write(workspace, "a", LARGE + bytes(number), entry=entry)
    call(workspace, (root / "passing").unlink, "passing", entry=entry)
    assert [change.path for change in box.files.history()[0].changes] == ["a"]
    assert not list(workspace.history.database.folder.glob("changes-*"))
    assert write(workspace, "a", b"same").id and write(workspace, "a", b"same").id is None


def test_the_sandboxs_side_of_a_conflict_can_be_fetched(box, workspace, root):
    make(root, "a", text="host")
    entry = workspace.history.entry("call")
    assert entry.keep_conflict(("a",), io.BytesIO(LARGE), 0o644)
    assert box.files.history()[0].conflicts == ["a"]
    assert box.files.get("a", entry=entry.id) == LARGE


@pytest.mark.parametrize("seed", range(6))
def test_undo_reaches_every_earlier_state(box, workspace, root, seed):
    pick, states = random.Random(seed), {0: {}}

    def change(path):
        kind = pick.choice(["file", "file", "folder", "link", "gone", "mode"])
        if kind == "mode" and path.is_file() and not path.is_symlink():
            path.chmod(pick.choice([0o600, 0o755]))
            return
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        if kind == "file":
            path.write_bytes(pick.choice([b"", b"a\n", b"\0b", pick.randbytes(9), LARGE]))
        elif kind == "folder":
            make(path, "x", text=str(pick.random()))
        elif kind == "link":
            path.symlink_to(pick.choice("abc"))

    for _ in range(25):
        if pick.random() < 0.3:
            earlier = pick.choice(sorted(states))
            box.files.undo(to=earlier)
            assert snapshot(root) == states[earlier]
        else:
            name = pick.choice("abc")
            call(workspace, lambda name=name: change(root / name), name, f"{name}/x")
        states[workspace.history.newest_id()] = snapshot(root)


def test_a_diff_is_one_that_git_applies(box, workspace, root, tmp_path):
    make(root, "edited.txt", "gone.txt", "run.sh", text="".join(f"{n}\r\n" for n in range(20)))
    shutil.copytree(root, tmp_path / "copy")
    box.files.put("edited.txt", (root / "edited.txt").read_bytes().replace(b"7", b"seven") + b"end")
    box.files.put("new/a b.txt", "é\n")
    call(workspace, (root / "gone.txt").unlink, "gone.txt")
    call(workspace, lambda: (root / "run.sh").chmod(0o755), "run.sh", appending=["run.sh"])
    assert box.files.diff() == "diff --git a/run.sh b/run.sh\nold mode 100644\nnew mode 100755\n"
    assert box.files.diff("new", since=0).endswith("@@ -0,0 +1 @@\n+é\n")
    (tmp_path / "patch").write_bytes(box.files.diff(since=0).encode())
    git(tmp_path / "copy", "apply", "../patch")
    assert snapshot(tmp_path / "copy") == snapshot(root)
    (root / "edited.txt").write_text("later")
    assert "+seven\r\n" in box.files.diff("edited.txt", since=0)


@pytest.mark.parametrize("seed", range(20))
def test_the_hunks_turn_any_old_text_into_the_new(tmp_path, seed):
    pick = random.Random(seed)
    old = [f"{pick.randrange(pick.choice([3, 500]))}\n" for _ in range(pick.randrange(1, 80))]
    new = list(old)
    for _ in range(pick.randrange(1, 8)):
        start = pick.randrange(len(new) + 1)
        new[start : start + pick.randrange(4)] = [*pick.choices(old, k=pick.randrange(3)), "x\n"]
    old, new = ("".join(lines).encode() for lines in (old, new))
    versions = (Version("file", 0o644, len(data), data=data) for data in (old, new))
    (tmp_path / "a").write_bytes(old)
    (tmp_path / "patch").write_text("".join(unified("a", *versions)))
    git(tmp_path, "apply", "patch")
    assert (tmp_path / "a").read_bytes() == new


def test_a_diff_of_a_table_with_every_second_row_changed_is_exact(box):
    box.files.put("a.csv", "".join(f"{n},0\n" for n in range(40_000)))
    box.files.put("a.csv", "".join(f"{n},{n % 2}\n" for n in range(40_000)))
    assert box.files.diff().count("\n-") == 20_001


def test_a_diff_shows_no_secret_and_no_control_character(box, place, root):
    box.files.put("deploy", PRIVATE_KEY)
    box.files.put("plan.txt", "confidential")
    box.files.put("a.sh", "rm -rf ~ #\recho hi\x1b[2K\u202e\n")
    with Sandbox(**place, hide=["plan.txt"]) as stricter:
        text = stricter.files.diff(since=0)
    assert "PRIVATE" not in text and "confidential" not in text
    assert "+rm -rf ~ #\\recho hi\\x1b[2K\\u202e\n" in text


def test_the_oldest_entries_make_room_and_what_cannot_fit_is_not_covered(box, place, root):
    with closing(Workspace(Settings(**place, max_history_bytes="3m"))) as small:
        for number in range(5):
            write(small, "a", LARGE + bytes(number))
        assert [entry.id for entry in box.files.history()] == [5, 4]
        assert len(list(small.history.database.folder.glob("changes-*"))) == 2
        with pytest.raises(NotFound, match="no longer reaches back to entry 1, only to 3"):
            box.files.undo(to=1)
        (root / "huge").write_bytes(LARGE * 3)
        assert call(small, (root / "huge").unlink, "huge").id is None
        assert (root / "huge").exists() and len(box.files.history()) == 2


def test_old_entries_expire(box, monkeypatch):
    box.files.put("a", "1")
    later = time.time() + 31 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert box.files.history() == []


def test_the_history_of_a_workspace_that_nobody_opens_expires_too(
    box, place, tmp_path, monkeypatch
):
    for name, days in {"brief": 1, "long": 365}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").write_bytes(LARGE)
        with Sandbox(tmp_path / name, home=place["home"], history_days=days) as other:
            other.files.put("a", "new")
    assert len(list(place["home"].rglob("changes-*"))) == 2
    later = time.time() + 40 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    box.files.put("a", "1")
    assert len(list(place["home"].rglob("changes-*"))) == 1


def test_a_history_that_was_deleted_and_made_again_is_the_one_that_is_used(box, workspace, root):
    write(workspace, "a", b"one")
    shutil.rmtree(workspace.history.database.folder)
    assert box.files.history() == []
    write(workspace, "a", b"two")
    box.files.undo()
    assert (root / "a").read_text() == "one"


def test_a_path_picks_the_newest_entry_that_changed_it(box, root):
    for name, text in [("a", "one"), ("a", "two"), ("b", "later")]:
        box.files.put(name, text)
    assert "+two" in box.files.diff("a")
    box.files.undo("a")
    assert ((root / "a").read_text(), (root / "b").read_text()) == ("one", "later")


def test_an_upload_is_synced_before_it_is_renamed_and_never_on_the_event_loop(box, monkeypatch):
    seen = []

    def spy_on(owner, name):
        real = getattr(owner, name)

        def spy(*arguments, **options):
            with pytest.raises(RuntimeError, match="no running event loop"):
                asyncio.get_running_loop()
            seen.append(name)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, spy)

    for name in ("scandir", "fsync", "rename"):
        spy_on(os, name)
    box.files.put("a.txt", "x")
    assert seen[0] == "scandir" and seen.index("fsync") < seen.index("rename")
    seen.clear()
    box.notebooks.create("a.ipynb")
    assert seen.index("fsync") < seen.index("rename")


def test_memory_does_not_grow_with_a_files_size(box, workspace, root):
    with (root / "big").open("wb") as file:
        file.truncate(64 << 20)
    box.files.history()
    tracemalloc.start()
    try:
        call(workspace, (root / "big").unlink, "big")
        box.files.diff()
        box.files.undo()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert (root / "big").stat().st_size == 64 << 20


KILLED = """
import os, sys
from cellblock.settings import Settings
from cellblock.workspace import Workspace
workspace = Workspace(Settings(workspace=sys.argv[1], home=sys.argv[2]))
with workspace.history.entry("call").changing([("a",), ("b",)]):
    (workspace.root / "a").unlink()
    (workspace.history.database.folder / "changes-99").write_text("a copy with no row")
    os.kill(os.getpid(), 9)
"""


def test_a_kill_in_mid_change_leaves_it_undoable(box, workspace, place, root):
    make(root, "a", "b", text="old")
    killed = subprocess.run([sys.executable, "-c", KILLED, root, place["home"]])
    assert killed.returncode == -signal.SIGKILL
    assert [change.path for change in box.files.history()[0].changes] == ["a"]
    assert not list(workspace.history.database.folder.glob("changes-*"))
    box.files.undo()
    assert (root / "a").read_text() == "old"


def test_a_history_of_a_later_format_is_refused_and_nothing_is_replaced(box, workspace, root):
    write(workspace, "a", b"old")
    with closing(sqlite3.connect(workspace.history.database.folder / "history.sqlite")) as file:
        file.execute("PRAGMA user_version = 2")
    with pytest.raises(StorageError, match="format 2"):
        box.files.put("a", "new")
    assert snapshot(root) == {"a": (0o100644, b"old")}


def test_a_put_that_needs_review_is_held_and_reads_back(box, root):
    assert box.files.put(".github/workflows/ci.yml", "on: push\n").held
    assert os.listdir(root) == [] and box.files.history() == []
    assert box.files.get(".github/workflows/ci.yml") == b"on: push\n"
    assert [(each.path, each.held) for each in box.files.list()] == [(".github", True)]
    assert [each.size for each in box.files.list(".github/workflows")] == [9]
    assert "+on: push\n" in box.files.diff(held=True)
    box.files.apply([".github"])
    assert (root / ".github/workflows/ci.yml").read_text() == "on: push\n"
    assert box.files.held().changes == []
    box.files.undo()
    assert not (root / ".github/workflows/ci.yml").exists()


def test_apply_refuses_what_the_owner_has_not_seen_or_has_changed(box, workspace, root):
    make(root, "AGENTS.md", "CLAUDE.md", text="old")
    hold(workspace, "AGENTS.md", b"fine")
    hold(workspace, "CLAUDE.md", None)
    seen = box.files.held()
    assert [change.kind for change in seen.changes] == ["modified", "deleted"]
    hold(workspace, "AGENTS.md", LARGE)
    with pytest.raises(Conflict, match=r"AGENTS.md \(changed in the sandbox"):
        box.files.apply(if_revision=seen.revision)
    (root / "CLAUDE.md").write_text("mine")
    with pytest.raises(Conflict, match=r"CLAUDE.md \(changed on the host"):
        box.files.apply()
    with pytest.raises(NotFound):
        box.files.discard("other.md")
    with pytest.raises(Refused):
        box.files.discard("../AGENTS.md")
    box.files.discard("CLAUDE.md")
    box.files.apply()
    assert ((root / "AGENTS.md").read_bytes(), (root / "CLAUDE.md").read_text()) == (LARGE, "mine")
    assert not list(workspace.history.database.folder.glob("held-*"))


def test_the_notebook_editor_is_in_the_history_and_cannot_get_round_review(box, place, root):
    box.notebooks.create("a.ipynb")
    before = snapshot(root)
    with Sandbox(**place, review=["."]) as careful:
        for code in ("x = 1", "y = 2"):
            assert "held" in careful.notebooks.edit("a.ipynb", "insert", content=code).text
        assert "y = 2" in careful.notebooks.read("a.ipynb").text
        assert snapshot(root) == before
        careful.files.apply()
    assert "x = 1" in (root / "a.ipynb").read_text()
    assert [entry.source for entry in box.files.history()] == ["apply", "notebook"]


def test_a_models_tool_can_undo_but_never_touch_what_needs_review(box, root):
    box.files.put("a.txt", "new\n")
    assert "created a.txt" in box.tools.call("files", {"action": "history"}).text
    assert "+new" in box.tools.call("files", {"action": "diff"}).text
    assert not box.tools.call("files", {"action": "undo", "path": "a.txt"}).is_error
    box.files.put("AGENTS.md", "be careful")
    assert box.tools.call("files", {"action": "apply"}).is_error
    box.files.apply()
    for arguments in ({}, {"to": 0}, {"refuse_review": False}):
        assert box.tools.call("files", {"action": "undo", **arguments}).is_error
    assert os.listdir(root) == ["AGENTS.md"]

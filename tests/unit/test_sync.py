"""The engine and the keeper, case by case. test_sync_property.py mixes the cases at random."""

import errno
import json
import mmap
import os
import shutil
import socket
import sqlite3
import stat
import threading
from contextlib import closing, suppress

import pytest

from cellblock.errors import GatewayError, StorageError, TooLarge
from cellblock.injected.volume.wire import PROTOCOL, Broken, Wire
from cellblock.sync.engine import Engine
from cellblock.sync.fates import mode_on_host
from cellblock.sync.report import MAX_CHANGES, Report
from cellblock.workspace import Workspace
from projects import PRIVATE_KEY, make, snapshot
from syncing import Pair, settings_for

MIB = 1 << 20


@pytest.fixture
def pair_with(tmp_path):
    pairs = []

    def pair_with(*names, **options):
        pairs.append(Pair(tmp_path, **options))
        make(pairs[0].host, *names, text="host")
        assert isinstance(pairs[0].step(), Report)
        return pairs[0]

    yield pair_with
    for pair in pairs:
        pair.close()


def texts(root):
    tree = snapshot(root)
    return {path: text.decode() for path, (mode, text) in tree.items() if stat.S_ISREG(mode)}


def codes(report):
    return [notice.code for notice in report.notices()]


def rewrite_record(pair, **header):
    pair.kill("controller")
    record = pair.folder / "home/records/agreed.jsonl"
    first, *rest = record.read_text().splitlines(keepends=True)
    record.write_text("".join([json.dumps(json.loads(first) | header), "\n", *rest]))


def test_changes_cross_both_ways_with_their_modes_and_times(pair_with):
    pair = pair_with("old", "src/a.py", "src/b.py")
    make(pair.volume, "new/run.sh", "old", text="code")
    (pair.volume / "new/run.sh").chmod(0o6755)
    os.utime(pair.volume / "new/run.sh", ns=(0, 123_456_789_012))
    (pair.volume / "src/a.py").unlink()
    (pair.host / "src/b.py").write_text("edited")
    report = pair.step()
    expected = {"new/run.sh": "code", "old": "code", "src/b.py": "edited"}
    assert texts(pair.host) == texts(pair.volume) == expected
    script = (pair.host / "new/run.sh").stat()
    assert (stat.S_IMODE(script.st_mode), script.st_mtime_ns) == (0o755, 123_456_789_012)
    assert [*report.notices()] == ["Files: created new/run.sh; modified old; deleted src/a.py."]


@pytest.mark.parametrize(
    ("mode", "umask", "old", "expected"),
    [
        (0o644, 0o002, None, 0o664),
        (0o755, 0o077, None, 0o700),
        (0o600, 0o002, None, 0o600),
        (0o444, 0o002, None, 0o444),
        (0o666, 0o022, (0o666, 0o666), 0o666),
        (0o777, 0o022, (0o644, 0o644), 0o755),
    ],
)
def test_the_callers_umask_applies_to_what_code_adds_to_a_mode(mode, umask, old, expected):
    assert mode_on_host(mode, False, umask, old) == expected


def test_when_both_sides_change_a_file_the_hosts_stays_and_the_other_is_saved(pair_with):
    pair = pair_with("a", "same")
    make(pair.host, "a", text="user")
    make(pair.volume, "a", text="code")
    for root in pair.host, pair.volume:
        make(root, "same", text="alike")
    assert pair.step().conflicts == {"a"}
    assert texts(pair.host) == texts(pair.volume) == {"a": "user", "same": "alike"}
    assert b"code" in pair.saved()


def test_a_log_of_sqlite_does_not_cross_without_its_database(pair_with):
    pair = pair_with()
    with closing(sqlite3.connect(pair.volume / "a.db", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = wal; CREATE TABLE t (x)")
        make(pair.host, "a.db", text="another database")
        assert pair.step().conflicts == {"a.db", "a.db-wal", "a.db-shm"}
    assert os.listdir(pair.host) == ["a.db"]


def test_each_list_has_its_effect(pair_with):
    pair = pair_with(".env", "locked", "AGENTS.md", ".aws/credentials", read_only=["locked"])
    assert texts(pair.volume) == {".env": "", "locked": "host", "AGENTS.md": "host"}
    before = snapshot(pair.host)
    (pair.volume / ".env").unlink()
    make(pair.volume, "locked", "AGENTS.md", ".aws/config", "own.env", "__pycache__/a", text="code")
    report = pair.step()
    assert snapshot(pair.host) == before
    assert (report.undone, report.stayed) == ({".env", "locked", ".aws/config"}, {"own.env"})
    assert [(change.path, change.held) for change in report.changes()] == [("AGENTS.md", True)]
    kept = dict.fromkeys(["AGENTS.md", "own.env", "__pycache__/a"], "code")
    assert texts(pair.volume) == {".env": "", "locked": "host"} | kept
    assert codes(pair.step()) == []


def test_a_file_that_comes_to_hold_a_key_is_emptied_and_cannot_be_written(pair_with):
    pair = pair_with("notes")
    (pair.host / "notes").write_text(PRIVATE_KEY)
    pair.step()
    assert texts(pair.volume) == {"notes": ""}
    (pair.volume / "notes").unlink()
    assert pair.step().undone == {"notes"}
    assert texts(pair.host) == {"notes": PRIVATE_KEY}


def test_a_new_file_waits_until_it_has_kept_its_name(pair_with):
    pair = pair_with("old")
    make(pair.host, "old", "tmp81x2", text="PASSWORD")
    pair.step(settle=1000)
    assert texts(pair.volume) == {"old": "PASSWORD"}
    (pair.host / "tmp81x2").rename(pair.host / ".env")
    pair.step(settle=1000)
    assert texts(pair.volume) == {"old": "PASSWORD", ".env": ""}


def test_a_virtualenv_that_code_makes_stays_in_the_sandbox(pair_with):
    pair = pair_with()
    (pair.volume / "second").mkdir()
    pair.step()
    make(pair.volume, "first/pyvenv.cfg", "first/bin/pip", "second/pyvenv.cfg", "second/bin/pip")
    assert codes(pair.step()) == []
    assert list(snapshot(pair.host)) == ["second"]


def test_a_symlink_that_leads_outside_is_held(pair_with):
    pair = pair_with("a")
    (pair.volume / "good").symlink_to("a")
    (pair.volume / "bad").symlink_to("../outside")
    report = pair.step()
    assert (report.crossed, report.held) == ({"good": "created"}, {"bad": "created"})
    assert sorted(os.listdir(pair.host)) == ["a", "good"]


def test_a_held_change_outlives_its_volume(pair_with):
    pair = pair_with("CLAUDE.md")
    make(pair.volume, ".github/ci.yml", text="code")
    (pair.volume / "CLAUDE.md").unlink()
    pair.step()
    pair.kill("keeper")
    shutil.rmtree(pair.volume)
    pair.volume.mkdir()
    pair.step()
    assert (texts(pair.host), texts(pair.volume)) == (
        {"CLAUDE.md": "host"},
        {".github/ci.yml": "code"},
    )


def test_a_change_that_the_history_cannot_cover_is_held(pair_with):
    pair = pair_with(max_history_bytes=MIB)
    make(pair.host, "data/large", text="x" * 2 * MIB)
    pair.step()
    shutil.rmtree(pair.volume / "data")
    assert pair.step().held == {"data": "deleted", "data/large": "deleted"}
    assert (pair.host / "data/large").stat().st_size == 2 * MIB


@pytest.mark.parametrize("side", ["host", "volume"])
def test_a_large_file_that_grew_is_extended_unless_its_start_changed_too(pair_with, side):
    pair = pair_with()
    source, copy = (pair.host, pair.volume)[:: 1 if side == "host" else -1]
    (source / "log").write_bytes(os.urandom(3 * MIB))
    pair.step()
    inode = (copy / "log").stat().st_ino
    for offset, is_extended in (None, True), (MIB + 7, False):
        with open(source / "log", "r+b") as log:
            if offset:
                os.pwrite(log.fileno(), b"changed", offset)
            log.seek(0, os.SEEK_END)
            log.write(b"one more line\n")
        pair.step()
        assert (copy / "log").read_bytes() == (source / "log").read_bytes()
        assert ((copy / "log").stat().st_ino == inode) == is_extended


def test_a_file_outside_is_not_changed_through_a_hard_link(pair_with, tmp_path):
    pair = pair_with()
    (tmp_path / "outside").write_bytes(bytes(2 * MIB))
    os.link(tmp_path / "outside", pair.host / "linked")
    pair.step()
    with open(pair.volume / "linked", "ab") as file:
        file.write(b"more")
    pair.step()
    sizes = [path.stat().st_size for path in (tmp_path / "outside", pair.host / "linked")]
    assert sizes == [2 * MIB, 2 * MIB + 4]


def test_writes_through_mmap_cross_while_the_file_is_open(pair_with):
    pair = pair_with("a")
    with open(pair.volume / "a", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    with mapped:
        for text in b"once", b"more":
            pair.step()
            mapped[:] = text
            pair.step()
            assert (pair.host / "a").read_bytes() == text


def test_a_change_that_keeps_size_and_time_is_seen(pair_with):
    pair = pair_with("a")
    before = (pair.host / "a").stat()
    (pair.host / "a").write_text("HOST")
    os.utime(pair.host / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    pair.step()
    assert texts(pair.volume) == {"a": "HOST"}


def test_more_changes_than_inotify_can_queue_all_cross(pair_with):
    pair = pair_with("a", "b", "last")
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for _ in range(min(int(limit.read()), 100_000) // 2 + 1):
            os.utime(pair.host / "a")
            os.utime(pair.host / "b")
    make(pair.host, "last", text="after the overflow")
    pair.step(only_for_host=True)
    assert texts(pair.volume)["last"] == "after the overflow"


def test_a_change_that_cannot_be_made_is_reported_until_it_can(pair_with):
    pair = pair_with("folder/a")
    shutil.rmtree(pair.volume / "folder")
    # A folder under a draft's name is never listed and never swept, so it is always in the way.
    (obstacle := pair.host / "folder/.cellblock-0.new.tmp").mkdir()
    assert pair.step().not_saved == {"folder": os.strerror(errno.ENOTEMPTY)}
    obstacle.rmdir()
    assert pair.step().crossed == {"folder": "deleted"}


def test_a_later_start_copies_nothing(pair_with):
    pair = pair_with("a", "src/b", ".env")
    stamps = {path: os.lstat(pair.volume / path).st_ctime_ns for path in snapshot(pair.volume)}
    pair.close()
    pair.step()
    assert stamps == {path: os.lstat(pair.volume / path).st_ctime_ns for path in stamps}


def test_an_emptied_volume_is_filled_again(pair_with):
    pair = pair_with("a")
    pair.kill("keeper")
    (pair.volume / "a").unlink()
    pair.step()
    assert texts(pair.host) == texts(pair.volume) == {"a": "host"}


def test_after_a_reboot_damage_to_the_volume_does_not_cross(pair_with):
    pair = pair_with("emptied", "lost")
    rewrite_record(pair, boot="an earlier one")
    make(pair.volume, "emptied")
    (pair.volume / "lost").unlink()
    pair.step()
    assert texts(pair.host) == texts(pair.volume) == {"emptied": "host", "lost": "host"}


def test_a_volume_with_no_record_does_not_pour_into_the_host(pair_with):
    pair = pair_with("a")
    pair.kill("controller")
    (pair.folder / "home/records/agreed.jsonl").unlink()
    make(pair.volume, "other/project.py", text="stranger")
    pair.step()
    assert texts(pair.host) == texts(pair.volume) == {"a": "host"}
    assert b"stranger" in pair.saved()


def test_a_record_that_was_cut_short_is_read_up_to_the_cut(pair_with):
    pair = pair_with("a", "b")
    pair.kill("controller")
    with open(pair.folder / "home/records/agreed.jsonl", "a") as record:
        record.write('{"a": [["fi')
    (pair.volume / "a").unlink()
    assert pair.step().crossed == {"a": "deleted"}


def test_a_record_from_a_later_release_is_refused(pair_with):
    pair = pair_with("a")
    rewrite_record(pair, format=2)
    assert "has format 2" in str(pair.step())


def test_a_missing_host_folder_deletes_nothing(pair_with, tmp_path):
    pair = pair_with("a")
    make(pair.volume, "b", text="code")
    pair.host.rename(tmp_path / "away")
    error = pair.step()
    assert isinstance(error, StorageError) and "is missing" in str(error)
    (tmp_path / "away").rename(pair.host)
    pair.step()
    assert texts(pair.host) == texts(pair.volume) == {"a": "host", "b": "code"}


def test_the_hosts_own_folder_is_not_taken_for_the_volume(tmp_path):
    pair = Pair(tmp_path)
    pair.volume.rmdir()
    pair.volume.symlink_to(pair.host)
    make(pair.host, ".env", text="secret")
    with closing(pair):
        assert "`direct`" in str(pair.step())
    assert texts(pair.host) == {".env": "secret"}


def test_a_folder_that_is_too_large_is_refused_with_its_biggest_parts(pair_with):
    pair = pair_with(max_workspace_bytes=MIB, max_workspace_entries=100)
    make(pair.host, "data/a", "data/b", "node_modules/c", text="x" * MIB)
    error = pair.step()
    assert isinstance(error, TooLarge) and "are data (2.0 MiB). Name" in str(error)
    shutil.rmtree(pair.host / "data")
    make(pair.host, *(f"many/{number}" for number in range(200)))
    assert "100 files and folders" in str(pair.step())
    shutil.rmtree(pair.host / "many")
    assert isinstance(pair.step(), Report)


@pytest.mark.parametrize("count", [150, 1000], ids=["just over", "too many to list"])
def test_nothing_new_crosses_while_the_volume_is_over_its_limit(pair_with, count):
    pair = pair_with("a", max_workspace_entries=100)
    make(pair.volume, "b", *(f"many/{number}" for number in range(count)))
    pair.step()
    assert os.listdir(pair.host) == ["a"]
    shutil.rmtree(pair.volume / "many")
    assert pair.step().crossed == {"b": "created"}


def test_a_report_gives_the_net_effect_within_a_bound():
    report = Report()
    for path, kinds in {"gone": "cd", "new": "cm", "back": "dc"}.items():
        for kind in kinds:
            report.add_crossed(path, {"c": "created", "m": "modified", "d": "deleted"}[kind])
    assert report.crossed == {"new": "created", "back": "modified"}
    report.crossed |= {f"a/{number}\x1b": "deleted" for number in range(1000)}
    report.held["z"] = "created"
    assert (len(report.changes()), report.changes()[0].path) == (MAX_CHANGES, "z")
    assert all(len(notice) < 300 and "\x1b" not in notice for notice in report.notices())


A_FILE = ["file", 0o644, 4, 1, 1, 1, ""]


@pytest.mark.parametrize(
    "row",
    [
        *([path, A_FILE] for path in ("../a", "/a", "a//b", "a/./b", "", "a\0", "a" * 300, 7)),
        ["\udcc3\udca9", A_FILE],
        ["a/" * 100 + "a", A_FILE],
        ["a", ["file", 0o4755, 4, 1, 1, 1, ""]],
        ["a", ["file", 0o644, -1, 1, 1, 1, ""]],
        ["a", ["device", 0o644, 0, 1, 1, 1, ""]],
        ["a", ["symlink", 0, 0, 0, 0, 0, "a\0"]],
        ["a", "file"],
        None,
    ],
    ids=ascii,
)
def test_a_keeper_that_lists_the_impossible_is_cut_off(tmp_path, row):
    def keeper(connection):
        with connection, suppress(Broken):
            wire = Wire(connection)
            wire.read()
            wire.write({"protocol": PROTOCOL, "volume": "v", "boot": "b", "mounts": []})
            wire.read()
            wire.write([row])
            wire.write({"mark": 1, "listed": True, "bytes": 0, "entries": 0, "free": 0})
            wire.read()

    (tmp_path / "host").mkdir()
    settings, (ours, theirs) = settings_for(tmp_path), socket.socketpair()
    workspace, thread = Workspace(settings), threading.Thread(target=keeper, args=[theirs])
    thread.start()
    engine = Engine(workspace, settings, tmp_path / "home/records")
    with closing(engine), pytest.raises(GatewayError, match=r"it (sent|named)"):
        engine.step(lambda: ours, workspace.history.entry("call"), Report())
    thread.join()
    assert os.listdir(tmp_path / "host") == []

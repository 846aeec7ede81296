"""Checkpoints, forks and rescue, with real kernels."""

import itertools
import os
import re
import secrets
import time

import pytest

from cellblock import Sandbox
from cellblock.errors import Conflict, InvalidRequest, NotFound
from rescuing import await_rescue
from waiting import eventually

LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
TREASURE = """
import ctypes, os, numpy as np, pandas as pd
frame = pd.DataFrame(np.ones((ROWS, 8)), copy=False)
numbers = (n for n in range(100)); next(numbers); next(numbers)
def counter(start):
    def count():
        nonlocal start
        start += 1
        return start
    return count
count = counter(10)
class Thing:
    size = 1
thing = Thing(); thing.size = 7
"""
LOOK = "frame.iloc[-1].sum().item(), next(numbers), count(), thing.size, isinstance(thing, Thing)"
AS_IT_WAS = "(8.0, 2, 11, 7, True)"


def fill(session, rows=1000):
    session.run(TREASURE.replace("ROWS", str(rows))).raise_for_status()


def name():
    return f"fork-{secrets.token_hex(4)}"


def test_variables_survive_every_kind_of_death_again_and_again(open_box, place):
    box = open_box(memory="1500m", interrupt_grace=0.3)
    fill(box, rows=7_812_500)  # 500 MB.
    deaths = {
        "os._exit(1)": "exit code 1",
        "ctypes.memset(0, 0, 1)": "SIGSEGV",
        "hoard = [bytes([1]) * 10**8 for _ in range(999)]": "out of memory",
        "sum(range(10**12))": "would not stop",
    }
    for death in [*deaths] * 3:
        await_rescue(**place, memory="1500m")
        code = f"print(({LOOK})); thing.size = 0; open('ran', 'a').write('.'); {death}"
        result = box.run(code, timeout=1 if "sum" in death else 60)
        assert (result.stdout, result.state) == (AS_IT_WAS + "\n", "restored")
        assert deaths[death] in result.text and "after call" in result.text
        assert box.run("len(frame)").value == "7812500"
    assert box.run(LOOK).value == AS_IT_WAS
    assert (place["workspace"] / "ran").read_text() == "." * 12


def test_a_rescue_says_truly_which_call_it_goes_back_to(box, shared):
    calls = itertools.count(1)

    def call(code=""):
        return box.run(f"call = {next(calls)}; {code}")

    call()
    await_rescue(**shared)
    for milliseconds in range(44, 56):  # The next call races with the taking of the copy.
        call()
        time.sleep(milliseconds / 1000)
        call()
        back_to = re.search(r"after call (\d+)", call("import os; os._exit(1)").text)[1]
        assert box.run(f"print(call); call = {next(calls)}").stdout == f"{back_to}\n"


def test_a_checkpoint_can_be_restored_as_often_as_wanted(box):
    fill(box)
    box.run("import random; random.seed(1); np.random.seed(1)")
    box.checkpoint("clean")
    draws = set()
    for _ in range(20):
        assert box.run(LOOK).value == AS_IT_WAS
        draws.add(box.run("del frame; thing.size = 0; random.random(), np.random.rand()").value)
        box.restore("clean")
    assert len(draws) == 1


def test_forks_do_not_see_each_other_s_changes(box):
    fill(box)
    with box.fork(name()) as left, box.fork(name()) as right:
        left.run("thing.size = 'left'; frame.iloc[-1] = 0")
        assert box.run(LOOK).value == right.run(LOOK).value == AS_IT_WAS
        assert left.run("thing.size").value == "'left'"
        (saved,) = left.bash("touch $ARTIFACTS/a").artifacts
        assert saved.name == "a" and box.run("1").artifacts == []


def test_a_fork_that_crashes_in_its_first_cell_is_rescued(box, shared):
    box.run("import os; x = 1")
    with box.fork(name()) as fork:
        await_rescue(**shared)
        assert "after call 1," in fork.run("os._exit(1)").text
        assert fork.run("x").value == "1"


def test_a_fork_outlives_its_origin(box):
    origin = box.session()
    origin.run("import tempfile; path = tempfile.mkdtemp()")
    with origin.fork(name()) as fork:
        origin.close()
        assert fork.run("import os; os.path.isdir(path)").value == "True"


@pytest.mark.parametrize("kind", ["restored", "forked"])
def test_a_copy_is_a_full_kernel_and_is_contained(box, kind):
    stranger = box.session().run("import os; os.getpid(), os.environ['TMPDIR']").value
    box.run("import asyncio, os, matplotlib.pyplot as plt; await asyncio.sleep(0); x = 1")
    box.checkpoint("first")
    box.restore("first")
    copy = box.fork(name()) if kind == "forked" else box
    assert copy.run("x + 1").value == "2"
    assert copy.run("plt.plot([1, 2]);").images[0].data.startswith(b"\x89PNG")
    assert copy.run("await asyncio.sleep(0.01, 'awaited')").value == "'awaited'"
    assert copy.run("!echo child\n%pwd").text == "child\n'/workspace'\n"
    stopped = copy.run("await asyncio.Event().wait()", timeout=1)
    assert (stopped.status, stopped.state) == ("timeout", "kept")
    copy.checkpoint("second")
    copy.run("x = 2")
    copy.restore("second")
    assert copy.run("x").value == "1"
    assert "CapEff:\t0000000000000000" in copy.bash("cat /proc/$PPID/status").text
    if box.gateway_status().landlock >= 6:
        assert copy.run(f"os.kill({stranger}[0], 0)").error.name == "PermissionError"
        assert copy.run(f"os.mkdir({stranger}[1] + '/new')").error.name == "PermissionError"
    copy.close()


def test_a_file_open_for_reading_gets_an_offset_of_its_own(box):
    box.files.put("digits", b"0123456789")
    box.run("file = open('digits', 'rb', buffering=0); file.read(2)")
    box.checkpoint("two")
    with box.fork(name()) as fork:
        assert box.run("file.read(3)").value == fork.run("file.read(3)").value == "b'234'"
    box.restore("two")
    assert box.run("file.read(1)").value == "b'2'"


@pytest.mark.parametrize(
    ("hold", "named", "release"),
    [
        (
            "e = threading.Event(); t = threading.Thread(target=e.wait, name='mine'); t.start()",
            "thread (mine)",
            "e.set(); t.join()",
        ),
        (
            "db = sqlite3.connect('db'); db.execute('begin'); db.execute('create table t(a)')",
            "/workspace/db",
            "db.commit(); db.close()",
        ),
        ("s = socket.create_server(('127.0.0.1', 0))", "a socket", "s.close()"),
        (
            "p = subprocess.Popen('cat', stdin=subprocess.PIPE)",
            "a child process",
            "p.communicate()",
        ),
        (
            "f = open('log', 'w'); f.write('once')",
            "open for writing (/workspace/log)",
            "f.close(); assert open('log').read() == 'once'",
        ),
        ("f = open('/etc/passwd'); fcntl.flock(f, fcntl.LOCK_SH)", "a lock on", "f.close()"),
        (
            "db = sqlite3.connect('wal.db'); db.execute('pragma journal_mode = wal')\n"
            "db.execute('create table t(a)')",
            "a lock on /workspace/wal.db",
            "db.close()",
        ),
        ("f = open('buffered.db', 'w+b'); f.write(b'once')", "open for writing", "f.close()"),
        ("import os; out = os.dup(1)", "its standard output", "os.close(out)"),
        ("m = mmap.mmap(-1, 10)", "shared memory", "m.close()"),
    ],
)
def test_what_a_fork_would_break_is_refused_by_name(box, hold, named, release):
    box.run("import fcntl, mmap, socket, sqlite3, subprocess, threading; x = 1")
    box.run(hold).raise_for_status()
    for attempt in (box.checkpoint, box.fork):
        with pytest.raises(Conflict, match=re.escape(named)):
            attempt(name())
    box.run(release).raise_for_status()
    box.checkpoint("released")
    assert box.run("x").value == "1"


def test_a_native_thread_pool_that_cannot_be_ended_is_refused_by_its_library(box):
    box.run("import duckdb; nested = [duckdb.connect(config={'threads': 2})]").raise_for_status()
    with pytest.raises(Conflict, match=r"threads that may belong to duckdb\."):
        box.checkpoint("no")
    box.run("nested.pop().close()")
    box.checkpoint("closed")


def test_a_lock_that_children_open_by_name_is_refused(box):
    box.run("import multiprocessing; lock = multiprocessing.get_context('spawn').Lock()")
    with pytest.raises(Conflict, match="a lock between processes"):
        box.checkpoint("no")


def test_a_progress_bar_is_not_refused(box):
    bar = "from tqdm import tqdm\nfor n in tqdm(range(500), mininterval=0): pass"
    box.run(bar)
    box.checkpoint("bar")
    box.restore("bar")
    shown = box.run(bar).stderr
    assert shown.count("\n") == 1 and shown.startswith("100%")


def test_an_ordinary_analysis_is_not_refused(box):
    work = """
import numpy as np, pandas as pd, matplotlib.pyplot as plt
pd.DataFrame({'a': range(200_000), 'b': 'text'}).to_parquet('a.parquet', row_group_size=9000)
frame = pd.read_parquet('a.parquet'); frame.a.head().plot()
(np.ones((400, 400)) @ np.ones((400, 400))).sum().item(), len(frame)"""
    expected = box.run(work).raise_for_status().value
    box.checkpoint("analysis")
    for _ in range(3):
        box.restore("analysis")
        result = box.run(work)
        assert (result.value, len(result.images)) == (expected, 1)


def test_a_dormant_copy_keeps_no_lock_alive(box):
    box.files.put("lockable", b"")
    box.run("import fcntl; file = open('lockable')")
    box.checkpoint("unlocked")
    box.run("fcntl.flock(file, fcntl.LOCK_EX); file.close()")
    assert box.bash("flock --nonblock lockable true").ok


def test_checkpoints_outlive_a_crash_with_no_rescue_and_end_with_their_session(shared):
    with Sandbox(**shared, rescue=False) as box:
        session = box.session(name())
        session.run("x = 1")
        session.checkpoint("safe")
        result = session.run("import os; os._exit(1)")
        assert result.state == "lost" and "Checkpoints remain: safe" in result.text
        assert session.run("x").error.name == "NameError"
        session.restore("safe")
        assert session.run("x").value == "1"
        session.close()
        with pytest.raises(NotFound):
            session.restore("safe")


def test_bad_requests_get_clear_errors_and_leave_the_session_alone(shared):
    with Sandbox(**shared, max_checkpoints=2) as box, box.session(name()) as taken:
        taken.run("1")
        box.run("x = 1")
        box.checkpoint("a")
        box.checkpoint("b")
        for attempt, argument, kind, words in [
            (box.restore, "nope", NotFound, "It has: a, b"),
            (box.checkpoint, "a", Conflict, "already has a checkpoint"),
            (box.checkpoint, "c", Conflict, "max_checkpoints"),
            (box.fork, taken.name, Conflict, "already a session"),
            (box.checkpoint, "../x", InvalidRequest, "name"),
        ]:
            with pytest.raises(kind, match=words):
                attempt(argument)
        result = box.run("x")
        assert (result.value, result.state, result.notices) == ("1", "kept", [])


def test_a_checkpoint_can_follow_a_restore_at_once(shared):
    with Sandbox(**shared, max_checkpoints=40) as box:
        # Small pages make the process that forked the new kernel slow to exit.
        box.run("things = [bytes([n % 255 + 1]) * 4000 for n in range(100_000)]")
        box.checkpoint("c0")
        for number in range(30):
            box.restore(f"c{number // 10}")
            box.checkpoint(f"c{number + 1}")
        assert box.run("len(things)").value == "100000"


@pytest.mark.skipif(LINUX < (5, 14), reason="needs MADV_POPULATE_WRITE")
def test_the_cell_after_a_rescue_copy_need_not_copy_the_pages_in_use(open_box, place):
    box = open_box()
    box.run("""
import mmap, resource
area = mmap.mmap(-1, 1000 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
def faults():
    before = resource.getrusage(0).ru_minflt
    for page in range(0, 1000, 2): area[page * mmap.PAGESIZE] += 1
    return resource.getrusage(0).ru_minflt - before""")
    assert int(box.run("faults()").value) >= 500

    def is_spared():
        await_rescue(**place)
        return int(box.run("faults()").value) < 50

    eventually(is_spared)
    kept = box.run("area[0]").value
    await_rescue(**place)
    assert box.run("faults(); import os; os._exit(1)").state == "restored"
    assert box.run("area[0]").value == kept

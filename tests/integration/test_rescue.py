"""After everyday work a crash comes back to the latest call, and nothing is done twice."""

import pytest

from cellblock.errors import Conflict
from rescuing import await_rescue, kernels
from waiting import eventually

SEGFAULT = "import ctypes; ctypes.memset(0, 0, 1)"
ARROW = """
import io, pandas as pd
rows = len(pd.read_csv(io.BytesIO(b'a,b\\n' + b'1,x\\n' * 300_000), engine='pyarrow'))
"""
SCIKIT_LEARN = """
import numpy as np
from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression
x = np.arange(4000.0).reshape(-1, 2)
slope = LinearRegression().fit(x[:, :1], 3 * x[:, 0]).coef_.round().item()
clusters = len(set(KMeans(3, random_state=0).fit(x).labels_))
"""
SEABORN_AND_PDFPLUMBER = """
import pdfplumber, seaborn
seaborn.lineplot(x=[1, 2], y=[3, 4]).set_title('Sales').figure.savefig('plot.pdf')
pdf = pdfplumber.open('plot.pdf')
pdf.pages[0].to_image()
'Sales' in pdf.pages[0].extract_text()
"""
STATSMODELS = """
import numpy as np, statsmodels.api as sm
x = np.arange(3000.0)
sm.OLS(2 * x + 5, sm.add_constant(x)).fit().params.round().tolist()
"""
JOBLIB = """
import joblib, numpy as np
large = np.ones(200_000)  # joblib passes this through a file.
[int(n) for n in joblib.Parallel(2)(joblib.delayed(np.sum)(large[n:]) for n in (0, 1))]
"""
OPENCV = """
import cv2, numpy as np
int(cv2.GaussianBlur(np.full((1500, 1500), 7, np.uint8), (9, 9), 0).max()), cv2.getNumThreads() > 0
"""
DUCKDB = """
import duckdb
duckdb.sql('set threads = 3')
own = globals().get('own') or duckdb.connect(config={'threads': 4})
own.execute('create table if not exists t as select range as n from range(1000000)')
ask = "select sum(range)::bigint, any_value(current_setting('threads')) from range(1000000)"
duckdb.sql(ask).fetchall(), own.execute('select max(n) from t').fetchall()
"""
SQLITE = "import sqlite3; db = sqlite3.connect('shop.db'); "
POOL = (
    "import multiprocessing\nwith multiprocessing.Pool(2) as pool: r = pool.map(abs, [-1, -2])\nr"
)
POPEN = "import subprocess; p = subprocess.Popen(['echo', 'hi'], stdout=-1, stderr=-1); "


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def crash_and_come_back(box, settings):
    """To the call before the crash."""
    box.run("latest = globals().get('latest', 0) + 1")
    latest = box.run("latest").value
    await_rescue(**settings)
    result = box.run(SEGFAULT)
    assert result.state == "restored", result.text
    assert result.notices[-1].fields["calls_undone"] == 0, result.text
    assert box.run("latest").value == latest


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        pytest.param(SCIKIT_LEARN + ARROW + "slope, clusters, rows", "(3.0, 3, 300000)", id="both"),
        slow(SCIKIT_LEARN + "slope, clusters", "(3.0, 3)", id="scikit-learn"),
        slow(STATSMODELS, "[5.0, 2.0]", id="statsmodels"),
        slow(SEABORN_AND_PDFPLUMBER, "True", id="seaborn and pdfplumber"),
        slow(ARROW + SEABORN_AND_PDFPLUMBER, "True", id="arrow and pdfplumber"),
        slow(OPENCV, "(7, True)", id="opencv"),
        pytest.param(ARROW + "rows", "300000", id="arrow"),
        pytest.param(JOBLIB, "[200000, 199999]", id="joblib"),
        pytest.param(DUCKDB, "([(499999500000, 3)], [(999999,)])", id="duckdb"),
        pytest.param(POOL, "[1, 2]", id="pool"),
        pytest.param(POPEN + "p.wait(), p.stdout.read()", "(0, b'hi\\n')", id="popen"),
        pytest.param(SQLITE + "db.execute('select 6 * 7').fetchall()", "[(42,)]", id="sqlite"),
    ],
)
def test_a_crash_comes_back_to_the_latest_call_and_the_work_can_be_done_again(
    box, shared, work, expected
):
    for _ in range(2):
        assert box.run(work, timeout=120).raise_for_status().value == expected
        crash_and_come_back(box, shared)
    assert box.run(work, timeout=120).raise_for_status().value == expected


def test_a_copy_leaves_joblib_s_workers_to_the_kernel(box):
    workers = "import joblib, multiprocessing; joblib.Parallel(2)(joblib.delayed(abs)(n) for n in "
    workers += "range(4)); sorted(child.pid for child in multiprocessing.active_children())"
    before = box.run(workers, timeout=120).raise_for_status().value
    with box.fork("own-workers") as fork:
        assert fork.run(workers, timeout=120).raise_for_status().value not in (before, "[]")
    assert box.run(workers).value == before


def test_a_restored_connection_sees_what_was_written_since_and_can_write(box, shared):
    box.run("import sqlite3; db = sqlite3.connect('orders'); db.execute('create table t(a)')")
    add = "db.execute('insert into t values (1)'); db.commit()"
    count = "db.execute('select count(*) from t').fetchall()"
    box.run(f"{add}; {count}").raise_for_status()
    await_rescue(**shared)
    assert box.run(f"{add}; {SEGFAULT}").state == "restored"
    assert box.run(f"{add}; {count}").value == "[(3,)]"
    assert box.run("db.execute('pragma integrity_check').fetchall()").value == "[('ok',)]"


def test_duckdb_keeps_its_threads_and_a_result_that_is_being_read(box):
    box.run("import duckdb, os; db = duckdb.connect(config={'threads': 4})")
    box.run("db.execute('from range(1000000)').fetchone()").raise_for_status()
    rest = "len(db.fetchall()), len(os.listdir('/proc/self/task')) >= 4"
    with box.fork("own-database") as fork:
        assert fork.run(rest).value == box.run(rest).value == "(999999, True)"


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_log_file_has_each_line_once(box, shared, mode):
    box.run(
        f"import logging; logging.basicConfig(filename='{mode}.log', filemode='{mode}', "
        "format='%(message)s', force=True); logging.error('before')"
    )
    await_rescue(**shared)
    assert box.run(f"logging.error('crashing'); {SEGFAULT}").state == "restored"
    box.run("logging.error('after')").raise_for_status()
    assert box.files.get(f"{mode}.log") == b"before\ncrashing\nafter\n"


def test_each_copy_has_a_finished_child_s_exit_code_and_unread_output(box):
    box.run(
        "import os, subprocess; p = subprocess.Popen('echo hi; exit 3', shell=True, stdout=-1)\n"
        "os.waitid(os.P_PID, p.pid, os.WEXITED | os.WNOWAIT)"
    ).raise_for_status()
    box.checkpoint("unread")
    for _ in range(3):
        assert box.run("p.stdout.read(), p.wait()").value == "(b'hi\\n', 3)"
        box.restore("unread")


def test_a_fork_has_locks_and_pipes_of_its_own(box):
    box.run("import multiprocessing, os; lock = multiprocessing.Lock(); r, w = os.pipe()")
    use = "os.write(w, b'x'); os.read(r, 9), os.write(w, b'y'), lock.acquire(False)"
    with box.fork("own-locks") as fork, fork.fork("own-locks-too") as second:
        for session in (box, fork, second):
            assert session.run(use).value == "(b'x', 1, True)"


@pytest.mark.parametrize(
    "schedule",
    [
        "task = asyncio.create_task(append_later())",
        "asyncio.get_running_loop().call_later(0.01, append_when_told)",
    ],
    ids=["task", "timer"],
)
def test_pending_asyncio_work_is_done_once(box, shared, schedule):
    box.run("""
import asyncio, os, pathlib, uuid
go, lines = (pathlib.Path(uuid.uuid4().hex) for _ in 'ab')
def append():
    with lines.open('a') as file: file.write('line\\n')
async def append_later():
    while not go.exists(): await asyncio.sleep(0.01)
    append()
def append_when_told():
    if go.exists(): append()
    else: asyncio.get_running_loop().call_later(0.01, append_when_told)
""")
    await_rescue(**shared)
    box.run(schedule).raise_for_status()
    with pytest.raises(Conflict, match="asyncio"):
        box.fork("twice")
    await_rescue(**shared)
    crash = f"go.touch()\nwhile not lines.exists(): await asyncio.sleep(0.01)\n{SEGFAULT}"
    assert box.run(crash).state == "restored"
    left = "await asyncio.sleep(0.05); len(asyncio.all_tasks()), lines.read_text()"
    assert box.run(left).value == "(1, 'line\\n')"


def test_neither_side_of_a_fork_deletes_the_other_s_files_by_dropping_them(box):
    box.run("""
import atexit, gc, os, pathlib, shutil, tempfile, weakref
class Owner: pass
folder, owner, evicted = tempfile.TemporaryDirectory(), Owner(), []
paths = [folder.name, tempfile.mkdtemp(), tempfile.mkdtemp(), f'{tempfile.mkdtemp()}/file']
pathlib.Path(paths[3]).touch()
weakref.finalize(owner, lambda: shutil.rmtree(paths[1]))
atexit.register(shutil.rmtree, paths[2])
weakref.finalize(owner, os.remove, paths[3])
weakref.finalize(owner, evicted.append, 1);
""").raise_for_status()
    drop = "del folder, owner; gc.collect(); evicted"
    exist = "[os.path.exists(path) for path in paths] == [True] * 4"
    with box.fork("dropper") as fork:
        assert fork.run(drop).value == "[1]"
        fork.run("exit()")
    assert box.run(exist).value == "True"
    with box.fork("keeper") as fork:
        assert box.run(drop).value == "[1]"
        assert fork.run(exist).value == "True"
        fork.run("folder.cleanup()")
    assert box.run("os.path.exists(paths[0])").value == "False"


def stops(result):
    return [notice for notice in result.notices if notice.code == "rescue_stopped"]


def test_the_next_result_says_once_why_rescue_stopped_and_again_if_it_stops_again(box, shared):
    for _ in range(2):
        safe = box.run("import socket; held = None").call
        await_rescue(**shared)
        assert not stops(box.run("held = socket.socket()"))
        await_rescue(**shared)
        (notice,) = stops(box.run("1"))
        assert "holds a socket" in notice and notice.fields == {"after_call": safe}
        await_rescue(**shared)
        assert not stops(box.run("2"))


def test_a_restore_says_why_its_copy_is_old_and_a_loss_why_there_was_none(box, shared):
    hold = "import socket; held = socket.socket()"
    box.run(hold)
    await_rescue(**shared)
    assert "no rescue copy: the kernel holds a socket" in box.run(SEGFAULT).text
    box.run("x = 1")
    await_rescue(**shared)
    box.run(hold)
    await_rescue(**shared)
    assert "No later copy could be taken: the kernel holds a socket" in box.run(SEGFAULT).text
    assert box.run("x").notices == []
    assert "socket" not in box.run(SEGFAULT).text


def test_a_copy_is_taken_when_the_obstacle_ends_by_itself(box, shared):
    box.run(
        "import os, subprocess; x = 1\n"
        "child = subprocess.Popen('until [ -e /tmp/done ]; do sleep 0.01; done', shell=True)"
    )
    await_rescue(**shared)
    assert any(kernel.rescue_obstacle for kernel in kernels(**shared))
    with box.session() as other:
        other.run("open('/tmp/done', 'w').close()").raise_for_status()
    eventually(lambda: not any(kernel.rescue_obstacle for kernel in kernels(**shared)))
    assert box.run(SEGFAULT).state == "restored"
    assert box.run("x, child.returncode").value == "(1, 0)"

"""Things that ordinary scripts and notebooks do to the interpreter that runs them."""

import pytest

from cellblock import Sandbox
from cellblock.errors import Conflict
from waiting import eventually

PUT_BACK = "sys.stdout could not be flushed, so it was put back.\n"


@pytest.fixture
def box(box):
    box.run("import asyncio, io, os, signal, sys, threading; x = 1").raise_for_status()
    return box


@pytest.mark.parametrize(
    ("harm", "stderr"),
    [
        ("sys.stdout.close()", ""),
        ("os.close(1)", ""),
        ("for _ in 'abc': sys.stdout = io.TextIOWrapper(sys.stdout.buffer)", ""),
        ("with open(os.devnull, 'w') as sys.stdout: pass", PUT_BACK),
        ("sys.stdout = type('NoFlush', (), {'write': len})()", PUT_BACK),
        ("sys.stdout = None", PUT_BACK),
        ("_ = sys.stdout.detach()", PUT_BACK),
    ],
)
@pytest.mark.parametrize(
    ("ending", "status", "value"), [("", "ok", None), ("x", "ok", "1"), ("1 / 0", "error", None)]
)
def test_a_cell_that_breaks_stdout_is_answered_and_the_next_can_print(
    box, harm, stderr, ending, status, value
):
    result = box.run(f"{harm}\n{ending}", timeout=10)
    assert (result.status, result.value, result.stderr) == (status, value, stderr)
    assert ("ZeroDivisionError" in result.text) == (status == "error")
    assert box.run("print(x)").text == "1\n"


@pytest.mark.parametrize("magic", ["%matplotlib inline", "%matplotlib agg\n%matplotlib inline"])
def test_the_matplotlib_magic_works(box, magic):
    box.run(magic).raise_for_status()
    assert len(box.run("import matplotlib.pyplot as plt; plt.plot([1, 2]);").images) == 1


def test_the_magics_that_change_folder_work(box):
    box.run("!mkdir -p below\n%bookmark top\n%cd below").raise_for_status()
    assert box.run("os.getcwd()").value == "'/workspace/below'"
    assert box.run("%cd -b top\nos.getcwd()").value == "'/workspace'"


@pytest.mark.parametrize("code", ["%run failing.py", "%run -m failing", "%%capture\ny = 2\n1 / 0"])
def test_an_error_under_a_magic_fails_its_cell(box, code):
    box.files.put("failing.py", b"y = 2\n1 / 0")
    result = box.run([code, "x = 3"])
    assert (result.error.name, result.cells[1].status) == ("ZeroDivisionError", "skipped")
    assert box.run("try: 1 / 0\nexcept Exception: get_ipython().showtraceback()").ok


def test_an_exception_with_a_broken_str_is_reported_and_spoils_no_later_traceback(box):
    result = box.run("class Odd(Exception):\n    def __str__(self): return self.no\nraise Odd")
    assert result.error.name == "Odd" and result.text.endswith("Odd: <exception str() failed>\n")
    assert box.run("1 / 0").text.startswith("Traceback (most recent call last):")


def test_the_helpers_outlast_the_reset_magic(box):
    box.run("%reset -f").raise_for_status()
    assert box.run("x").error.name == "NameError"
    assert box.run("run('echo hi').stdout").value == "'hi\\n'"
    assert box.run("exit(3)").error.name == "SystemExit"


def test_an_alarm_that_outlives_its_cell_is_reported_and_the_kernel_lives(shared):
    code = """
import os, signal; x = 1
def late(*_):
    if os.path.exists("ring"):
        signal.setitimer(signal.ITIMER_REAL, 0); os.remove("ring")
        raise TimeoutError("too late")
signal.signal(signal.SIGALRM, late); signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)"""
    with Sandbox(**shared) as box:
        box.run(code)
        (shared["workspace"] / "ring").touch()
        eventually(lambda: not (shared["workspace"] / "ring").exists())
        result = box.run("x")
    assert (result.state, result.value) == ("kept", "1")
    assert result.stderr.endswith("TimeoutError: too late\n")


@pytest.mark.parametrize("code", ["%%bash\necho hi", "await asyncio.to_thread(print, 'hi')"])
def test_a_thread_that_is_only_kept_for_next_time_does_not_prevent_a_checkpoint(box, code):
    assert box.run(code).text == "hi\n"
    box.checkpoint("after")
    assert box.run(code).text == "hi\n"
    box.restore("after")
    assert box.run(code).text == "hi\n"


def test_a_worker_thread_that_has_work_prevents_a_checkpoint_and_goes_on(box):
    box.run("go = threading.Event(); job = asyncio.get_event_loop().run_in_executor(None, go.wait)")
    with pytest.raises(Conflict, match="a running thread"):
        box.checkpoint("busy")
    assert box.run("go.set(); await job").value == "True"


def test_the_loop_s_signal_handlers_work_in_a_restored_kernel(box):
    box.run("got = asyncio.Event(); asyncio.get_event_loop().add_signal_handler(10, got.set)")
    box.checkpoint("listening")
    box.restore("listening")
    assert box.run("signal.raise_signal(10); await got.wait()", timeout=10).value == "True"


RINGING = """
import signal
def ring(*_):
    global armed
    if armed:
        armed = False
        raise TimeoutError
armed = False
signal.signal(signal.SIGALRM, ring); signal.setitimer(signal.ITIMER_REAL, 0.0007, 0.0007)"""


def test_a_signal_handler_that_raises_never_cuts_a_display_in_two(box):
    box.run(RINGING).raise_for_status()
    result = box.run("""
def show():  # In CPython 3.13 a `try` does not cover the jump back of a loop written inside it.
    while armed: display({"text/plain": ""}, metadata={"large": "x" * 300_000}, raw=True)
rings = 0
while rings < 300:
    try:
        armed = True
        show()
    except TimeoutError:
        rings += 1
rings""")
    assert (result.status, result.value, result.notices) == ("ok", "300", [])


def test_a_signal_handler_that_always_raises_between_cells_costs_no_checkpoint(box, shared):
    flag = shared["workspace"] / "ringing"
    box.run("""
def ring(*_):
    if os.path.exists("ringing"):
        open("ringing", "w").write("rang")
        __import__("time").sleep(0.005)  # So the next alarm is always due.
        raise TimeoutError
signal.signal(signal.SIGALRM, ring); signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)""")
    flag.touch()
    eventually(flag.read_text)
    for number in range(5):
        box.checkpoint(f"c{number}")
    flag.unlink()
    box.restore("c4")
    assert box.run("x").value == "1"


def test_a_cell_finds_the_signal_handler_that_an_earlier_one_set(box):
    box.run("signal.signal(signal.SIGUSR1, handler := lambda *_: print('rang'))")
    result = box.run("signal.raise_signal(signal.SIGUSR1); signal.getsignal(10) is handler")
    assert (result.stdout, result.value) == ("rang\n", "True")


def test_an_alarm_stops_a_task_that_a_cell_left_running(box, shared):
    box.run("""
import time
def ring(*_): raise TimeoutError
signal.signal(signal.SIGALRM, ring)
async def later():
    while not os.path.exists("go"): await asyncio.sleep(0.01)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        display('waiting'); time.sleep(60)
    except TimeoutError:
        os.remove("go")
task = asyncio.create_task(later())""").raise_for_status()
    (go := shared["workspace"] / "go").touch()
    eventually(lambda: not go.exists())
    assert box.run("task.done()").value == "True"


def test_a_process_that_is_forked_between_cells_has_the_session_s_signal_handlers(box, shared):
    box.run("""
import time
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
def later():
    global child
    while not os.path.exists("fork"): time.sleep(0.01)
    if not (child := os.fork()):
        os.remove("fork"); time.sleep(60); os._exit(0)
(thread := threading.Thread(target=later)).start()""").raise_for_status()
    (flag := shared["workspace"] / "fork").touch()
    eventually(lambda: not flag.exists())
    code = "thread.join(); os.kill(child, 15); os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])"
    assert box.run(code, timeout=10).value == "7"

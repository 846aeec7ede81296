"""One session exhausts a limit, and a bystander goes on."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cellblock import Sandbox
from waiting import eventually

GROW = "hoard = []\nwhile True: hoard.append(b'x' * (8 << 20))"


@pytest.fixture(scope="module")
def tight(image, tmp_path_factory):
    place = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    with Sandbox(**place, memory="1600m", pids=200, tmp_size="32m", preload=[]) as box:
        yield box
        box.stop_gateway()


@pytest.fixture
def bystander(tight):
    with tight.session() as session:
        session.run("kept = 41")
        yield session
        result = session.run("kept + 1")
        assert (result.value, result.state) == ("42", "kept")
    with tight.session() as newcomer:
        assert eventually(lambda: newcomer.bash("echo hello").stdout) == "hello\n"


@pytest.fixture
def greedy(tight, bystander):
    with tight.session() as session:
        yield session


def test_running_out_of_memory_kills_the_growing_session_not_one_that_holds_a_gigabyte(
    greedy, bystander
):
    bystander.run("held = b'x' * (1 << 30)", timeout=120).raise_for_status()
    with ThreadPoolExecutor() as pool:
        growing = pool.submit(greedy.run, GROW, timeout=120)
        while not growing.done():
            # It is in the middle of a cell for most of the time, and so at the fatal moment.
            assert bystander.run("import time; time.sleep(0.3); len(held)").value == str(1 << 30)
    result = growing.result()
    assert result.status == "died"
    assert "1600 MiB (the `memory` setting)" in result.text


def test_a_growing_subprocess_is_killed_and_not_a_larger_session(greedy, bystander):
    bystander.run("held = b'x' * (1 << 30)", timeout=120).raise_for_status()
    result = greedy.bash(f'python -c "{GROW}"', timeout=120)
    assert result.status in ("error", "died")


def test_a_thread_that_grows_between_calls_costs_only_its_own_session(greedy, bystander):
    bystander.run("held = b'x' * (1 << 30)", timeout=120).raise_for_status()
    pid = greedy.run(
        f"import os, threading; threading.Timer(0.2, exec, [{GROW!r}, {{}}]).start(); os.getpid()"
    ).value
    is_there = f"import os; os.path.exists('/proc/{pid}')"
    eventually(lambda: bystander.run(is_there).value == "False", 60)


def test_a_session_that_copies_its_checkpoints_pages_is_the_one_that_grows(greedy, bystander):
    bystander.run("held = b'x' * (800 << 20)", timeout=120).raise_for_status()
    greedy.run("data = bytearray(b'x') * (450 << 20)", timeout=120).raise_for_status()
    greedy.checkpoint("before")
    result = greedy.run("for n in range(0, len(data), 4096): data[n] = 0", timeout=120)
    assert result.status == "died"


@pytest.mark.parametrize(
    "loop",
    [
        "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass",
        "!bash -c 'f() { f | f & }; f; sleep 20' 2>/dev/null",
        "import threading, time\nwhile True:\n"
        "    try: threading.Thread(target=time.sleep, args=[60]).start()\n"
        "    except RuntimeError: pass",
    ],
)
def test_a_fork_loop_ends_its_own_session(greedy, loop):
    result = greedy.run(loop, timeout=30)
    assert result.status == "died"
    assert "200 (the `pids` setting)" in result.text


def test_a_full_tmpfs_fails_the_write_and_stops_no_session(tight, greedy):
    assert "No space left" in greedy.bash("cat /dev/zero > $TMPDIR/all").text
    with tight.session() as newcomer:
        assert newcomer.run("1").value == "1"
    greedy.close()
    with tight.session() as newcomer:
        eventually(lambda: newcomer.bash("head -c 20M /dev/zero > $TMPDIR/some").ok)

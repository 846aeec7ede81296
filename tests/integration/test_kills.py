"""Kill each part of a real container. No call hangs, each result is true, and the next works."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellblock import Sandbox
from cellblock.backends.docker.engine import engine
from stock import hold, is_locked
from waiting import eventually

PARTS = ["kernel", "fork server", "gateway", "container"]
LONG_CELL = "import os, time; os.system('echo line >> ran'); time.sleep(100)"
PIDS = """
import os
pids = filter(str.isdigit, os.listdir("/proc"))
gateway = [pid for pid in pids if "Uid:\\t60999" in read(f"/proc/{pid}/status")]
{"kernel": os.getpid(), "fork server": os.getppid(), "gateway": int(gateway[0])}
"""


@pytest.fixture(scope="module")
def chosen(image, tmp_path_factory):
    place = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    yield place | {"rescue": False, "preload": []}
    with Sandbox(**place, preload=[]) as janitor:
        janitor.stop_gateway()


@pytest.fixture
def box(chosen):
    for name in ("ran", "life"):
        (chosen["workspace"] / name).unlink(missing_ok=True)
    with Sandbox(**chosen) as box:
        yield box


def containers(chosen):
    with engine() as api:
        label = f"cellblock.workspace={chosen['workspace']}"
        return [each["Id"] for each in api.containers(all=True, filters={"label": label})]


def killer(part, session, chosen):
    pids = eval(session.run(hold("life") + "x = 41\n" + PIDS).raise_for_status().value)
    [container] = containers(chosen)

    def kill():
        with engine() as api:
            if part == "container":
                api.remove_container(container, force=True, v=True)
            else:
                command = ["sh", "-c", f"kill -9 {pids[part]}"]
                api.exec_start(api.exec_create(container, command), detach=True)

    return kill


def cause(part):
    return "SIGKILL" if part == "kernel" else "the gateway was stopped or replaced"


@pytest.mark.parametrize("part", PARTS)
def test_a_kill_while_idle_is_told_with_the_next_result(box, chosen, part):
    killer(part, box, chosen)()
    eventually(lambda: not is_locked(chosen["workspace"] / "life"))
    eventually(lambda: part == "kernel" or not containers(chosen))
    result = box.run("import os; os.system('echo line >> ran'); 'x' in dir()")
    assert (result.status, result.value, result.state) == ("ok", "False", "lost")
    assert cause(part) in result.text
    assert (chosen["workspace"] / "ran").read_text() == "line\n"
    assert len(containers(chosen)) == 1


@pytest.mark.parametrize("part", PARTS)
def test_a_kill_in_mid_cell_is_a_death_and_the_cell_is_not_run_again(box, chosen, part):
    with ThreadPoolExecutor() as threads, box.session("named") as session:
        kill = killer(part, session, chosen)
        running = threads.submit(session.run, [LONG_CELL, "1"], timeout=120)
        eventually((chosen["workspace"] / "ran").exists)
        kill()
        result = running.result(60)
        assert not is_locked(chosen["workspace"] / "life")
        assert (result.status, result.state, result.cells[1].status) == ("died", "lost", "skipped")
        assert cause(part) in result.text
        after = session.run("'x' in dir()")
    assert (after.value, after.state, after.notices) == ("False", "kept", [])
    assert (chosen["workspace"] / "ran").read_text() == "line\n"


@pytest.fixture
def controller(chosen):
    """Starts another process, which runs cells in a session and then waits to be killed."""
    started = []

    def controller(name, *cells):
        script = (
            "import sys; from cellblock import Sandbox\n"
            "workspace, home, name, *cells = sys.argv[1:]\n"
            "box = Sandbox(workspace, home=home, rescue=False, preload=[])\n"
            "session = box.session(name or None)\n"
            "for cell in cells: print(session.run(cell, timeout=120).status, flush=True)\n"
            "input()"
        )
        command = [sys.executable, "-c", script, chosen["workspace"], chosen["home"], name, *cells]
        started.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        assert started[-1].stdout.readline() == "ok\n"
        return started[-1]

    yield controller
    for process in started:
        process.kill()
        process.communicate()


def test_a_named_session_outlives_a_controller_killed_while_idle(box, controller):
    controller("idle", "x = 41").kill()
    with box.session("idle") as session:
        result = session.run("x")
    assert (result.value, result.state, result.notices) == ("41", "kept", [])


def test_the_cell_of_a_killed_controller_is_stopped_by_the_next_call(box, chosen, controller):
    process = controller("busy", "x = 41", LONG_CELL)
    eventually((chosen["workspace"] / "ran").exists)
    process.kill()
    with box.session("busy") as session:
        result = session.run("x")
    assert (result.value, result.stdout, result.state) == ("41", "", "kept")
    assert "previous call was cut off" in result.text
    assert (chosen["workspace"] / "ran").read_text() == "line\n"


def test_the_unnamed_sessions_of_killed_controllers_end_with_their_leases(box, chosen, controller):
    idle, busy, ran = (chosen["workspace"] / name for name in ("idle", "busy", "ran"))
    box.run("x = 41")
    processes = [controller("", hold(idle)), controller("", hold(busy), LONG_CELL)]
    eventually(ran.exists)
    for process in processes:
        process.kill()
    assert is_locked(idle) and is_locked(busy)
    eventually(lambda: not is_locked(idle) and not is_locked(busy), 60)
    assert box.run("x").value == "41"  # Its controller has been just as quiet, but is alive.


def test_a_named_session_that_nobody_holds_ends_at_its_idle_timeout(box, chosen):
    with Sandbox(**chosen, idle_timeout=1) as brief:
        brief.session("brief").run(hold("life"))
    eventually(lambda: not is_locked(chosen["workspace"] / "life"))
    result = box.session("brief").run("1")
    assert result.state == "lost" and "idle for more than 1 seconds" in result.text


def test_a_call_in_another_process_can_be_interrupted(box, chosen, controller):
    process = controller("theirs", "x = 41", LONG_CELL)
    eventually((chosen["workspace"] / "ran").exists)
    with box.session("theirs") as session:
        assert [info.busy for info in box.sessions() if info.name == "theirs"] == [True]
        session.interrupt()
        assert process.stdout.readline() == "cancelled\n"
        assert session.run("x").value == "41"


def test_orphans_leave_no_zombies(box):
    box.run("import glob, os\nfor _ in range(1000): os.system('true &')").raise_for_status()
    zombies = "run('grep -ls \"State:.Z\" /proc/*/status', quiet=True).stdout"
    eventually(lambda: box.run(zombies).value == "''")


def test_a_reset_with_checkpoints_is_as_clean_as_one_without(box, chosen):
    look = "import os, sys\n"
    look += "print(os.getcwd(), env('A'), env('B'), 'x' in dir(), 'wave' in sys.modules)"
    with box.session("s", env={"A": "old"}) as session:
        session.run("import os, wave; x = 41; env('B', 'set'); os.chdir('/')")
        session.checkpoint("before")
        session.bash("touch /workspace/life; flock /workspace/life sleep 100 &")
        eventually(lambda: is_locked(chosen["workspace"] / "life"))
        session = box.session("s")
        result = box.session("s", env={"A": "new"}).run(look, reset=True)
        assert (result.stdout, result.notices) == ("/workspace new None False False\n", [])
        eventually(lambda: not is_locked(chosen["workspace"] / "life"))
        session.restore("before")
        assert session.run(look).stdout == "/ old set True True\n"

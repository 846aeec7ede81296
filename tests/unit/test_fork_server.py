"""The fork server's decisions and its use of Linux, with no container."""

import os
import signal
import subprocess
import sys

import pytest

from cellblock_gateway import fork_requests
from cellblock_gateway.forkserver import oom_ranking, watchdog
from cellblock_gateway.system import oom_score, process_tags
from cellblock_gateway.system.oom_score import Rank
from waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20
LIMIT = 1000 * MIB


@pytest.fixture(autouse=True)
def limit(monkeypatch):
    monkeypatch.setattr(oom_score, "_limit", lambda: LIMIT)


def run_script(script):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def status(mib, ticks=0):
    return process_tags.Status("python", 1, ticks, mib * MIB, False, True)


@pytest.mark.parametrize(
    "sent",
    [
        fork_requests.NewTag(),
        fork_requests.Signal(pid=7, tag=process_tags.FIRST - 1, number=2),
        fork_requests.ForkKernel("scratch", 5, "ff", is_new_session=True),
    ],
)
def test_a_request_arrives_as_it_was_sent(sent):
    assert fork_requests.decode(fork_requests.encode(sent, 3)) == (3, sent)


@pytest.mark.parametrize("idle_mib", [1, 500, 800, 950])
def test_a_small_kernel_that_runs_goes_before_an_idle_one_of_any_size(idle_mib):
    def badness(rank, mib):
        return oom_score.adjustment(rank, mib * MIB) + mib

    assert badness(Rank.RUNNING, 20) > badness(Rank.IDLE, idle_mib)


def test_a_rise_goes_to_whoever_grew_and_older_growth_fades():
    ledger = oom_ranking.GrowthLedger()
    ledger.record(100 * MIB, {1: status(50), 2: status(50)})
    assert ledger.record(800 * MIB, {1: status(750), 2: status(50)}) == {1}
    assert ledger.record(950 * MIB, {1: status(750), 2: status(200)}) == {2}
    assert ledger.record(900 * MIB, {1: status(700), 2: status(200)}) is None


def test_a_rise_that_is_in_nobody_s_size_goes_to_the_busiest_and_not_to_a_new_fork():
    ledger = oom_ranking.GrowthLedger()
    ledger.record(MIB, {1: status(400, ticks=900), 2: status(50)})
    after = {1: status(400, ticks=901), 2: status(50, ticks=5), 3: status(400)}
    assert ledger.record(100 * MIB, after) == {2}


def test_growth_is_not_held_against_a_kernel_whose_cell_has_ended():
    idle = oom_score.adjustment(Rank.IDLE, 800 * MIB)
    for mib in (700, 800, 805):  # Linux reclaims pages of code, and a rescue copy takes a few.
        assert oom_ranking.next_adjustment(idle, status(mib), is_growing=True) == idle
    by_a_thread = oom_ranking.next_adjustment(idle, status(820), is_growing=True)
    assert by_a_thread == oom_score.adjustment(Rank.GROWING, 820 * MIB)
    steady = oom_ranking.next_adjustment(by_a_thread, status(820), is_growing=False)
    assert steady == oom_score.adjustment(Rank.RUNNING, 820 * MIB)


@pytest.mark.parametrize(
    ("held_alone", "growth", "expected"),
    [(200, 200, True), (700, -500, True), (20, 20, False), (60, 900, False)],
    ids=["rewritten", "deleted", "small", "runaway"],
)
def test_a_rescue_copy_is_in_the_way_when_the_growth_is_its_doing(held_alone, growth, expected):
    assert watchdog.is_in_the_way(held_alone * MIB, growth * MIB) is expected


def test_a_process_is_dying_once_it_is_killed():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        eventually(lambda: process_tags.status(child.pid).name == "cat")
        assert not process_tags.is_dying(child.pid)
        child.send_signal(signal.SIGKILL)
        eventually(lambda: process_tags.is_dying(child.pid))


def test_ordering_a_removal_does_not_wait_for_it(tmp_path):
    os.mkfifo(tmp_path / "gate")
    done = run_script(f"""
import os
from cellblock_gateway.forkserver import folders
from cellblock_gateway.forkserver.janitor import Janitor
gate = "{tmp_path}/gate"
def remove(name):
    if name == "slow": open(gate).read()
    if name == "broken": raise RecursionError
    print(name, flush=True)
folders.remove = remove
janitor = Janitor()
for name in ("slow", "broken", "next"): janitor.remove(name)
print("free", flush=True)
open(gate, "w").close()
janitor.close()
os.wait()
""")
    assert done.stdout.split() == ["free", "slow", "next"], done.stderr


def test_the_filter_refuses_only_to_set_another_process_s_limit():
    done = run_script("""
import os, resource, subprocess
from cellblock_gateway.system import linux
linux.prctl(38, 1)  # No new privileges, as in the container.
linux.forbid_limiting_others()
with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
    for pid, *limit in [(0,), (0, (0, 0)), (child.pid,), (child.pid, (0, 0))]:
        try: resource.prlimit(pid, resource.RLIMIT_CORE, *limit); print("allowed")
        except PermissionError: print("refused")
""")
    assert done.stdout.split() == ["allowed", "allowed", "allowed", "refused"], done.stderr

"""The pool's rules, with the real controller on a pretend gateway and a pretend clock."""

import itertools
import json
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from cellblock.controller import Controller
from cellblock.errors import Busy, Conflict, GatewayError, InvalidRequest, NotFound, StorageError
from cellblock.gateway.api import OutOfDescriptors, Unresponsive
from cellblock.gateway.protocol import MAX_OUTBOX_FILES, METADATA_KEY, OutboxEntry
from cellblock.models import operations as ops
from cellblock.models.base import Nothing
from cellblock.models.calls import Cell, ExecuteRequest
from cellblock.models.sessions import CheckpointRequest, SessionRef
from cellblock.sessions.store import RecordStore
from cellblock.settings import Settings
from pretend import Host, PretendBackend, SteppedLoop


class World:
    """Controllers that share a home, a workspace and a gateway, as processes would."""

    def __init__(self):
        self.host, self.loop, self.numbers = Host(), SteppedLoop(), itertools.count()
        self.controllers, self._stack = [], ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "workspace/sub").mkdir(parents=True)
        began = time.time()
        self._stack.enter_context(mock.patch("time.time", lambda: began + self.loop.now))

    def controller(self, keeps_spare=False, **changes):
        place = {name: self.folder / name for name in ("home", "workspace")}
        controller = Controller(Settings(**place, **changes), keeps_spare=keeps_spare)
        controller.backend = PretendBackend(self.host, controller.settings, controller.workspace)
        self.controllers.append(controller)
        return controller

    def send(self, controller, session, verb="ok", **fields):
        number = next(self.numbers)
        request = ExecuteRequest(cells=[Cell(f"{verb} {number}")], session=session, **fields)
        task = self.loop.create_task(controller.perform(ops.EXECUTE, request))
        task.number = number
        return task

    def begin(self, *arguments, **fields):
        task = self.send(*arguments, **fields)
        self.loop.advance(0.01)
        return task

    def run(self, *arguments, **fields):
        return self.begin(*arguments, **fields).result()

    def do(self, work):
        task = self.loop.create_task(work)
        for _ in range(40):
            if not task.done():
                self.loop.advance(0.5)
        return task.result()

    def names(self, controller):
        listing = self.do(controller.perform(ops.LIST_SESSIONS, Nothing()))
        return [info.name for info in listing.sessions]

    def release(self):
        for kernel in list(self.host.kernels.values()):
            kernel.finish()
        self.loop.advance(0.02)

    def close(self):
        with self._stack, closing(self.loop):
            for controller in self.controllers:
                self.do(controller.close())


@pytest.fixture
def world():
    with closing(World()) as world:
        yield world
    assert not world.host.faults and not world.host.twice_begun()


def test_calls_to_one_session_run_in_arrival_order(world):
    one = world.controller()
    calls = [world.send(one, "s", "wait") for _ in range(4)]
    for count in range(1, 5):
        world.loop.advance(0.1)
        assert world.host.begun == [call.number for call in calls[:count]]
        world.release()
    assert all(call.result().ok for call in calls)


def test_waiting_in_the_queue_does_not_use_up_the_timeout(world):
    one = world.controller()
    world.begin(one, "s", "wait")
    queued = world.begin(one, "s", timeout=1)
    world.loop.advance(20)
    world.release()
    assert queued.result().ok


def test_the_queue_has_a_limit_of_its_own(world):
    one = world.controller(queue_timeout=3)
    world.begin(one, "s", "wait")
    queued = world.begin(one, "s")
    world.loop.advance(4)
    with pytest.raises(Busy, match="Nothing ran: the call waited 3 seconds"):
        queued.result()


def test_a_timeout_is_at_most_ten_minutes(world):
    call = world.begin(world.controller(), "~s", "wait", timeout=9999)
    world.loop.advance(605, step=5)
    clamped, timed_out, advice = call.result().notices
    assert (clamped.code, timed_out) == ("timeout_clamped", "Command timed out after 600 seconds")
    assert advice == "To run longer, start it as a job, in the background."


@pytest.mark.parametrize("mark", ["", "~"])
def test_a_fifth_session_evicts_the_one_used_longest_ago(world, mark):
    one = world.controller()
    for name in "abcdae":
        world.run(one, mark + name)
    assert world.names(one) == [mark + name for name in "acde"]
    result = world.run(one, mark + "b")
    assert result.state == "lost" and "evicted" in result.text and "max_sessions" in result.text
    assert world.run(one, mark + "b").notices == []


def test_when_all_are_busy_a_new_session_waits_for_at_most_its_timeout(world):
    one = world.controller(max_sessions=1)
    busy = world.begin(one, "a", "wait")
    hasty, patient = world.begin(one, "b", timeout=2), world.begin(one, None, timeout=20)
    world.loop.advance(3)
    with pytest.raises(Busy, match="max_sessions"):
        hasty.result()
    world.release()
    assert busy.result().ok and patient.result().ok


def test_a_busy_session_is_passed_over_though_it_was_used_longest_ago(world):
    one = world.controller(max_sessions=2)
    world.begin(one, "busy", "wait")
    world.run(one, "idle")
    assert world.run(one, "new").ok and world.names(one) == ["busy", "new"]


def test_the_limit_is_per_controller(world):
    one, other = world.controller(max_sessions=1), world.controller(max_sessions=1)
    world.run(one, "a")
    world.run(other, "a")
    world.run(one, "b")
    assert world.run(other, "a").state == "kept"


def test_idleness_counts_from_the_end_of_the_last_call(world):
    one = world.controller()
    call = world.begin(one, "~s", "wait", timeout=600)
    world.loop.advance(400, step=5)
    world.release()
    world.loop.advance(290, step=5)
    assert call.result().ok and world.names(one) == ["~s"]
    world.loop.advance(45, step=5)
    assert not world.host.kernels
    assert "idle for more than 300 seconds" in world.run(one, "~s").text


def test_the_sweep_removes_a_dead_session_and_starts_no_gateway(world):
    one = world.controller(keeps_spare=True)
    world.run(one, "~s")
    world.host.kernels["0"].die()
    one.backend.invalidate()
    world.loop.advance(31)
    assert "0" not in world.host.kernels
    world.run(one, "~t")
    world.host.kernels["1"].die()
    world.host.crash()
    one.backend.invalidate()
    world.loop.advance(400, step=5)
    assert (world.host.api, world.host.starts) == (None, 1)
    assert [world.run(one, name).state for name in ("~s", "~t")] == ["lost", "lost"]


def test_the_heartbeat_finds_a_kernel_that_vanished_in_silence(world):
    call = world.begin(world.controller(), "s", "wait")
    world.host.kernels.clear()
    world.loop.advance(6)
    assert (call.result().status, call.result().state) == ("died", "lost")


def test_a_sweep_leaves_the_sessions_of_another_policy_alone(world):
    world.run(world.controller(idle_timeout=1, sweep_interval=999), "s")
    world.run(world.controller(pids=99), "t")
    world.loop.advance(31)
    assert world.run(world.controllers[0], "s").state == "kept"


def test_a_session_that_another_process_swept_away_starts_afresh(world):
    one = world.controller(idle_timeout=1, sweep_interval=999)
    world.run(one, "s")
    world.run(world.controller(), "t")
    world.loop.advance(31)
    result = world.run(one, "s")
    assert (result.status, result.state, len(result.notices)) == ("ok", "lost", 1)
    assert world.names(one) == ["s", "t"]


def test_a_dead_gateway_has_no_sessions_and_listing_them_starts_none(world):
    one = world.controller()
    world.run(one, "s")
    world.run(one, "~t")
    world.host.crash()
    assert (world.names(one), world.host.api) == ([], None)
    world.run(one, "u")
    assert world.names(one) == ["u"]


def test_a_kernel_is_restarted_once_and_then_needs_a_reset(world):
    one = world.controller()
    verbs = ["die", "ok", "die", "die"]
    assert [world.run(one, "s", verb).status for verb in verbs] == ["died", "ok", "died", "died"]
    for _ in range(2):
        with pytest.raises(
            Conflict, match="Python kernel restarted too many times in this session"
        ):
            world.run(one, "s")
    assert world.run(one, "s", reset=True).ok


def test_a_kill_after_a_timeout_is_no_restart(world):
    one = world.controller()
    for _ in range(3):
        call = world.begin(one, "s", "stuck", timeout=1)
        world.loop.advance(2.5)
        assert not call.done()
        world.loop.advance(1.5)
        assert (call.result().status, call.result().state) == ("timeout", "lost")


def test_a_gateway_that_cannot_kill_a_cell_is_replaced_before_the_call_returns(world):
    call = world.begin(world.controller(), "s", "stuck", timeout=1)
    world.host.api.is_frozen = True
    world.loop.advance(4.5)
    assert (call.result().status, call.result().state) == ("timeout", "lost")
    assert not world.host.kernels


def test_a_loss_that_a_cancelled_caller_never_heard_of_comes_with_the_next_result(world):
    one = world.controller()
    world.begin(one, "s", "stuck").cancel()
    world.loop.advance(3)
    result = world.run(one, "s")
    assert result.state == "lost" and "would not stop" in result.text


def test_doctors_sessions_neither_wait_for_a_users_nor_evict_them(world):
    one = world.controller(max_sessions=1)
    world.begin(one, "s", "wait")
    assert [world.run(one, f"~doctor-{n}").state for n in (1, 2, 1)] == ["kept"] * 3
    world.release()
    assert world.run(one, "s").state == "kept"


def test_a_request_that_never_reached_the_kernel_is_sent_again(world):
    one = world.controller()
    world.run(one, "s")
    world.host.kernels["0"].is_dead = True
    result = world.run(one, "s")
    assert (result.status, result.state) == ("ok", "lost")


def test_per_call_kernels_are_always_shut_down(world):
    one = world.controller(kernel_mode="per-call")
    results = [world.run(one, "s", verb) for verb in ("ok", "die", "ok")]
    assert [result.stdout for result in results] == ["[]"] * 3
    cancelled = world.begin(one, "s", "wait")
    cancelled.cancel()
    world.loop.advance(0.1)
    assert cancelled.cancelled() and not world.host.kernels


def test_a_per_call_run_does_not_say_that_its_state_is_kept(world):
    request = ExecuteRequest(cells=[Cell("ok 100"), Cell("wait 101")], timeout=1)
    result = world.do(world.controller().perform(ops.EXECUTE, request))
    assert result.notices[-1] == "Cell 2 did not finish."


def test_a_known_name_with_another_cwd_is_a_separate_kernel(world):
    one = world.controller()
    world.run(one, "s")
    result = world.run(one, "s", cwd="sub")
    assert result.stdout == "[]" and "separate kernel" in result.text


@pytest.mark.parametrize("cwd", ["missing", "..", "/etc"])
def test_a_bad_cwd_is_refused_before_anything_starts(world, cwd):
    with pytest.raises(InvalidRequest):
        world.run(world.controller(), "s", cwd=cwd)
    assert world.host.starts == 0


def test_closing_stops_the_running_call_and_runs_none_that_wait(world):
    one = world.controller(max_sessions=1)
    running = world.begin(one, "s", "wait")
    waiting = [world.begin(one, name) for name in ("s", "~t", None)]
    world.do(one.close())
    assert running.result().status == "cancelled"
    for call in waiting:
        with pytest.raises(InvalidRequest, match="Nothing ran: the sandbox was closed"):
            call.result()
    assert world.host.begun == [running.number]


def test_another_process_can_interrupt_and_close_a_named_session(world):
    one, other = world.controller(), world.controller()
    call = world.begin(one, "s", "wait")
    world.do(other.perform(ops.INTERRUPT, SessionRef(session="s")))
    assert call.result().status == "cancelled"
    world.do(other.perform(ops.CLOSE_SESSION, SessionRef(session="s")))
    assert not world.host.kernels
    assert world.run(one, "s").stdout == "[]"


def test_a_call_whose_output_cannot_be_taken_stops_its_code_before_it_raises(world):
    one = world.controller()
    with mock.patch("cellblock.output.sink.Sink.take", side_effect=OSError(5, "I/O error")):
        call = world.begin(one, "s", "wait")
    with pytest.raises(StorageError):
        call.result()
    assert not world.host.kernels["0"].cell


def test_warming_up_starts_the_kernel_that_the_first_call_gets(world):
    one = world.controller(keeps_spare=True)
    world.do(one.perform(ops.WARM_UP, Nothing()))
    [spare] = world.host.kernels.values()
    world.run(one, "s")
    assert spare.variables == [0]


def test_skip_check_skips_the_spare_kernel(world):
    world.run(world.controller(keeps_spare=True, skip_check=True), "s")
    assert len(world.host.kernels) == 1


def test_a_kernel_start_is_retried_once(world):
    one = world.controller()
    world.host.refusals = [GatewayError("500")] * 3
    with pytest.raises(GatewayError, match="500"):
        world.run(one, "s")
    assert len(world.host.refusals) == 1
    assert world.run(one, "s").ok


@pytest.mark.parametrize(("failures", "starts"), [(1, 1), (2, 2)])
def test_out_of_descriptors_releases_idle_sessions_then_restarts_the_gateway(
    world, failures, starts
):
    one = world.controller()
    world.run(one, "idle")
    world.host.refusals = [OutOfDescriptors("Too many open files")] * failures
    assert world.run(one, "new").ok and world.host.starts == starts
    assert "too many open files" in world.run(one, "idle").text


def test_out_of_descriptors_never_restarts_a_gateway_with_a_running_cell(world):
    busy = world.begin(world.controller(), "~busy", "wait")
    world.host.refusals = [OutOfDescriptors("Too many open files")] * 2
    with pytest.raises(OutOfDescriptors):
        world.run(world.controller(), "new")
    world.release()
    assert busy.result().ok


@pytest.mark.parametrize("damage", [b"{", b"[]", b"\0" * 100])
def test_a_damaged_record_is_a_loss_with_a_notice(world, damage):
    one = world.controller()
    world.run(one, "s")
    RecordStore(one.settings).path("s", ".").write_bytes(damage)
    result = world.run(one, "s")
    assert (result.ok, result.state) == (True, "lost") and "damaged" in result.text


def test_a_record_from_a_newer_version_is_refused_and_left_alone(world):
    one = world.controller()
    file = RecordStore(one.settings).path("s", ".")
    file.write_text(newer := '{"format": 2, "name": "s", "kernel": {"id": 1}}')
    with pytest.raises(StorageError, match="newer cellblock"):
        world.run(one, "s")
    assert file.read_text() == newer


def test_a_record_of_the_first_release_opens_whole(world):
    one = world.controller()
    stored = {
        "format": 1,
        "name": "s",
        "cwd": ".",
        "env": {"A": "1"},
        "calls": 7,
        "turn": "ab",
        "started": time.time(),
        "last_used": time.time(),
        "idle_timeout": 300.0,
        "gateway": "0123",
        "kernel": None,
        "sender": None,
        "running": False,
        "deaths": 0,
        "checkpoints": [],
        "outbox": "beef",
        "collected": {"a.txt": [1, 2]},
        "state": "lost",
        "notices": ["Earlier variables are lost: it was evicted."],
    }
    file = RecordStore(one.settings).path("s", ".")
    file.write_text(json.dumps(stored).ljust(2048))
    result = world.run(one, "s")
    assert (result.call, result.state, result.notices) == (8, "lost", stored["notices"])
    assert json.loads(file.read_text())["env"] == {"A": "1"}


def test_a_notice_keeps_its_code_on_its_way_through_a_record(world):
    one = world.controller(max_sessions=1)
    world.run(one, "a")
    world.run(one, "b")
    [notice] = world.run(world.controller(), "a").notices
    assert (notice.code, notice.fields["cause"]) == ("variables_lost", "evicted")


@pytest.mark.parametrize("operation", [ops.RESTORE, ops.DELETE_CHECKPOINT])
def test_a_mistyped_name_evicts_nobody(world, operation):
    one = world.controller(max_sessions=1)
    world.run(one, "a")
    with pytest.raises(NotFound):
        world.do(one.perform(operation, CheckpointRequest(session="typo", name="x")))
    assert world.names(one) == ["a"] and world.run(one, "a").state == "kept"


def test_a_call_that_is_refused_or_cannot_start_evicts_nobody(world):
    one = world.controller(max_sessions=1)
    world.run(world.controller(), "b", env={"A": "1"})
    world.run(one, "a")
    with pytest.raises(Conflict, match="another env"):
        world.run(one, "b", env={"A": "2"})
    world.host.refusals = [GatewayError("500")] * 2
    with pytest.raises(GatewayError):
        world.run(one, "c")
    full_disk = mock.patch("cellblock.audit.AuditLog._append", side_effect=OSError(28, "full"))
    with full_disk, pytest.raises(StorageError):
        world.run(one, "d")
    world.loop.advance(31)
    assert world.run(one, "a").state == "kept"


@pytest.mark.parametrize("session", [None, "~command"])
def test_calls_that_keep_nothing_evict_nobody(world, session):
    one = world.controller(max_sessions=2)
    for name in "ab":
        world.run(one, name)
    calls = [world.begin(one, session, "wait", keep=False) for _ in range(4)]
    assert len(world.host.begun) <= 2 + 2, "they still count as sessions while they run"
    for _ in calls:
        world.release()
    assert [call.result().stdout for call in calls] == ["[]"] * 4
    assert [world.run(one, name).state for name in "ab"] == ["kept", "kept"]
    assert len(world.host.kernels) == 2


@pytest.mark.parametrize("spelling", ["sub", "./sub/", "/workspace/sub", "link"])
def test_a_session_can_be_stopped_once_its_folder_is_renamed(world, spelling):
    one, workspace = world.controller(), world.folder / "workspace"
    (workspace / "link").symlink_to("sub")
    call = world.begin(one, "s", "wait", cwd=spelling)
    (workspace / "sub").rename(workspace / "moved")
    ref = SessionRef(session="s", cwd=spelling)
    world.do(one.perform(ops.INTERRUPT, ref))
    assert call.result().status == "cancelled"
    world.do(one.perform(ops.CLOSE_SESSION, ref))
    assert not world.host.kernels


def test_an_interrupt_ends_the_wait_for_a_place(world):
    one = world.controller(max_sessions=1)
    busy = world.begin(one, "a", "wait")
    waiting = world.begin(one, "b", timeout=100)
    world.do(one.perform(ops.INTERRUPT, SessionRef(session="b")))
    result = waiting.result()
    assert (result.status, result.call, result.cells[0].status) == ("cancelled", 0, "skipped")
    assert world.host.begun == [busy.number] and not busy.done()


@pytest.mark.parametrize("error", [RuntimeError("a bug"), Unresponsive("slow")])
def test_the_heartbeat_outlives_a_bad_round_and_stops_no_cell_for_it(world, error):
    call = world.begin(world.controller(), "s", "wait")
    with mock.patch.object(world.host.api, "request", side_effect=error):
        world.loop.advance(6)
    assert not call.done()
    world.host.kernels.clear()
    world.loop.advance(6)
    assert call.result().status == "died"


def test_a_checkpoint_that_is_deleted_or_killed_frees_its_place(world):
    one = world.controller(max_checkpoints=1)

    def ask(operation, name):
        return world.do(one.perform(operation, CheckpointRequest(session="s", name=name)))

    ask(ops.CHECKPOINT, "first")
    with pytest.raises(Conflict, match="Delete one"):
        ask(ops.CHECKPOINT, "second")
    ask(ops.DELETE_CHECKPOINT, "first")
    ask(ops.CHECKPOINT, "second")
    world.host.kernels["0"].checkpoints.clear()
    assert world.do(one.perform(ops.LIST_SESSIONS, Nothing())).sessions[0].checkpoints == []
    ask(ops.CHECKPOINT, "second")


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (2, "Cell 2 did not run. Earlier state is kept, so only the cells from 1 on need to be"),
        (4, "Cells 2 to 4 did not run. Earlier state is kept, so only the cells from 1 on need"),
    ],
)
def test_cells_that_were_skipped_are_among_those_to_send_again(world, cells, advice):
    code = [Cell("wait 100"), *[Cell(f"ok {number}") for number in range(1, cells)]]
    request = ExecuteRequest(cells=code, session="s", timeout=1)
    assert advice in world.do(world.controller().perform(ops.EXECUTE, request)).text


@pytest.mark.parametrize("is_in_another_process", [False, True])
def test_a_rescue_is_told_at_whatever_step_its_caller_is_cancelled(world, is_in_another_process):
    one = world.controller()
    for turns in range(25):
        caller = world.controller() if is_in_another_process else one
        world.run(one, "s", reset=True)
        [kernel] = world.host.kernels.values()
        kernel.rescue_copy = []
        kernel.die()
        world.loop.settle()
        call = world.send(caller, "s")
        world.loop.tick(turns)
        call.cancel()
        world.loop.advance(0.1)
        result = world.run(caller, "s") if call.cancelled() else call.result()
        assert result.state == "restored", turns


def test_a_rescue_is_in_the_record_at_once_in_case_this_process_is_killed(world):
    one = world.controller()
    world.run(one, "s")
    world.host.kernels["0"].rescue_copy = []
    file, left_by_a_kill = RecordStore(one.settings).path("s", "."), {}

    async def after_the_cells(*_):
        left_by_a_kill.update(json.loads(file.read_text()))
        return []

    with mock.patch("cellblock.runs.service.refusal_notices", after_the_cells):
        world.run(one, "s", "die")
    assert (left_by_a_kill["state"], left_by_a_kill["running"]) == ("restored", False)


def test_another_process_can_interrupt_a_first_call_that_waits_for_a_place(world):
    one = world.controller(max_sessions=1)
    world.begin(one, "a", "wait")
    waiting = world.begin(one, "b", timeout=100)
    world.do(world.controller().perform(ops.INTERRUPT, SessionRef(session="b")))
    assert waiting.result().status == "cancelled"
    assert not RecordStore(one.settings).path("b", ".").exists()


def test_a_run_in_per_call_mode_is_interrupted_by_its_session_s_name(world):
    one = world.controller(kernel_mode="per-call")
    call, other = world.begin(one, "s", "wait"), world.begin(one, "t", "wait")
    world.do(one.perform(ops.INTERRUPT, SessionRef(session="s")))
    assert call.result().status == "cancelled" and not other.done()


@pytest.mark.parametrize("operation", [ops.CHECKPOINT, ops.FORK])
def test_a_copy_that_is_refused_evicts_nobody(world, operation):
    one = world.controller(max_sessions=2)
    world.run(world.controller(), "elsewhere")
    for name in "ab":
        world.run(one, name)
    world.host.obstacle = "a thread is running"
    with pytest.raises(Conflict, match="a thread is running"):
        world.do(one.perform(operation, CheckpointRequest(session="elsewhere", name="x")))
    assert world.names(one) == ["a", "b", "elsewhere"]


def test_a_last_call_that_is_refused_does_not_end_its_session(world):
    one = world.controller()
    first = world.run(one, "s")
    with pytest.raises(Conflict, match="another env"):
        world.run(one, "s", env={"A": "1"}, keep=False)
    assert (first.stdout, world.run(one, "s").stdout) == ("[]", "[0]")


def test_the_notice_of_a_loss_is_not_crowded_out(world):
    one = world.controller(max_sessions=1)
    world.run(one, "a")
    world.run(one, "b")
    (world.folder / "home/modules").mkdir()
    for number in range(12):
        (world.folder / f"home/modules/{number}.py").write_bytes(b"\xff")
    result = world.run(one, "a")
    assert (result.state, result.notices[0].code) == ("lost", "variables_lost")


def finish_with_report(world, call, **report):
    """End a `wait` cell as if the gateway, or the cell's own code, had sent this report."""
    [kernel] = (each for each in world.host.kernels.values() if each.cell)
    kernel.cell[1].say("status", {"execution_state": "busy"}, None, {METADATA_KEY: report})
    world.release()
    for _ in range(100_000):  # Files are stored in threads, which run by the real clock.
        if call.done():
            break
        world.loop.call_soon(time.sleep, 0.0001)
        world.loop.settle()
    return call.result()


A_FILE = [OutboxEntry("a.txt", 1, 1, is_sent=True), OutboxEntry("a.txt", 1, 1, follows=1)]


def test_artifacts_are_collected_from_a_gateway_that_once_answered_late(world):
    call = world.begin(world.controller(), None, "wait")
    world.host.api.is_silent, world.host.outbox = True, A_FILE
    result = finish_with_report(world, call, outbox_stamp="1")
    assert [artifact.name for artifact in result.artifacts] == ["a.txt"]


def test_a_file_that_a_full_disk_refused_is_stored_by_the_next_call(world):
    one, world.host.outbox = world.controller(), A_FILE
    with mock.patch("cellblock.artifacts.drafts.Draft.write", side_effect=OSError(28, "full")):
        result = finish_with_report(world, world.begin(one, "s", "wait"), outbox_stamp="1")
    assert [notice.code for notice in result.notices] == ["file_not_saved"]
    result = finish_with_report(world, world.begin(one, "s", "wait"), outbox_stamp="1")
    assert [artifact.name for artifact in result.artifacts] == ["a.txt"]


def test_a_name_that_is_listed_again_and_again_counts_towards_the_limit_on_files(world):
    world.host.outbox = [OutboxEntry("a.txt", 1, 1)] * (MAX_OUTBOX_FILES + 1)
    result = finish_with_report(
        world, world.begin(world.controller(), "s", "wait"), outbox_stamp="1"
    )
    assert f"more than {MAX_OUTBOX_FILES} files" in result.text


@pytest.mark.parametrize(
    "report", [{"outbox_stamp": "x" * 100_000}, {"rescue_stopped": {"obstacle": "x" * 100_000}}]
)
def test_a_report_that_code_forges_swells_neither_the_result_nor_the_record(world, report):
    one = world.controller()
    result = finish_with_report(world, world.begin(one, "s", "wait"), **report)
    assert result.ok and len(result.text) < 5000
    assert RecordStore(one.settings).path("s", ".").stat().st_size < 5000


def test_a_kernel_that_is_stale_for_ever_is_given_up(world):
    world.host.setup_report = {"is_stale": True}
    with pytest.raises(GatewayError, match="could not be set up"):
        world.do(world.controller().perform(ops.EXECUTE, ExecuteRequest(cells=[Cell("ok 1")])))
    assert not world.host.kernels


def test_a_garbled_report_on_a_kernel_s_setup_is_ignored(world):
    world.host.setup_report = 5
    assert world.run(world.controller(), "s").ok


class Pools(RuleBasedStateMachine):
    """Each rule is followed by a few turns of the loop, so the next one lands at any `await`."""

    turns = st.sampled_from([0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 200])
    sides, picks = st.integers(0, 1), st.integers(0, 7)
    names = st.sampled_from(["a", "b", "~c"])

    def __init__(self):
        super().__init__()
        self.world = World()
        self.host, self.loop = self.world.host, self.world.loop
        self.controllers = [
            self.world.controller(keeps_spare, max_sessions=2, idle_timeout=20, sweep_interval=4)
            for keeps_spare in (True, False)
        ]
        self.calls, self.interrupts = [], []
        self.expected = {}  # For each session, cells whose variables its callers rely on.
        self.faults = self.host.faults
        self.look_at_all()

    def look_at_all(self):
        for side, name in [(0, "a"), (1, "~c"), (0, "~c"), (1, "b")]:
            self.look(side, name)

    @rule(
        side=sides,
        name=names | st.none(),
        verb=st.sampled_from(["ok", "ok", "wait", "wait", "stuck", "die"]),
        turns=turns,
    )
    def call(self, side, name, verb, turns):
        name = name and name + str(side) * name.startswith("~")
        task = self.world.send(self.controllers[side], name, verb, timeout=5)
        task.add_done_callback(lambda _: self.judge(task, name))
        self.calls.append(task)
        self.loop.tick(turns)

    @rule(side=sides, kind=st.sampled_from(["restore", "cwd", "env", "per call"]))
    def do_nothing_lasting(self, side, kind):
        """With all else at rest, a refused request or a per-call run ends no other kernel."""
        controller = self.controllers[side]
        self.loop.advance(0.1)
        if not all(call.done() for call in self.calls):
            return
        before = {k for k in self.host.kernels.values() if k.variables and not k.is_dead}
        if kind == "restore":
            request = CheckpointRequest(session="typo", name="x")
            task = self.loop.create_task(controller.perform(ops.RESTORE, request))
        elif kind == "cwd":
            task = self.world.send(controller, "new", cwd="missing")
        elif kind == "env" and any(k.session["name"] == "a" for k in before):
            task = self.world.send(controller, "a", env={"OTHER": "1"})
        else:
            task = self.world.send(controller, None)
        self.loop.settle()
        assert isinstance(task.exception(), NotFound | Conflict) or task.result().call == 1
        assert before <= set(self.host.kernels.values())

    @rule(side=sides, operation=st.sampled_from([ops.INTERRUPT, ops.CLOSE_SESSION]))
    def rename_a_folder_and_stop(self, side, operation):
        folder = self.world.folder / "workspace/sub"
        task = self.world.send(self.controllers[side], "moving", "wait", cwd="sub", timeout=60)
        self.loop.advance(0.1)
        folder.rename(folder.with_name("moved"))
        ref = SessionRef(session="moving", cwd="sub")
        self.world.do(self.controllers[side].perform(operation, ref))
        self.loop.advance(0.1)
        folder.with_name("moved").rename(folder)
        assert task.result().status == "cancelled"

    @rule(pick=picks, turns=turns)
    def cancel(self, pick, turns):
        if pending := [call for call in self.calls if not call.done()]:
            pending[pick % len(pending)].cancel()
        self.loop.tick(turns)

    @rule(side=sides, name=st.sampled_from("ab"), turns=turns)
    def interrupt(self, side, name, turns):
        asked = self.controllers[side].perform(ops.INTERRUPT, SessionRef(session=name))
        self.interrupts.append(self.loop.create_task(asked))
        self.loop.tick(turns)

    @rule(event=st.sampled_from(["finish", "die", "hang_up"]), pick=picks, turns=turns)
    def befall_a_kernel(self, event, pick, turns):
        if kernels := list(self.host.kernels.values()):
            getattr(kernels[pick % len(kernels)], event)()
        self.loop.tick(turns)

    @rule(turns=turns)
    def crash_the_gateway(self, turns):
        self.host.crash()
        self.loop.tick(turns)

    @rule(seconds=st.sampled_from([0.02, 1, 4, 25]), turns=turns)
    def step_the_clock(self, seconds, turns):
        self.loop.advance(seconds - 0.02, step=1)
        self.loop.now += 0.02
        self.loop.tick(turns)

    @rule(side=sides, name=names | st.none())
    def crowd(self, side, name):
        """One busy session, and then enough others to pass the limit."""
        self.call(side, name, "wait", 200)
        self.call(side, None, "wait", 200)
        self.look(side, "b")

    @rule(side=sides, name=names)
    def look(self, side, name):
        """A whole call, which sees whatever the rules before it have left."""
        self.call(side, name, "ok", 200)

    def judge(self, task, name):
        kernels = self.host.kernels.values()
        if any(kernel.cell and kernel.variables[-1] == task.number for kernel in kernels):
            self.faults.append(f"call {task.number} returned while its code ran")
        if not name and any(task.number in kernel.variables for kernel in kernels):
            self.faults.append(f"the kernel of per-call run {task.number} outlived it")
        if task.cancelled():
            return
        if error := task.exception():
            if not isinstance(error, Busy | Conflict | GatewayError):
                self.faults.append(repr(error))
            if isinstance(error, Busy | Conflict) and task.number in self.host.begun:
                self.faults.append(f"call {task.number} ran, and was said not to")
            return
        result, relied_on = task.result(), self.expected.setdefault(name or task, set())
        if result.ok and task.number not in self.host.begun:
            self.faults.append(f"call {task.number} is ok, and never ran")
        if result.state == "lost":
            relied_on.clear()
            if "lost" not in result.text:
                self.faults.append(f"call {task.number} gives no cause")
        elif result.stdout and not relied_on <= set(json.loads(result.stdout)):
            self.faults.append(f"call {task.number} found {relied_on} lost in silence")
        if result.ok:
            relied_on.add(task.number)

    @invariant()
    def nothing_has_gone_wrong(self):
        assert not self.faults
        assert not self.host.twice_begun()

    def teardown(self):
        with closing(self.world):
            for _ in range(len(self.calls) + 1):
                if not all(call.done() for call in self.calls):
                    self.loop.advance(15, step=1)
            assert all(call.done() for call in self.calls), "a call hangs"
            self.look_at_all()
            assert len(self.host.kernels) <= 2 * 2 + 1, "more kernels than the limits allow"
            self.loop.advance(30, step=2)
            assert not self.host.kernels, "a kernel has leaked"
            assert all(isinstance(c.exception(), NotFound | None) for c in self.interrupts)
            self.nothing_has_gone_wrong()


TestPools = Pools.TestCase
TestPools.settings = settings(max_examples=100, stateful_step_count=30, phases=[Phase.generate])

"""What every backend promises. docs/backends.md has the table of guarantees."""

import json
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from cellblock import Cell, Sandbox
from cellblock.errors import Conflict, InvalidRequest
from stock import hold, is_locked, stock_server
from waiting import eventually

SLEEP = "import time; print('begun', flush=True); time.sleep(100)"


@pytest.fixture(scope="module", params=["docker", "local", "kernel-gateway", "jupyter-server"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def chosen(backend, request, tmp_path_factory):
    """The backend's settings. A rescue would hide what these tests ask about lost state."""
    common = {"rescue": False, "max_sessions": 8}
    if backend == "docker":
        yield request.getfixturevalue("shared") | common
        return
    common |= {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    with pytest.MonkeyPatch.context() as patch, ExitStack() as servers:
        if backend == "local":
            patch.setenv("VIRTUAL_ENV", sys.prefix)
            yield common | {"backend": "local"}
            with Sandbox(**common, backend="local") as janitor:
                janitor.stop_gateway()
        else:
            folder = tmp_path_factory.mktemp("server")
            tls = backend == "kernel-gateway"
            server = servers.enter_context(stock_server(backend, folder, tls=tls, base="/a/b"))
            if tls:
                patch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))
            yield common | server


@pytest.fixture(scope="module")
def lasting_box(chosen):
    with Sandbox(**chosen) as box:
        yield box


@pytest.fixture
def box(lasting_box):
    """A stock kernel is slow to start, so tests share one. It has `x`, and no news waiting."""
    lasting_box.run("x = 41").raise_for_status()
    return lasting_box


@pytest.fixture
def file(chosen):
    """An unused name at the top of the workspace."""
    return chosen["workspace"] / f"file-{secrets.token_hex(4)}"


def kernels_of(box):
    return [session.kernel for session in box._inner.transport.sessions.pool._kept]


def has_x(session):
    result = session.run("x")
    return (result.value, result.state) == ("41", "kept")


# Calls


def test_cells_run_in_order_in_one_kernel_under_their_titles(box):
    result = box.run([Cell("y = x + 1; print('one')", title="add"), "y"])
    assert result.text == "[1/2] add\none\n[2/2]\n42\n"
    assert [cell.status for cell in result.cells] == ["complete", "complete"]
    assert (result.ok, result.value, result.state, result.notices) == (True, "42", "kept", [])


def test_a_failed_cell_is_named_and_later_ones_are_skipped(box):
    result = box.run(["y = 1", "1 / 0", "y = 2"])
    assert [cell.status for cell in result.cells] == ["complete", "error", "skipped"]
    assert (result.status, result.error.name, result.error.cell) == (
        "error",
        "ZeroDivisionError",
        1,
    )
    assert "only the cells from 2 on need to be sent again" in result.text
    assert box.run("y").value == "1"


def test_input_raises_and_fails_the_call_even_if_it_is_caught(box):
    result = box.run("try: answer = input('Name?')\nexcept EOFError: print('nobody there')")
    assert (result.status, result.stdin_requested) == ("error", True)
    assert result.stdout.endswith("nobody there\n")
    assert "Pass the data in the code" in result.text


def test_children_get_an_empty_stdin(box):
    assert box.run("!read line").error.value == "Command exited with code 1"
    code = "import subprocess; subprocess.run('cat', capture_output=True).stdout"
    assert box.run(code).value == "b''"


def test_exit_ends_the_cell_and_not_the_kernel(box):
    assert box.run("exit(3)").error.name == "SystemExit"
    assert has_x(box)


def test_the_timeout_covers_the_whole_call_and_is_at_least_a_second(box):
    result = box.run(["import time; time.sleep(0.2)", SLEEP, "x = 0"], timeout=0.001)
    assert [cell.status for cell in result.cells] == ["complete", "error", "skipped"]
    assert (result.status, result.cancelled, result.stdout) == ("timeout", True, "begun\n")
    assert "Command timed out after 1 seconds" in result.notices
    assert has_x(box)


def test_a_timeout_wakes_a_top_level_await(box):
    result = box.run("import asyncio; await asyncio.Event().wait()", timeout=1)
    assert (result.status, result.state) == ("timeout", "kept")
    assert has_x(box)


def test_an_interrupt_keeps_the_output_and_does_not_land_in_the_next_cell(box):
    for event in box.stream(SLEEP):
        if event.kind == "chunk" and event.stream == "stdout":
            box.interrupt()
    assert (event.status, event.cancelled, event.stdout) == ("cancelled", True, "begun\n")
    assert box.run("time.sleep(0.1); x").value == "41"


def test_a_reader_that_goes_away_stops_the_cell_and_its_command(box, file):
    events = box.stream(f"run('flock {file.name} sh -c \"echo begun; sleep 100\"')")
    next(event for event in events if event.kind == "chunk")
    assert is_locked(file)
    events.close()
    eventually(lambda: not is_locked(file))
    assert has_x(box)


def test_a_cell_that_will_not_stop_is_killed_before_the_call_returns(box, file):
    result = box.run(hold(file) + "sum(range(10**12))", timeout=1)
    assert file.exists() and not is_locked(file)
    assert (result.status, result.state) == ("timeout", "lost")
    assert "would not stop" in result.text
    assert box.run("x").error.name == "NameError"


# Sessions


def test_a_death_is_reported_and_its_cell_never_runs_again(box, backend, file):
    [kernel] = kernels_of(box)
    result = box.run(f"import os; os.system('echo line >> {file.name}'); os._exit(7)")
    assert (result.status, result.state) == ("died", "lost")
    assert ("exit code 7" if backend == "docker" else "does not say why") in result.text
    assert kernel.id not in box._bridge.wait_for(lambda: kernel.gateway.kernels([kernel.id]))
    after = box.run("1 + 1")
    assert (after.value, after.state) == ("2", "kept")
    assert file.read_text() == "line\n"


def test_reset_comes_before_the_first_cell_only(box):
    result = box.run(["y = 'x' in dir()", "y"], reset=True)
    assert (result.value, result.notices) == ("False", [])


def test_a_closed_websocket_is_opened_again_with_the_state_kept(box):
    async def hang_up():
        for kernel in kernels_of(box):
            kernel.connection.close()

    box._bridge.wait_for(hang_up)
    assert has_x(box)


def test_a_named_session_has_its_cwd_and_env_and_outlives_its_sandbox(box, chosen, file):
    file.mkdir()
    (file / "beside.py").write_text("answer = 42")
    with Sandbox(**chosen, skip_check=True) as first:
        session = first.session(file.name, cwd=file, env={"MODE": 'it\'s "a" $test'})
        session.run("import beside, os, sys; x = 41").raise_for_status()
    with box.session(file.name, cwd=file.name) as session:
        assert has_x(session)
        code = "print(beside.answer, os.environ['MODE'], sys.path[0] == os.getcwd())"
        assert session.run(code).stdout == '42 it\'s "a" $test True\n'
        assert session.bash('basename "$PWD"; echo "$MODE"').stdout.split("\n")[:2] == [
            file.name,
            'it\'s "a" $test',
        ]
        facts = json.loads(session.bash('cat "$PI_SESSION_FILE"').stdout)
        assert (facts["name"], facts["cwd"]) == (file.name, file.name) and facts["started"]
        with pytest.raises(Conflict, match="another env"):
            box.session(file.name, cwd=file.name, env={"MODE": "other"}).run("1")
        session.run(hold("life"))
    assert not is_locked(file / "life")


def test_sessions_run_in_parallel_and_share_no_variables(box, file):
    wait = f"import os, time\nwhile not os.path.exists({file.name!r}): time.sleep(0.01)"
    with ThreadPoolExecutor() as threads, box.session() as other:
        waiting = threads.submit(box.run, wait, timeout=60)
        eventually(lambda: any(session.busy for session in box.sessions()))
        assert other.run([f"write({file.name!r}, '')", "'x' in dir()"]).value == "False"
        assert waiting.result().ok


def test_only_our_gateway_has_checkpoints_and_containment(box, backend):
    if backend == "docker":
        assert {"checkpoints", "contained", "kill"} <= set(box.gateway_status().capabilities)
        return
    assert box.gateway_status().capabilities == []
    for action in (box.checkpoint, box.restore, box.fork):
        with pytest.raises(InvalidRequest, match="stock one, which has no checkpoints"):
            action("name")
    assert has_x(box)


def test_the_audit_log_says_whether_a_call_was_contained(box, backend, chosen):
    logs = (chosen["home"] / "audit.jsonl").read_text()
    calls = [entry for entry in map(json.loads, logs.splitlines()) if "contained" in entry]
    assert {entry["contained"] for entry in calls} == {backend == "docker"}


# Output


def test_rich_output_arrives(box):
    result = box.run(
        "from IPython.display import JSON, Markdown, publish_display_data\n"
        "display(Markdown('**bold**'), JSON({'a': 1}))\n"
        "publish_display_data({'image/png': 'iVBORw0KGgo='})"
    )
    assert "**bold**" in result.text
    assert result.json_outputs == [{"a": 1}]
    assert [image.data for image in result.images] == [b"\x89PNG\r\n\x1a\n"]


def test_a_lone_surrogate_costs_neither_the_output_nor_the_reply(box):
    result = box.run("print('a\\ud800'); raise ValueError('b\\ud800')")
    assert (result.stdout, result.error.value) == ("a\ufffd\n", "b\ufffd")


def test_a_huge_display_spills_and_the_session_lives(box):
    result = box.run("from IPython.display import HTML; display(HTML('x' * 2_000_000))")
    assert result.truncation.total_bytes >= 2_000_000
    assert box.artifacts.read(result.truncation.artifact).startswith("xxx")
    assert has_x(box)


def test_much_output_is_whole_or_its_loss_is_reported(box, backend):
    result = box.run("import time; print('y' * 9_000_000, flush=True); time.sleep(0.1)")
    if backend in ("docker", "local"):
        assert result.truncation.total_bytes == 9_000_001
    else:
        assert "The gateway's rate limit dropped some output" in result.text


def test_files_in_artifacts_are_stored(box):
    result = box.run("write(env('ARTIFACTS') + '/note.txt', 'hello')")
    assert [artifact.name for artifact in result.artifacts] == ["note.txt"]
    assert box.artifacts.read(result.artifacts[0].id).strip() == "hello"


# The prelude and bash


def test_the_helpers_work_and_each_emits_a_status_event(box, file):
    result = box.run(
        f"write('{file.name}/a.txt', 'one\\ntwo\\n')\n"
        f"replace('{file.name}/a.txt', 'two', '2')\n"
        f"assert read('{file.name}/a.txt', offset=2) == '2\\n'\n"
        f"assert find('*.txt', '{file.name}') == ['{file.name}/a.txt']\n"
        f"assert grep('ONE', '{file.name}', ignore_case=True) == ['{file.name}/a.txt:1:one']\n"
        "env('GREETING', 'hi')\n"
        "done = run('echo $GREETING; echo oh >&2; exit 3')\n"
        "status('mine', step=1)\n"
        "done.stdout, done.stderr, done.returncode"
    ).raise_for_status()
    assert result.value == r"('hi\n', 'oh\n', 3)"
    ops = [event["op"] for event in result.status_events]
    assert ops == ["write", "replace", "read", "find", "grep", "env", "run", "mine"]
    assert result.status_events[-1] == {"op": "mine", "step": 1}
    assert box.run("read('no such file')").error.name == "FileNotFoundError"


def test_bash_gives_both_streams_and_fails_on_an_exit_code(box):
    result = box.bash("echo '€ $(not run) {x}'; echo err >&2; exit 3")
    assert (result.stdout, result.stderr) == ("€ $(not run) {x}\n", "err\n")
    assert (result.status, result.error.value) == ("error", "Command exited with code 3")


def test_bash_is_stopped_at_its_timeout(box, file):
    assert box.bash(f"flock {file.name} sleep 100", timeout=1).status == "timeout"
    eventually(lambda: file.exists() and not is_locked(file))
    assert has_x(box)


def test_shadowing_helpers_and_builtins_breaks_nothing(box):
    box.run("_run = run; run = status = print = open = exec = str = os = None")
    try:
        assert box.bash("echo bash").stdout == "bash\n"
        assert box.run("_run('echo run');").stdout == "run\n"
        assert box.run("1 / 0").error.name == "ZeroDivisionError"
    finally:
        box.run("", reset=True)


def test_modules_load_by_name_and_one_that_fails_is_named(box, file):
    modules = file / ".cellblock/modules"
    modules.mkdir(parents=True)
    (modules / "a.py").write_bytes("\ufeffloaded = ['é']\r\n".encode())
    (modules / "b.py").write_text("raise ValueError('no luck')")
    (modules / "c.py").write_text("import os; os._exit(1)")
    (modules / "d.py").write_text("loaded.append(read.__name__)")
    with box.session(cwd=file) as session:
        result = session.run("loaded")
    assert (result.value, result.state) == ("['é', 'read']", "kept")
    assert result.notices[0] == "The extension module b.py failed: ValueError: no luck"
    assert result.notices[1].startswith("The extension module c.py failed: the kernel died")

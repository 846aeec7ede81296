"""Finding, sharing, replacing and ending gateways."""

import gc
import json
import os
import signal
import site
import socket
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from cellblock import Sandbox
from cellblock.backends.docker.engine import engine
from cellblock.backends.sharing import SharedBackend
from cellblock.errors import GatewayError, InvalidRequest, Refused
from cellblock.models import operations as ops
from cellblock.models.base import Nothing
from stock import TOKEN, free_port, hold, is_locked, stock_server
from waiting import eventually

INSTALL = "python -m pip install jupyter_kernel_gateway ipykernel"


@pytest.fixture(autouse=True)
def this_venv(monkeypatch):
    """It is undone last, so that `open_box` finds the same local gateway when it stops it."""
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)


@pytest.fixture(params=["docker", "local"])
def ours(request):
    """The settings of each backend that starts its own gateway."""
    return {"backend": request.param, "preload": []}


def record_file(place):
    [file] = place["home"].glob("gateways/*/gateway.json")
    return file


def containers(place):
    with engine() as api:
        label = f"cellblock.workspace={place['workspace']}"
        return api.containers(all=True, filters={"label": label})


def describe(box):
    return box._bridge.wait_for(lambda: box._inner.transport.perform(ops.DESCRIBE, Nothing()))


def test_a_gateway_is_shared_until_it_is_stopped_and_keeps_its_token_private(
    open_box, place, ours, monkeypatch, caplog
):
    for name in ("cellblock.ipc", "cellblock.startup"):
        caplog.set_level("NOTSET", name)  # So that the level is put back afterwards.
    for name, value in {"PI_PYTHON_IPC_TRACE": "1", "PI_DEBUG_STARTUP": "1"}.items():
        monkeypatch.setenv(name, value)
    for name in ("OPENAI_API_KEY", "PI_SECRET", "UNLISTED", "PASSED_TOKEN", "PI_FIRST"):
        monkeypatch.setenv(name, "hush")
    with open_box(**ours, pass_env=["PASSED_TOKEN"]) as first:
        seen = first.session("s", env={"OWN_KEY": "hush"}).run(hold("life") + "print(env())")
    record = json.loads(record_file(place).read_text())
    hushed = {name for name, value in eval(seen.stdout).items() if value == "hush"}
    assert hushed == {"OWN_KEY", "PASSED_TOKEN", "PI_FIRST"}
    traced = caplog.text
    assert "send 'execute_request'" in traced and "receive 'execute_reply'" in traced
    assert "gateway took" in traced and "kernel took" in traced
    assert record["token"] not in traced + seen.stdout + record["url"] and "hush" not in traced
    assert record_file(place).stat().st_mode & 0o777 == 0o600

    monkeypatch.delenv("PI_FIRST")
    second = open_box(**ours)
    assert "hush" not in second.run("print(env())").stdout
    assert json.loads(record_file(place).read_text()) == record
    second.stop_gateway()
    assert not is_locked(place["workspace"] / "life")
    assert not second.gateway_status().running and second.sessions() == []
    assert "the gateway was stopped" in second.session("s").run("1").text


def test_stop_status_and_close_reach_a_gateway_that_other_settings_started(open_box, place):
    before = open_box(preload=[])
    before.session("s").run("import subprocess; subprocess.Popen(['sleep', '613'])")
    after = open_box(preload=[], memory="1g")
    status = after.gateway_status()
    assert status.running and status.has_other_settings
    assert not before.gateway_status().has_other_settings

    assert before.bash("pgrep -cf '^sleep 613'").stdout == "1\n"
    after.session("s").close()
    eventually(lambda: before.bash("pgrep -cf '^sleep 613'").stdout == "0\n")

    after.stop_gateway()
    assert not after.gateway_status().running and not containers(place)


def test_a_gateway_that_misses_a_health_check_keeps_its_sessions(open_box, place, monkeypatch):
    first = open_box(preload=[])
    first.run("x = 1")
    [container] = containers(place)

    def signal_the_gateway(name):
        kill = f"kill {name} $(pgrep -ou 60999)"
        command = ["docker", "exec", "-u", "60999", container["Id"], "sh", "-c", kill]
        subprocess.run(command, check=True)

    async def resume_after_a_miss(backend, record):
        gateway = await answering(backend, record)
        if not gateway:
            misses.append(record)
            if len(misses) == 2:
                signal_the_gateway("-CONT")
        return gateway

    misses, answering = [], SharedBackend._answering
    monkeypatch.setattr(SharedBackend, "_answering", resume_after_a_miss)
    monkeypatch.setattr("cellblock.backends.backend.REQUEST_SECONDS", 0.3)
    signal_the_gateway("-STOP")
    assert open_box(preload=[]).run("1").ok and len(misses) >= 2
    assert first.run("x").value == "1"


def test_a_stale_record_is_replaced_and_the_process_that_it_names_is_spared(open_box, place, ours):
    box = open_box(**ours)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        stale = {"token": "old", "url": f"unix://{place['home']}/none", "handle": str(stranger.pid)}
        (box._inner.transport.backend.folder / "gateway.json").write_text(json.dumps(stale))
        assert box.run("1").ok and stranger.poll() is None
    assert json.loads(record_file(place).read_text())["token"] != "old"


def test_a_gateway_ends_when_it_has_no_sessions_and_the_next_call_starts_another(open_box, ours):
    box = open_box(**ours, gateway_idle_timeout=2, idle_timeout=0.5, sweep_interval=0.1)
    assert box.run("x = 1").ok and box.gateway_status().running
    eventually(lambda: not box.gateway_status().running, 60)
    result = box.run("2")
    assert (result.value, result.state) == ("2", "lost")


def test_30_processes_starting_at_once_share_one_gateway(image, open_box, place):
    open_box(preload=[])
    script = (
        "import os, sys, cellblock.controller, cellblock.backends.docker.provisioner\n"
        "from cellblock import Sandbox\n"
        "for number in range(30):\n"
        "    if not os.fork():\n"
        "        with Sandbox(sys.argv[1], home=sys.argv[2], preload=[]) as box:\n"
        "            os.write(1, box.bash('readlink /proc/self/ns/pid').text.encode())\n"
        "        os._exit(0)\n"
        "sys.exit(any([os.wait()[1] for _ in range(30)]))"
    )
    command = [sys.executable, "-c", script, place["workspace"], place["home"]]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    assert len(lines) == 30 and len(set(lines)) == 1 and lines[0].startswith(b"pid:")
    assert len(containers(place)) == 1


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # docker-py drops a refused socket open.
def test_without_docker_nothing_runs_on_the_host(place, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{place['home']}/no-docker.sock")
    with Sandbox(**place) as box, pytest.raises(GatewayError, match=r"(?s)Docker.*local"):
        box.bash("touch ran")
    del box
    gc.collect()
    assert not (place["workspace"] / "ran").exists()


@pytest.mark.parametrize(("mode", "refused"), [("bash", "run"), ("py", "bash")])
def test_tool_mode_refuses_the_tool_that_is_not_offered(shared, monkeypatch, mode, refused):
    monkeypatch.setenv("PI_PY", mode)
    with Sandbox(**shared) as box:
        with pytest.raises(Refused, match="tool_mode"):
            getattr(box, refused)("1")
        assert (box.bash("true") if refused == "run" else box.run("1")).ok


# local


def make_venv(folder, with_jupyter=False):
    venv.create(folder, symlinks=True)
    if with_jupyter:
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


@pytest.fixture
def no_venv(monkeypatch, tmp_path):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))


def test_the_interpreter_is_the_first_that_exists(open_box, place, tmp_path, no_venv, monkeypatch):
    workspace, home = place["workspace"], place["home"]
    venvs = [tmp_path / "active", workspace / ".venv", workspace / "venv", home / "python-env"]
    order = [folder / "bin/python" for folder in (*venvs, tmp_path / "user/.xcsh/python-env")]
    order += [tmp_path / "bin/python", tmp_path / "bin/python3"]
    for python in order:
        python.parent.mkdir(parents=True, exist_ok=True)
        python.write_text("#!/bin/sh\nexit 1")
        python.chmod(0o755)
    monkeypatch.setenv("VIRTUAL_ENV", str(venvs[0]))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for python in order:
        assert describe(open_box(backend="local")).fallback.startswith(f"{python} cannot import")
        python.unlink()
    assert "No Python was found" in describe(open_box(backend="local")).fallback


def test_a_session_runs_in_the_venv_of_its_cwd(open_box, place, no_venv):
    top = make_venv(place["workspace"] / "venv", with_jupyter=True)
    inner = make_venv(place["workspace"] / "App é/.venv", with_jupyter=True)
    bare = make_venv(place["workspace"] / "bare/.venv")
    (place["workspace"] / "plain").mkdir()
    box = open_box(backend="local")
    code = "import sys; print(sys.prefix, env('VIRTUAL_ENV'), env('PATH').split(':')[0])"
    for cwd, expected in (("plain", top), ("App é", inner)):
        assert box.session(cwd=cwd).run(code).stdout == f"{expected} {expected} {expected}/bin\n"
    with pytest.raises(GatewayError, match=f"{bare}/bin/python cannot import ipykernel"):
        box.session(cwd="bare").run("1")


@pytest.mark.parametrize("mode", ["both", "ipy-only"])
def test_without_jupyter_the_tools_fall_back_to_bash(open_box, place, no_venv, mode):
    make_venv(place["workspace"] / ".venv")
    box = open_box(backend="local", tool_mode=mode)
    assert describe(box).tool_mode == "bash-only" and INSTALL in describe(box).fallback
    with pytest.raises(GatewayError, match=INSTALL):
        box.run("1")
    result = box.session(env={"A": "b"}).bash('echo "$A $PWD"; exit 2')
    assert (result.stdout, result.status) == (f"b {place['workspace']}\n", "error")
    assert "Only bash is available" in result.text


def test_the_fall_back_can_be_timed_out_and_interrupted(open_box, place, no_venv):
    make_venv(place["workspace"] / ".venv")
    box, life = open_box(backend="local"), place["workspace"] / "life"
    assert box.bash("flock life sleep 100", timeout=1).status == "timeout"
    eventually(lambda: not is_locked(life))
    with ThreadPoolExecutor() as threads:
        running = threads.submit(box.bash, "flock life sleep 20")
        eventually(lambda: is_locked(life))
        box.interrupt()
        assert running.result().status == "cancelled"


def test_skip_check_goes_straight_to_the_gateway(open_box, place, no_venv, monkeypatch):
    make_venv(place["workspace"] / ".venv")
    monkeypatch.setenv("PI_PYTHON_SKIP_CHECK", "1")
    box = open_box(backend="local")
    assert describe(box).fallback is None
    with pytest.raises(GatewayError, match=r"(?s)ended as it started.*No module named"):
        box.run("1")


def test_a_local_gateway_killed_in_mid_cell_takes_the_cell_along(open_box, place):
    box, life = open_box(backend="local"), place["workspace"] / "life"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(box.run, hold(life) + "sum(range(5 * 10**9))", timeout=100)
        eventually(lambda: is_locked(life), 60)
        os.kill(int(json.loads(record_file(place).read_text())["handle"]), signal.SIGKILL)
        result = running.result()
    assert (result.status, result.state, is_locked(life)) == ("died", "lost", False)
    assert box.run("1").ok


def test_a_module_that_will_not_stop_is_left_out_and_leaves_no_kernel(open_box, place):
    (place["home"] / "modules").mkdir(parents=True)
    (place["home"] / "modules/slow.py").write_text(hold("life") + "sum(range(10**12))")
    result = open_box(backend="local", timeout=1, interrupt_grace=0.2).run("1", timeout=30)
    assert result.ok and "slow.py failed: it did not finish in 1 seconds" in result.text
    assert not is_locked(place["workspace"] / "life")


def test_a_process_out_of_descriptors_releases_its_idle_sessions(shared):
    script = (
        "import os, resource, sys; from cellblock import Sandbox\n"
        "with Sandbox(sys.argv[1], home=sys.argv[2], max_sessions=99, skip_check=True) as box:\n"
        "    box.run('x = 1')\n"
        "    limit = max(map(int, os.listdir('/dev/fd'))) + 16\n"
        "    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))\n"
        "    for _ in range(16): box.session().run('1').raise_for_status()\n"
        "    print(box.run('').text)"
    )
    command = [sys.executable, "-c", script, shared["workspace"], shared["home"]]
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "released when there were too many open files" in said


# external


@pytest.mark.parametrize(("kind", "tls"), [("kernel-gateway", False), ("jupyter-server", True)])
def test_an_external_gateway_needs_its_token_and_is_never_stopped(
    open_box, place, tmp_path, monkeypatch, kind, tls
):
    with stock_server(kind, tmp_path, tls=tls) as server:
        monkeypatch.setenv("PI_PYTHON_GATEWAY_URL", server["gateway_url"])
        if tls:
            with pytest.raises(GatewayError, match="CERTIFICATE_VERIFY_FAILED"):
                open_box(gateway_token=TOKEN).run("1")
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        for token in (None, "wrong"):
            with pytest.raises(GatewayError, match="Set PI_PYTHON_GATEWAY_TOKEN"):
                open_box(gateway_token=token).run("1")
        monkeypatch.setenv("PI_PYTHON_GATEWAY_TOKEN", TOKEN)
        box = open_box(skip_check=True)
        with pytest.raises(InvalidRequest, match="run by someone else"):
            box.stop_gateway()
        assert box.run("1 + 1").value == "2" and describe(box).contained is False
    assert not list(place["home"].glob("gateways/*/gateway.*"))
    assert box.sessions() == []
    with pytest.raises(GatewayError, match=f"Cannot reach the gateway at {server['gateway_url']}"):
        box.run("1")


def test_a_stock_kernel_that_was_restarted_unseen_is_a_loss(open_box, place, tmp_path):
    with stock_server("kernel-gateway", tmp_path) as server:
        with open_box(**server, skip_check=True) as first:
            pid = int(first.session("s").run("import os; x = 1; os.getpid()").value)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: "restarting kernel" in (tmp_path / "server.log").read_text())
        result = open_box(**server, skip_check=True).session("s").run("'x' in dir()")
    assert (result.value, result.state) == ("False", "lost")


def test_a_refused_connection_names_the_url(open_box):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(GatewayError, match=f"Cannot reach the gateway at {url}"):
        open_box(gateway_url=url).run("1")


def test_a_gateway_that_never_answers_names_the_url(open_box, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(GatewayError, match=f"{url}: it did not answer in time"):
            open_box(gateway_url=url, start_timeout=0.1).run("1")


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (503, '{"message": "try later"}', "answered 503 to /api/kernels. try later"),
        (500, '{"traceback": "OSError: Too many open files"}', "Too many open files"),
        (200, "<html>", "does not answer like a Jupyter gateway"),
        (200, "{}", "does not answer like a Jupyter gateway"),
    ],
)
def test_a_kernel_start_that_fails_is_tried_twice_and_then_explained(open_box, status, body, error):
    posts = []

    class Failing(BaseHTTPRequestHandler):
        def do_GET(self, status=200, body="{}"):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.do_GET(status, body)

    with HTTPServer(("127.0.0.1", 0), Failing) as server, ThreadPoolExecutor() as threads:
        threads.submit(server.serve_forever, 0.01)
        try:
            with pytest.raises(GatewayError, match=error):
                open_box(gateway_url=f"http://127.0.0.1:{server.server_port}", skip_check=True).run(
                    "1"
                )
        finally:
            server.shutdown()
    assert len(posts) == 2

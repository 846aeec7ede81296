"""The route for an engine in a VM, forced on an engine that has no need of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cellblock import Sandbox
from cellblock.backends.docker import tunnel
from cellblock.backends.docker.engine import engine
from cellblock.settings import Settings


@pytest.fixture(scope="module")
def routed(image, tmp_path_factory):
    place = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    place |= {"gateway_route": "exec", "preload": []}
    yield place
    with Sandbox(**place) as box:
        box.stop_gateway()


def test_calls_work_with_no_socket_in_a_shared_folder_and_no_network(routed):
    with Sandbox(**routed) as box:
        assert box.run("import socket; socket.if_nameindex()").value == "[(1, 'lo')]"
        assert not list(routed["home"].rglob("*.sock"))
        assert "Permission denied" in box.bash(f"stat {tunnel.SOCKET_INSIDE}").text
        # Docker's client takes these two characters, on a terminal, as the order to detach.
        assert box.run("len('\x10\x11' * 3)").value == "6"
        flood = box.run("print('x' * 20_000_000)")
        assert flood.truncation.total_bytes == 20_000_001
        assert box.run("while True: pass", timeout=1).status == "timeout"
        assert box.run("socket.__name__").value == "'socket'"


def test_a_named_session_outlives_the_private_socket_that_led_to_it(routed):
    with Sandbox(**routed) as box:
        box.session("kept").run("x = 41")
        folder = Path(box.gateway_status().url.removeprefix("unix://")).parent
        assert folder.stat().st_mode & 0o777 == 0o700
    assert not folder.exists()
    with Sandbox(**routed) as box:
        assert box.session("kept").run("x + 1").value == "42"


def test_a_gateway_that_was_killed_is_replaced(routed):
    with Sandbox(**routed) as box, engine() as api:
        box.run("x = 1")
        [running] = api.containers(filters={"label": f"cellblock.workspace={routed['workspace']}"})
        api.remove_container(running["Id"], force=True, v=True)
        result = box.run("2")
        assert (result.value, result.state) == ("2", "lost")


def test_the_current_docker_context_is_the_engine_that_is_used(routed, tmp_path, monkeypatch):
    def docker(*arguments):
        return subprocess.run(["docker", *arguments], check=True, capture_output=True).stdout

    real = json.loads(docker("context", "inspect"))[0]["Endpoints"]["docker"]["Host"]
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    docker("context", "create", "real", "--docker", f"host={real}")
    docker("context", "create", "absent", "--docker", f"host=unix://{tmp_path}/absent.sock")
    docker("context", "use", "absent")
    # In a process of its own, since docker-py leaks the socket of a failed connection.
    command = [sys.executable, "-m", "cellblock", "run", "--workspace", routed["workspace"], "1"]
    monkeypatch.setenv("CELLBLOCK_HOME", str(routed["home"]))
    assert b"Docker is not running" in subprocess.run(command, capture_output=True).stderr
    docker("context", "use", "real")
    with Sandbox(**routed) as box:
        assert box.run("1").value == "1"


@pytest.mark.parametrize(
    ("settings", "engine_info", "needed"),
    [
        ({}, {}, False),
        ({}, {"KernelVersion": "6.10.14-linuxkit"}, True),
        ({}, {"OperatingSystem": "Docker Desktop"}, True),
        ({"runtime": "runsc"}, {}, True),
        ({"gateway_route": "socket"}, {"OperatingSystem": "Docker Desktop"}, False),
    ],
)
def test_the_route_is_chosen_where_the_container_has_another_kernel(settings, engine_info, needed):
    native = {"KernelVersion": os.uname().release, "OperatingSystem": "Debian"}
    assert tunnel.is_needed(Settings(**settings), native | engine_info) is needed

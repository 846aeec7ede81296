"""Each check passes on a sound sandbox, and fails when its protection is taken away."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest

from appliance import hand_over
from cellblock import Sandbox
from cellblock.backends import spec
from cellblock.backends.docker import render
from cellblock.backends.docker.engine import engine
from cellblock.backends.docker.image import SOURCES
from cellblock.backends.docker.provisioner import DockerProvisioner
from cellblock.frontends.doctor import examine
from cellblock.frontends.doctor.files import GUARANTEES
from cellblock.settings import Settings
from cellblock.sync.survey import Survey
from cellblock.workspace.history import Batch
from cellblock.workspace.rules import Rule
from projects import commit, make
from waiting import eventually

pytestmark = pytest.mark.timeout(600)  # A test may have to build the proxy's image.


def checks_of(**settings):
    report = asyncio.run(examine(Settings.load(**settings)))
    assert report.ok == all(check.status != "fail" for check in report.checks)
    assert all(check.fix for check in report.checks if check.status in ("fail", "warn"))
    return {check.name: check for check in report.checks}


def failures(checks):
    return {name: check.detail for name, check in checks.items() if check.status == "fail"}


@pytest.fixture
def examined(open_box, place):
    def examined(**changes):
        open_box(preload=[], **changes)  # So that its gateway is stopped afterwards.
        return checks_of(**place, preload=[], **changes)

    return examined


@pytest.fixture
def weaken(monkeypatch, tmp_path):
    """Changes the next gateway's policy, adds mounts, and edits the files of its image."""

    def weaken(config=(), mounts=(), edits=()):
        mounts = list(mounts)
        for name, old, new in edits:
            source = (SOURCES / "gateway/cellblock_gateway" / name).read_text()
            assert old in source
            (edited := tmp_path / name.replace("/", "-")).write_text(source.replace(old, new))
            mounts.append(
                spec.HostFolder(edited, f"/opt/cellblock/python/cellblock_gateway/{name}")
            )
        # Neither is part of a gateway's key, so it is still found and stopped after the test.
        sound, usual = render.host_config, spec.gateway

        def with_mounts(*given):
            gateway = usual(*given)
            gateway.mounts.extend(mounts)
            return gateway

        monkeypatch.setattr(render, "host_config", lambda *given: sound(*given) | dict(config))
        monkeypatch.setattr(spec, "gateway", with_mounts)

    return weaken


@pytest.mark.parametrize("modes", [{}, {"tool_mode": "bash-only", "kernel_mode": "per-call"}])
def test_a_sound_sandbox_passes_and_nothing_is_left_behind(box, shared, modes):
    box.run("x = 1")
    before = box.artifacts.list(), sorted(shared["workspace"].iterdir())
    checks = checks_of(**shared, **modes)
    assert failures(checks) == {}
    assert {n for n, c in checks.items() if c.status != "pass"} <= {"proxy", "landlock", "sessions"}
    assert (box.artifacts.list(), sorted(shared["workspace"].iterdir())) == before
    ours = [entry for entry in box.files.history(4) if "cellblock doctor" in entry.summary]
    assert ours and all(entry.undone for entry in ours)
    assert not [change for change in box.files.held().changes if "doctor" in change.path]
    assert box.bash("pgrep -cf '^sleep 60$'").stdout == "0\n"
    assert box.run("x").value == "1"


def test_through_a_full_server_no_session_is_evicted(image, shared):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    chosen = {name: str(path) for name, path in shared.items()} | {"token": "t", "max_sessions": 1}
    script = (
        "from cellblock.frontends.http import serve; from cellblock.settings import Settings\n"
        f"serve(Settings.load(**{chosen}), '127.0.0.1', {port})"
    )
    remote = {"url": f"http://127.0.0.1:{port}", "token": "t", "home": shared["home"] / "elsewhere"}
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as server:
        try:
            assert remote["url"].encode() in server.stderr.readline()
            with Sandbox(**remote) as box:
                eventually(lambda: box.run("x = 1").ok)
                checks = checks_of(**remote)
                assert (failures(checks), checks["audit"].status) == ({}, "skip")
                assert box.run("x").value == "1"
                assert not [s for s in box.sessions() if "doctor" in s.name]
        finally:
            server.terminate()


def test_a_container_without_the_policy_fails_each_check_of_it(examined, weaken, place, tmp_path):
    place["home"].mkdir()
    (place["home"] / "audit.jsonl").touch()
    (place["home"] / "audit.jsonl").chmod(0o644)
    (store := tmp_path / "store").mkdir()
    weaken(
        {"NetworkMode": "bridge", "ReadonlyRootfs": False, "Tmpfs": {}, "Init": False}
        | {"CapDrop": [], "SecurityOpt": ["no-new-privileges:true", "seccomp=unconfined"]}
        | {"Memory": 0, "MemorySwap": 0, "NanoCpus": 0, "PidsLimit": 0},
        mounts=[spec.HostFolder(store, "/store"), spec.HostFolder(store, "/data/sets")],
    )
    failed = failures(examined())
    assert failed.pop("audit").endswith("audit.jsonl is open to other users")
    assert set(failed.pop("mounts").split("; ")) == {"/store is mounted", "/data/sets is writable"}
    assert failed == {
        "network": "the interface eth0 is up",
        "filesystem": "the root is writable; /tmp is not a tmpfs with a size limit; "
        "/home/user is not a tmpfs with a size limit; /private is not a tmpfs with a size limit",
        "privileges": "the container has capabilities that it does not need; "
        "the engine applies no seccomp filter",
        "limits": "memory has no limit; processes have no limit; CPU time has no limit",
        "processes": "the container has no init",
    }


def test_an_image_without_its_defences_fails_each_check_of_them(examined, weaken, place):
    place["workspace"].chmod(0o777)
    is_sleep = "os.path.realpath(f'/proc/{name}/exe').endswith('sleep')"
    as_the_gateway = "uid = GATEWAY_UID; os.environ['DB_PASSWORD'] = 'x'; os.setuid(uid)"
    as_the_gateway += "; linux.forbid_limiting_others = lambda: None"
    weaken(
        edits=[
            ("system/linux.py", "if abi < 2:", "if True:"),
            (
                "system/process_tags.py",
                "if name.isdigit()",
                f"if name.isdigit() and not {is_sleep}",
            ),
            ("__main__.py", "os.setuid(uid)", as_the_gateway),
        ]
    )
    checks = examined()
    failed = failures(checks)
    if checks["landlock"].status == "pass":
        assert failed.pop("sessions").count("another session") == 4
    assert "linux.py is mounted" in failed.pop("mounts")
    del failed["privileges"]  # It counts on the filter that was taken away.
    assert failed.pop("gateway").count("code ") == 3
    assert failed == {
        "environment": "code can read the variable DB_PASSWORD",
        "workspace": "code does not own /workspace",
        "processes": "a detached process outlived its session",
    }


def test_what_is_hidden_is_listed_with_the_reason(examined, place):
    commit(place["workspace"], ".env", text="A=1")
    checks = examined()
    assert (failures(checks), checks["hidden"].status) == ({}, "warn")
    assert ".git (its history holds .env); .env (its name)" in checks["hidden"].detail


def test_without_the_lists_and_the_history_each_check_of_them_fails(examined, place, monkeypatch):
    make(place["workspace"], ".env", text="A=1")
    monkeypatch.setattr(Survey, "rule", lambda *_: Rule.ORDINARY)
    monkeypatch.setattr(Batch, "done", lambda *_: None)
    assert failures(examined()) == {
        "hidden": ".env is not hidden",
        "protected": "doctor.kdbx was let through; .jj was let through",
        "review": "doctor.code-workspace was not held",
        "history": "doctor.txt could not be undone",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "skipped"),
    [
        ("review", {"history"}),
        ("read_only", {"review", "history"}),
        ("direct", {"protected", "review", "history"}),
    ],
)
def test_a_list_that_covers_the_whole_workspace_fails_nothing(examined, place, setting, skipped):
    hand_over(place["workspace"])  # Code runs as a direct folder's owner.
    checks = examined(**{setting: ["."]})
    assert (failures(checks), list(place["workspace"].iterdir())) == ({}, [])
    assert {name for name in GUARANTEES if checks[name].status == "skip"} == skipped


def test_without_landlock_code_runs_and_doctor_warns(examined, weaken):
    deny = {"names": ["landlock_create_ruleset"], "action": "SCMP_ACT_ERRNO"}
    profile = json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [deny]})
    weaken({"SecurityOpt": [f"seccomp={profile}"]})
    checks = examined()
    assert (checks["landlock"].status, checks["sessions"].status) == ("warn", "skip")
    # With Landlock, no kernel starts at all when this is off.
    assert failures(checks)["privileges"].startswith("no-new-privileges is off")
    assert list(failures(checks)) == ["privileges"]


def test_the_proxy_passes_until_it_is_gone(examined, place):
    checks = examined(allow_hosts=["listed.invalid"])
    assert (checks["proxy"].status, failures(checks)) == ("pass", {})
    with engine() as api:
        labels = ["cellblock.proxy", f"cellblock.workspace={place['workspace']}"]
        [proxy] = api.containers(filters={"label": labels})
        api.kill(proxy["Id"])
    checks = examined(allow_hosts=["listed.invalid"])
    assert failures(checks) == {"proxy": "the proxy does not answer"}


def test_a_proxy_that_lets_everything_through_fails(examined, monkeypatch, tmp_path):
    (rules := tmp_path / "rules.py").write_text("rules = lambda _: 'http_access allow all'")
    create = DockerProvisioner._create

    def with_open_rules(backend, api, role, environment, config):
        if role == "proxy":
            config["Mounts"].append(render.bind(rules, "/opt/proxy/rules.py"))
        return create(backend, api, role, environment, config)

    monkeypatch.setattr(DockerProvisioner, "_create", with_open_rules)
    assert "answered 200, not 403" in failures(examined(allow_hosts=["listed.invalid"]))["proxy"]


def test_a_stock_gateway_is_said_to_contain_nothing(monkeypatch, examined):
    # In this order, the variable still finds the gateway when that is to be stopped.
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    assert list(failures(examined(backend="local"))) == ["containment"]


def test_without_docker_the_installation_fails(place, tmp_path, monkeypatch):
    script = (
        "import asyncio; from cellblock.frontends.doctor import examine\n"
        "from cellblock.settings import Settings\n"
        "print(asyncio.run(examine(Settings.load())).model_dump_json())"
    )
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    for name, path in place.items():
        monkeypatch.setenv(f"CELLBLOCK_{name.upper()}", str(path))
    [check] = json.loads(subprocess.check_output([sys.executable, "-c", script]))["checks"]
    assert (check["name"], check["status"]) == ("installation", "fail")
    assert "Install and start Docker" in check["detail"]

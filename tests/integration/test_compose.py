"""The appliance, from `scripts/up` on. The tests share it, and those that disturb it come last."""

import asyncio
import base64
import hashlib
import json
import os
import re
import secrets
import socket
import subprocess
import time

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from appliance import OWNER, checked_out, hand_over
from cellblock import errors
from cellblock.backends import spec
from cellblock.backends.docker import render
from cellblock.backends.docker.engine import engine
from cellblock.backends.docker.image import base_image
from cellblock.settings import Settings
from examples import assert_printed_as_promised, examples
from waiting import eventually

# It builds images.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.xdist_group("compose")]

SECRET = secrets.token_hex(16)
ODD_KEY = 'keys/a b$HOME:"c"\n😀.key'


@pytest.fixture(scope="module")
def appliance(image, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("compose") / 'a $HOME:"b", c'
    data = tmp_path_factory.mktemp("data")
    for folder in ("keys", "live/data"):
        (workspace / folder).mkdir(parents=True)
    for name in (".env", ODD_KEY, "notes.private"):
        (workspace / name).write_text(SECRET)
    (data / "table.csv").write_text("1,2")
    data.chmod(0o755)
    hand_over(workspace)
    with checked_out(tmp_path_factory.mktemp("checkout")) as appliance:
        appliance.workspace = workspace
        dotenv = f'CELLBLOCK_HIDE="*.private"\r\nCELLBLOCK_MOUNTS={data}:/data/in # ours\r\n'
        dotenv += "CELLBLOCK_PASS_ENV=GREETING\r\nCELLBLOCK_DIRECT=live/data\r\n"
        (appliance.checkout / ".env").write_text(dotenv, "utf-8-sig", newline="")
        appliance.env |= {"OPENAI_API_KEY": SECRET, "PI_PYTHON_GATEWAY_TOKEN": SECRET}
        appliance.env |= {"CELLBLOCK_WORKSPACE": str(workspace), "GREETING": "hello"}
        appliance.said = appliance.up().stdout
        appliance.fetch_token()
        yield appliance


@pytest.fixture
def box(appliance):
    with appliance.connect() as box:
        yield box


@pytest.fixture
def penguins(box, test_data):
    box.files.put("penguins.csv", (test_data / "data/penguins.csv").read_bytes())


def test_up_runs_a_cell_and_says_how_to_connect(appliance):
    assert "ran a first cell" in appliance.said
    assert f"CELLBLOCK_URL={appliance.url}\n" in appliance.said
    assert appliance.token not in appliance.said
    script = examples("compose.md", "sh").replace("docker compose", " ".join(appliance.command))
    output = appliance.run("sh", "-ec", script, CELLBLOCK_URL=appliance.url, no_proxy="*").stdout
    assert_printed_as_promised(script, output)


def test_an_analysis_keeps_its_state_and_its_files_belong_to_the_owner(appliance, box, penguins):
    box.run("import pandas as pd; birds = pd.read_csv('penguins.csv')").raise_for_status()
    result = box.run(
        "means = birds.groupby('species').body_mass_g.mean().round(2)\n"
        "print(*means); means.to_csv('means.csv'); means.plot.bar()\n"
        "import os; means.to_csv(os.environ['ARTIFACTS'] + '/copy.csv')"
    )
    assert result.stdout == "3700.66 3733.09 5076.02\n"
    assert result.images[0].data.startswith(b"\x89PNG")
    assert "Gentoo" in box.artifacts.read(result.artifacts[0].id)
    owners = {(appliance.workspace / name).stat().st_uid for name in ("means.csv", "penguins.csv")}
    assert owners == {OWNER}


def test_runaway_cells_are_stopped(box):
    box.run("kept = 1")
    began = time.monotonic()
    assert box.run("while True: pass", timeout=2).status == "timeout"
    assert box.run("kept").value == "1"
    killed = box.run("sum(range(10**12))", timeout=2)
    assert killed.status == "timeout" and killed.state != "kept" and killed.notices
    assert time.monotonic() - began < 20


def test_code_finds_no_secret_and_no_network(box):
    everything = box.bash(
        "env; cat /proc/*/environ /proc/*/cmdline; grep -r '' /workspace/keys .env"
    )
    assert "ARTIFACTS=" in everything.stdout and SECRET not in everything.text
    assert box.run("import socket; socket.if_nameindex()").value == "[(1, 'lo')]"
    for name in (".env", ODD_KEY, "notes.private"):
        assert box.run(f"open({name!r}).read()").value == "''"
        assert box.files.get(name) == b""
    assert box.bash("cat /data/in/table.csv").stdout == "1,2"
    assert "Read-only file system" in box.run("open('/data/in/new', 'w')").error.value


def test_the_settings_that_compose_cannot_say_are_applied_by_the_script(appliance, box):
    assert box.bash("echo $GREETING").stdout == "hello\n"
    assert box.bash("touch live/data/direct live/copied; mountpoint live/data").ok
    assert {path.name for path in (appliance.workspace / "live").rglob("*")} == {
        "data",
        "direct",
        "copied",
    }
    alone = appliance.compose("run", "--rm", "--no-deps", "-T", "controller", check=False)
    assert alone.returncode == 1 and "Start with scripts/up" in alone.stderr


def test_the_gateway_keeps_to_the_controllers_token(appliance):
    other = ["-e", "CELLBLOCK_GATEWAY_TOKEN=other"]
    command = ["exec", "-T", *other, "controller", "cellblock", "gateway", "status"]
    assert "refused the token" in appliance.compose(*command, check=False).stderr


def test_two_sessions_draw_different_numbers(box):
    code = "import numpy; numpy.random.random()"
    assert len({float(box.session().run(code).value) for _ in range(2)}) == 2


def test_the_gateway_has_the_policy_of_the_docker_backend(appliance, open_box):
    open_box().warm_up()
    with engine() as api:
        label = f"cellblock.workspace={open_box().gateway_status().workspace}"
        [found] = api.containers(filters={"label": label})
        expected = api.inspect_container(found["Id"])
    actual = appliance.inspect("gateway")
    keys = [
        *render.host_config(spec.gateway(Settings.load()), 2),
        "Privileged",
        "PidMode",
        "IpcMode",
        "Devices",
    ]

    def normalised(container):
        # Docker says "nothing" in several ways, and newer clients put CAP_ before a capability.
        text = json.dumps({key: container["HostConfig"][key] or None for key in keys})
        return json.loads(text.replace("CAP_", ""))

    assert normalised(actual) == normalised(expected)
    assert actual["Config"]["User"] == expected["Config"]["User"]
    targets = [
        {m["Destination"] for m in each["Mounts"] if "/live/" not in m["Destination"]}
        for each in (actual, expected)
    ]
    assert targets[0] - {"/run/cellblock/egress", "/data/in"} == targets[1]


def test_the_controller_is_the_owner_on_loopback_without_docker(appliance):
    controller = appliance.inspect("controller")
    assert not [mount for mount in controller["Mounts"] if "docker.sock" in mount["Source"]]
    assert controller["HostConfig"]["PortBindings"]["8750/tcp"][0]["HostIp"] == "127.0.0.1"
    report = json.loads(appliance.cellblock("doctor", "--json").stdout)
    assert report["ok"] and any(check["status"] == "pass" for check in report["checks"])
    look = f"cat /proc/1/status; find /var/lib/cellblock ! -uid {OWNER} -printf 'foreign %p\n'"
    seen = appliance.compose("exec", "-T", "controller", "sh", "-ec", look).stdout
    assert f"Uid:\t{OWNER}\t" in seen and f"CapPrm:\t{0:016}" in seen and "foreign" not in seen
    for service in ("controller", "gateway"):
        eventually(lambda s=service: appliance.inspect(s)["State"]["Health"]["Status"] == "healthy")


@pytest.mark.anyio
async def test_the_official_mcp_client_does_the_main_job(appliance, penguins):
    headers = {"Authorization": f"Bearer {appliance.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        mcp.Client(streamable_http_client(f"{appliance.url}/mcp", http_client=http)) as client,
    ):

        async def use(tool, **arguments):
            return (await client.call_tool(tool, arguments)).content

        def python(code):
            return use("python", cells=[{"code": code}], timeout=600)

        await python("import pandas as pd, time; birds = pd.read_csv('penguins.csv')")
        text, plot = await python("print(len(birds)); birds.body_mass_g.hist();")
        assert text.text.startswith("344\n") and base64.b64decode(plot.data).startswith(b"\x89PNG")

        [spilled] = await python("for n in range(30_000): print(n)")
        artifact = re.search(r"artifact://\S+", spilled.text)[0]
        [page] = await use("artifact_read", id=artifact, offset=101, limit=2)
        assert page.text.startswith("100\n101\n")

        endless = asyncio.create_task(python("open('began', 'w').close(); time.sleep(600)"))
        await asyncio.to_thread(eventually, (appliance.workspace / "began").exists)
        endless.cancel()
        assert "344" in (await python("len(birds)"))[0].text

        notebook = {"notebook_path": "a.ipynb"}
        await use("notebook", **notebook, action="create")
        await use("notebook", **notebook, action="insert", cell_index=0, content="111 * 111")
        await use("notebook_run", **notebook)
        assert "12321" in (await use("notebook_read", **notebook, cell_index=0))[0].text


def test_fifty_megabytes_leave_a_tail_and_an_artifact_that_outlives_a_restart(appliance, tmp_path):
    with appliance.connect() as box:
        result = box.run("for n in range(50_000): print(f'{n:0999}')", timeout=120)
    assert 50_000 < len(result.stdout) <= 51_200 and result.stdout.endswith("049999\n")
    appliance.compose("restart")
    eventually(lambda: answers(appliance), 60)
    with appliance.connect() as box:
        saved = box.artifacts.download(result.truncation.artifact, tmp_path / "log")
    whole = "".join(f"{n:0999}\n" for n in range(50_000)).encode()
    assert hashlib.sha256(saved.read_bytes()).digest() == hashlib.sha256(whole).digest()


def test_a_killed_gateway_comes_back_and_the_loss_is_reported(appliance, box):
    box.run("x = 1").raise_for_status()
    before = appliance.inspect("gateway")
    # Docker takes `docker kill` for a wish to keep it stopped, so this kills it from inside.
    kill = ["docker", "exec", "-u", "60999", before["Id"], "sh", "-c", "kill -9 $(pgrep -ou 60999)"]
    appliance.run(*kill, check=False)
    eventually(lambda: appliance.inspect("gateway")["RestartCount"] > before["RestartCount"])
    result = box.run("'x' in dir()")
    assert (result.value, result.state) == ("False", "lost") and result.notices


def test_unsafe_and_missing_folders_are_refused_by_their_host_path(appliance, tmp_path):
    (tmp_path / "link").symlink_to(appliance.workspace / "keys")
    before = appliance.inspect("gateway")["Id"]
    for variables, words in [
        ({"CELLBLOCK_WORKSPACE": str(tmp_path / "none")}, "not a folder"),
        ({"CELLBLOCK_MOUNTS": str(tmp_path / "link")}, "which is in the workspace"),
    ]:
        done = appliance.up(check=False, **variables)
        assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr
    assert appliance.inspect("gateway")["Id"] == before
    assert not (tmp_path / "none").exists()


def test_up_again_moves_to_the_checkout_itself_and_adds_the_proxy(appliance):
    (appliance.checkout / ".env").write_text(
        """CELLBLOCK_ALLOW_HOSTS='["a.invalid","b.invalid"]'\n"""
    )
    appliance.up(CELLBLOCK_WORKSPACE=".")
    assert not (appliance.checkout / "keys").exists()
    with appliance.connect() as box:
        assert box.run("import os; os.path.exists('keys')").value == "False"
        before = (appliance.checkout / "scripts/up").read_text()
        box.bash("echo x | tee -a scripts/up compose.override.yaml controller/new; touch ordinary")
        assert (appliance.checkout / "scripts/up").read_text() == before
        names = ("compose.override.yaml", "controller/new", "ordinary")
        assert [(appliance.checkout / name).exists() for name in names] == [False, False, True]
        with socket.create_server(("127.0.0.1", 0)) as unlisted:
            host = f"127.0.0.1:{unlisted.getsockname()[1]}"
            [notice] = box.bash(f"curl -s --noproxy '' http://{host}").notices
        assert notice.fields["hosts"] == [host]
    wanted = render.host_config(spec.proxy(Settings.load()), 2)
    actual = appliance.inspect("proxy")["HostConfig"]
    assert all(actual[key] == value for key, value in wanted.items() if value)


def test_plain_compose_up_protects_a_git_project_with_no_other_step(appliance, tmp_path):
    appliance.compose("--profile", "proxy", "down", "-t", "1")  # The volumes stay.
    (appliance.checkout / ".env").unlink()
    project, missing = tmp_path / "project", tmp_path / "missing"
    assert appliance.compose("up", "-d", check=False, CELLBLOCK_WORKSPACE=str(missing)).returncode
    assert not missing.exists()

    project.mkdir()
    (project / "main.py").write_text("print(1)\n")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm First"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    (project / ".env").write_text(SECRET)
    hand_over(project)
    appliance.token = secrets.token_hex(16)
    variables = {"CELLBLOCK_WORKSPACE": str(project), "CELLBLOCK_TOKEN": appliance.token}
    appliance.compose("up", "-d", CELLBLOCK_BASE_IMAGE=base_image(Settings.load()), **variables)
    eventually(lambda: answers(appliance), 60)
    with appliance.connect() as box:
        box.run("x = 1").raise_for_status()
        assert box.bash("id -u; git log --format=%s; cat .env").stdout == "1000\nFirst\n"
        (project / "api").mkdir()
        (project / "api/.env").write_text(SECRET)
        assert SECRET not in box.bash("grep -r '' . /mnt/data").text
        box.bash("echo x > .env; echo x > .git/hooks/pre-commit; touch made; rm main.py")
        assert (project / ".env").read_text() == SECRET
        assert not (project / ".git/hooks/pre-commit").exists()
        assert sorted(os.listdir(project)) == [".env", ".git", "api", "made"]
        assert (project / "made").stat().st_uid == OWNER
        box.files.undo()
        assert (project / "main.py").read_text() == "print(1)\n"
        assert box.run("x").value == "1"


def answers(appliance):
    with appliance.connect() as box:
        try:
            return box.gateway_status().running
        except errors.GatewayError:
            return False

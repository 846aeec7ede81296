"""The official client against `cellblock mcp` and `cellblock serve`."""

import asyncio
import base64
import fcntl
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, asynccontextmanager

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from cellblock import Sandbox
from cellblock.errors import InvalidRequest
from cellblock.frontends.mcp import client_config
from cellblock.settings import Settings
from serving import TOKEN, serving
from waiting import eventually

pytestmark = pytest.mark.anyio

HEADERS = {"Authorization": f"Bearer {TOKEN}"}
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "bare", "version": "1"},
}
PNG = """
import io, numpy, PIL.Image, IPython.display
def show(width, height):
    file = io.BytesIO()
    PIL.Image.fromarray(numpy.random.randint(0, 256, (height, width), 'uint8')).save(file, 'png')
    display(IPython.display.Image(file.getvalue()))
"""


def launch(place, session=None, **variables):
    """Started just as the printed configuration says."""
    config = client_config(Settings.load(**place), session)["mcpServers"]["cellblock"]
    return mcp.StdioServerParameters(**config | {"env": config["env"] | variables})


@pytest.fixture(scope="module")
def server(shared):
    with serving(shared) as server:
        yield server


@pytest.fixture(scope="module")
def url(server):
    return f"{server.url}/mcp"


@asynccontextmanager
async def over_http(url, **options):
    async with (
        httpx2.AsyncClient(headers=HEADERS, timeout=60, trust_env=False) as http,
        mcp.Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


@pytest.fixture(scope="module", params=["stdio", "http"])
async def client(request, shared):
    is_http = request.param == "http"
    opening = over_http(request.getfixturevalue("url")) if is_http else mcp.Client(launch(shared))
    async with opening as client:
        yield client


async def python(client, code, progress_callback=None, **arguments):
    arguments["cells"] = [{"code": code}]
    return await client.call_tool("python", arguments, progress_callback=progress_callback)


def text(result):
    return result.content[0].text


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


async def start_endless_cell(client, workspace):
    """Returns the task, and the file that appears when the cell is interrupted."""
    name = secrets.token_hex(4)
    code = (
        f"import time\ntry:\n    open('{name}', 'w').close(); time.sleep(500)\n"
        f"finally:\n    open('{name}.stopped', 'w').close()"
    )
    task = asyncio.create_task(python(client, code, timeout=600))
    await until((workspace / name).exists)
    return task, workspace / f"{name}.stopped"


async def test_an_analysis_keeps_its_variables_and_gives_a_plot(client, shared, test_data):
    shutil.copy(test_data / "data/penguins.csv", shared["workspace"])
    await python(client, "import pandas as pd; birds = pd.read_csv('penguins.csv')")
    counted = await python(client, "print(len(birds), birds.species.nunique())")
    assert (text(counted), counted.structured_content) == ("344 3\n", None)
    plotted = await python(client, "birds.body_mass_g.hist();")
    assert base64.b64decode(plotted.content[1].data).startswith(b"\x89PNG")


async def test_spilled_output_can_be_paged_through_as_the_text_says(client):
    spilled = await python(client, "for n in range(30_000): print(n)")
    arguments = {"id": re.search(r"artifact://\S+", text(spilled))[0], "limit": 20_000}
    lines = []
    while True:
        *page, footer = text(await client.call_tool("artifact_read", arguments)).split("\n")
        lines += page
        if not (more := re.search(r"offset=(\d+)", footer)):
            break
        arguments["offset"] = int(more[1])
    assert lines == [str(n) for n in range(30_000)]


async def test_cancelling_interrupts_the_cell_and_keeps_the_variables(client, shared):
    await python(client, "kept = 7")
    task, stopped = await start_endless_cell(client, shared["workspace"])
    task.cancel()
    await until(stopped.exists)
    assert text(await python(client, "kept")) == "7\n"


async def test_after_a_cancelled_cell_had_to_be_killed_the_next_result_says_so(client, shared):
    name = secrets.token_hex(4)
    deaf = f"import signal, time; signal.signal(2, signal.SIG_IGN); write('{name}', '')"
    task = asyncio.create_task(python(client, f"{deaf}; time.sleep(500)", timeout=600))
    await until((shared["workspace"] / name).exists)
    task.cancel()
    assert "killed" in text(await python(client, "1"))


async def test_a_notebook_is_created_edited_run_and_read(client):
    notebook = {"notebook_path": f"{secrets.token_hex(4)}.ipynb"}
    await client.call_tool("notebook", notebook | {"action": "create"})
    cell = notebook | {"cell_index": 0}
    await client.call_tool("notebook", cell | {"action": "insert", "content": "1"})
    edited = await client.call_tool("notebook", cell | {"action": "edit", "content": "111 * 111"})
    assert text(edited) == "Replaced cell 0 (code). Notebook now has 1 cells."
    assert not (await client.call_tool("notebook_run", notebook)).is_error
    assert "12321" in text(await client.call_tool("notebook_read", cell))


async def test_a_long_cell_reports_its_latest_line(client, shared):
    name = secrets.token_hex(4)

    async def release(progress, total, message):
        if message == "epoch 2":
            (shared["workspace"] / name).touch()

    code = (
        "import os, time\nprint('epoch 1\\nepoch 2')\n"
        f"while not os.path.exists('{name}'): time.sleep(0.02)"
    )
    assert not (await python(client, code, release)).is_error


async def test_failing_code_and_bad_arguments_are_errors_that_a_model_can_read(client):
    failed = await python(client, "1 / 0")
    assert failed.is_error and "ZeroDivisionError" in text(failed)
    refused = await python(client, "1", session="../up")
    assert refused.is_error and text(refused).startswith("Error: session:")


async def test_an_image_that_does_not_fit_is_stored_and_the_text_says_where(client, box):
    result = await python(client, f"{PNG}\nshow(600, 600); show(1000, 1000); show(10, 10)")
    assert [part.type for part in result.content] == ["text", "image", "image"]
    stored = re.search(r"artifact://([\w-]+)", text(result))[1]
    assert [a.size for a in box.artifacts.list() if a.id == stored] > [1_000_000]


async def test_an_image_too_wide_for_a_model_is_left_out_and_the_text_says_so(client):
    result = await python(client, f"{PNG}\nshow(8001, 1)")
    assert len(result.content) == 1 and "Image 1 is too large" in text(result)


async def test_the_largest_result_stays_within_a_megabyte(client):
    code = f"{PNG}\nimport sys\nshow(700, 700)\nfor to in sys.stdout, sys.stderr:\n"
    result = await python(
        client, code + "    print('é' * 30_000, file=to)\nraise OSError('é' * 30_000)"
    )
    assert len(json.dumps(result.model_dump(mode="json"))) < 1_000_000
    assert result.content[1].type == "image"
    assert result.is_error and len(text(result)) < 40_000


async def test_output_that_would_fit_another_result_is_stored_and_paged_within_the_bound(client):
    shown = text(await python(client, "for n in range(45): print(f'{n:0999}')"))
    stored = re.search(r"artifact://[\w-]+", shown)[0]
    page = text(await client.call_tool("artifact_read", {"id": stored}))
    assert max(len(shown), len(page)) < 40_000 and "Read on with offset=33" in page


async def test_data_that_only_claims_to_be_an_image_is_not_sent_to_the_model(client):
    result = await python(client, "display({'image/png': 'AAAA'}, raw=True)")
    assert len(result.content) == 1 and "neither PNG nor JPEG" in text(result)


async def test_artifacts_are_resources(client):
    name = secrets.token_hex(4)
    files = f"echo é >{name}.csv; printf '\\0\\377' >{name}.bin; seq 200000 >{name}.txt"
    await client.call_tool("bash", {"command": f"cd $ARTIFACTS; {files}"})
    uris = {each.name: each.uri for each in (await client.list_resources()).resources}
    [table] = (await client.read_resource(uris[f"{name}.csv"])).contents
    assert (table.mime_type, table.text) == ("text/csv", "é\n")
    [binary] = (await client.read_resource(uris[f"{name}.bin"])).contents
    assert base64.b64decode(binary.blob) == b"\0\xff"
    with pytest.raises(mcp.MCPError, match="artifact_read"):
        await client.read_resource(uris[f"{name}.txt"])
    with pytest.raises(mcp.MCPError, match="not an artifact id"):
        await client.read_resource("file:///etc/passwd")


@pytest.mark.parametrize("door", ["stdio", "http"])
async def test_a_client_that_reconnects_keeps_the_session_that_it_names(door, shared, url, box):
    name = secrets.token_hex(4)

    def connect():
        if door == "http":
            return over_http(f"{url}?session={name}")
        return mcp.Client(launch(shared, session=name))

    for code in ("x = 41", "x + 1"):
        async with connect() as client:
            result = await python(client, code)
    box.session(name).close()
    assert text(result) == "42\n"


async def test_a_name_error_in_a_new_sessions_first_call_is_explained(url):
    async with over_http(url) as client:
        first, second = [text(await python(client, "x + 1")) for _ in range(2)]
    assert "first call of a new session" in first and "--session" in first
    assert "NameError" in second and "new session" not in second


def test_a_bad_session_name_is_refused_on_connecting(server, place):
    refused = server.http.post("/mcp?session=~another", json={})
    assert refused.status_code == 400 and "session: should be" in refused.text
    with pytest.raises(InvalidRequest, match="session: should be"):
        client_config(Settings.load(**place), "a/b")


async def test_the_audit_log_names_the_door(client, shared):
    await python(client, code := f"'{secrets.token_hex(4)}'")
    entries = map(json.loads, (shared["home"] / "audit.jsonl").read_text().splitlines())
    assert [entry["door"] for entry in entries if entry.get("code") == [code]] == ["mcp"]


async def test_each_http_client_has_its_own_session_until_it_leaves(url):
    with Sandbox.connect(url.removesuffix("/mcp"), token=TOKEN) as box:
        async with over_http(url) as first, over_http(url) as second:
            others = {info.name for info in box.sessions()}
            await python(first, "mine = 1")
            assert "NameError" in text(await python(second, "mine"))
            assert not (await python(first, "mine")).is_error
            listed = text(await first.call_tool("session", {"action": "list"}))
            assert listed.count("(your own)") == listed.count("~") == 1
            theirs = {info.name for info in box.sessions()} - others
            assert len(theirs) == 2
        await until(lambda: not theirs & {info.name for info in box.sessions()})


async def test_calls_over_http_are_counted_in_the_metrics(server, url):
    key = "cellblock_calls_total", "error"
    before = server.metrics().get(key, 0)
    async with over_http(url) as client:
        await python(client, "1 / 0")
    assert server.metrics()[key] == before + 1


async def test_a_stateless_client_is_told_that_it_must_name_a_session(url):
    async with over_http(url, mode="2026-07-28") as client:
        assert "only between calls that give" in (await client.list_tools()).tools[0].description
        assert "No variables were kept" in text(await python(client, "x = 1"))
        assert "NameError" in text(await python(client, "x"))
        await python(client, "x = 2", session="stateless")
        assert text(await python(client, "x", session="stateless")).strip() == "2"
        await client.call_tool("session", {"action": "close", "session": "stateless"})


async def test_an_http_client_that_hangs_up_without_a_word_stops_its_code(url, shared):
    async with httpx2.AsyncClient(headers=HEADERS, timeout=60, trust_env=False) as http:
        http.headers["Accept"] = "application/json, text/event-stream"

        class Bare:
            async def call_tool(self, name, arguments, **_):
                return await send("tools/call", {"name": name, "arguments": arguments})

        def send(method, params):
            return http.post(
                url, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            )

        opened = await send("initialize", HELLO)
        http.headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
        task, stopped = await start_endless_cell(Bare(), shared["workspace"])
        task.cancel()
        await until(stopped.exists)
        await http.delete(url)


async def test_a_server_that_is_stopped_still_answers_the_running_call(shared):
    with serving(shared) as server:
        async with over_http(f"{server.url}/mcp") as client:
            task, _ = await start_endless_cell(client, shared["workspace"])
            server.process.terminate()
            assert "cancelled" in text(await task)
            assert await asyncio.to_thread(server.process.wait, 20) == 0


@pytest.mark.parametrize("leave", ["close", "terminate"])
def test_a_stdio_server_stops_its_code_and_ends_cleanly_when_its_client_leaves(shared, box, leave):
    name, config = secrets.token_hex(4), launch(shared)
    code = f"import os, time; write('{name}', str(os.getpid())); time.sleep(500)"
    requests = {
        "initialize": HELLO,
        "tools/call": {"name": "python", "arguments": {"cells": [{"code": code}], "timeout": 600}},
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, file = [config.command, *config.args], shared["workspace"] / name
    with subprocess.Popen(command, env=os.environ | config.env, text=True, **pipes) as server:
        for number, (method, params) in enumerate(requests.items()):
            message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            print(json.dumps(message), file=server.stdin, flush=True)
        pid = eventually(lambda: file.exists() and file.read_text(), 60)
        server.stdin.close() if leave == "close" else server.terminate()
        assert (server.wait(20), server.stderr.read()) == (0, "")
    eventually(lambda: box.run(f"import os; os.path.exists('/proc/{pid}')").value == "False")


@pytest.mark.parametrize("pairs", [1, 2], ids=["one socket", "two, as Node gives"])
def test_stdio_works_over_sockets_and_survives_a_malformed_line(place, pairs):
    config = launch(place, CELLBLOCK_SKIP_CHECK="1")
    ours, theirs = zip(*(socket.socketpair() for _ in range(pairs)), strict=True)
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    command, env = [config.command, *config.args], os.environ | config.env
    with ExitStack() as held:
        server = held.enter_context(
            subprocess.Popen(command, env=env, stdin=theirs[0], stdout=theirs[-1])
        )
        for our_end, their_end in zip(ours, theirs, strict=True):
            held.enter_context(our_end)
            their_end.close()
        ours[0].sendall(b"\xff{\n" + json.dumps(hello).encode() + b"\r\n")
        answers = map(json.loads, held.enter_context(ours[-1].makefile()))
        assert (
            next(a for a in answers if a["id"] == 1)["result"]["serverInfo"]["name"] == "cellblock"
        )
    assert server.returncode == 0


async def test_while_the_image_builds_tools_are_listed_and_a_call_says_nothing_ran(place, open_box):
    open_box()
    ran = place["workspace"] / "ran"
    with (place["home"] / "image.lock").open("w") as building:
        fcntl.flock(building, fcntl.LOCK_EX)  # As another process does while it builds.
        async with mcp.Client(launch(place, CELLBLOCK_START_TIMEOUT="1")) as client:
            assert len((await client.list_tools()).tools) == 9
            early = await python(client, "write('ran', '')")
            assert early.is_error and text(early).startswith("Error: Nothing ran")
            created = {"action": "create", "notebook_path": "a.ipynb"}
            assert not (await client.call_tool("notebook", created)).is_error
    assert not ran.exists()


async def test_without_docker_the_tools_are_listed_and_a_call_says_what_to_do(place, tmp_path):
    async with mcp.Client(launch(place, DOCKER_HOST=f"unix://{tmp_path}/absent")) as client:
        assert (await client.list_tools()).tools
        assert re.match(r"Error: .*Docker", text(await python(client, "1")), re.S)


def test_the_printed_configuration_has_absolute_paths_and_no_token(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"HOME": "state", "TOKEN": "s3cret", "MOUNTS": "sets:/data/a", "MEMORY": "1g"}
    for name, value in variables.items():
        monkeypatch.setenv(f"CELLBLOCK_{name}", value)
    config = client_config(Settings.load(workspace="project"))["mcpServers"]["cellblock"]
    assert os.path.isabs(config["command"]) and config["args"][-1] == f"{tmp_path}/project"
    assert config["env"]["CELLBLOCK_HOME"] == f"{tmp_path}/state"
    assert json.loads(config["env"]["CELLBLOCK_MOUNTS"]) == [f"{tmp_path}/sets:/data/a"]
    assert config["env"]["CELLBLOCK_MEMORY"] == "1g" and "s3cret" not in str(config)


def test_the_printed_path_finds_dockers_helpers_and_nothing_in_the_workspace(place, monkeypatch):
    planted = place["workspace"] / ".venv/bin"
    monkeypatch.setenv("PATH", f"{planted}:.::/opt/docker/bin:/usr/bin")
    config = client_config(Settings.load(**place))["mcpServers"]["cellblock"]
    assert config["env"]["PATH"] == "/opt/docker/bin:/usr/bin"

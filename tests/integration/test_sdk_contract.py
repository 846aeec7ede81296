"""One contract for all four SDKs: sync and async, in this process and over HTTP."""

import asyncio
import inspect
import io
import os
import secrets
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from cellblock import AsyncSandbox, Cell, Sandbox, errors
from cellblock.frontends.sdk.bridge import Blocking
from serving import TOKEN, serving
from waiting import eventually

pytestmark = pytest.mark.anyio

# It takes a while to stop, so that whoever does not wait for it finds no file.
SLOW_TO_STOP = """
import pathlib, time
try:
    pathlib.Path('{0}.began').touch()
    print('began')
    time.sleep(60)
finally:
    time.sleep(0.2)
    pathlib.Path('{0}.stopped').touch()
"""


class Awaited:
    """The sync SDK behind the async one's spelling. Each call is made from a worker thread."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if name == "session":
            return lambda *args, **kwargs: Awaited(found(*args, **kwargs))
        if name == "stream":
            return lambda *args, **kwargs: self._iterate(found(*args, **kwargs))

        async def call(*args, **kwargs):
            return self._wrap(await asyncio.to_thread(found, *args, **kwargs))

        return call if inspect.ismethod(found) else self._wrap(found)

    def _wrap(self, value):
        return Awaited(value) if isinstance(value, Blocking) else value

    async def _iterate(self, events):
        try:
            while event := await asyncio.to_thread(next, events, None):
                yield event
        finally:
            await asyncio.to_thread(events.close)


@pytest.fixture(scope="module")
def server(shared):
    with serving(shared) as server:
        yield server


@pytest.fixture(params=["direct", "http"])
def way(request, shared, server):
    return shared if request.param == "direct" else {"url": server.url, "token": TOKEN}


@pytest.fixture(params=["sync", "async"])
async def sdk(request, way):
    box = Awaited(Sandbox(**way)) if request.param == "sync" else AsyncSandbox(**way)
    yield box
    await box.close()


@pytest.fixture
def name():
    return f"n{secrets.token_hex(4)}"


@pytest.fixture
def mark(shared, name):
    return lambda ending: (shared["workspace"] / f"{name}.{ending}").exists()


async def test_state_is_kept_and_a_failing_cell_is_a_result(sdk):
    await sdk.run("x = 41")
    result = await sdk.run([Cell("print(x + 1)", title="sum"), "1 / 0", "x = 0"])
    assert [cell.status for cell in result.cells] == ["complete", "error", "skipped"]
    assert (result.stdout, result.cells[0].title) == ("42\n", "sum")
    assert (result.error.name, result.error.cell) == ("ZeroDivisionError", 1)
    with pytest.raises(errors.CallFailed, match="ZeroDivisionError"):
        result.raise_for_status()
    assert (await sdk.run("'x' in dir()", reset=True)).value == "False"
    assert (await sdk.bash("echo $((6 * 7))")).stdout == "42\n"


async def test_a_stream_gives_events_in_order_and_last_the_result(sdk):
    text = "a\u2028b\n\ndata: c\n" + "€" * 100_000 + "\n"
    code = (
        "print('a\\u2028b\\n\\ndata: c\\n' + '€' * 100_000)\n"
        "display({'image/png': 'iVBORw0KGgo='}, raw=True)\n"
        "display({'application/json': {'n': [2**70 + 1, None]}}, raw=True)"
    )
    *events, result = [event async for event in sdk.stream(code)]
    assert "".join(e.text for e in events if getattr(e, "stream", "") == "stdout") == text
    assert [e.status for e in events if e.kind == "cell"][-2:] == ["running", "complete"]
    image, value = (e for e in events if e.kind == "display")
    assert image.image.data == result.images[0].data == b"\x89PNG\r\n\x1a\n"
    assert [value.json_output] == result.json_outputs == [{"n": [2**70 + 1, None]}]


async def test_code_has_stopped_once_a_stream_is_closed(sdk, name, mark):
    async with aclosing(sdk.stream(SLOW_TO_STOP.format(name))) as events:
        while (await anext(events)).kind != "chunk":
            pass
    assert mark("stopped")
    assert (await sdk.run("time.__name__")).value == "'time'"


async def test_interrupt_makes_the_running_call_return_cancelled(sdk, name, mark):
    call = asyncio.create_task(sdk.run(SLOW_TO_STOP.format(name)))
    await asyncio.to_thread(eventually, lambda: mark("began"))
    await sdk.interrupt()
    assert (await call).status == "cancelled"


async def test_sessions_checkpoints_and_forks(sdk, name):
    await sdk.files.put(f"{name}/keep", "")
    session = sdk.session(name, cwd=name, env={"MODE": "a b"})
    result = await session.run("import os; n = 1; os.getcwd(), os.environ['MODE']")
    assert result.value == repr((f"/workspace/{name}", "a b"))
    await session.checkpoint("one")
    await session.run("n = 2")
    other = await session.fork(f"{name}.fork")
    await session.restore("one")
    assert [(await each.run("n")).value for each in (session, other)] == ["1", "2"]
    assert {name, other.name} <= {info.name for info in await sdk.sessions()}
    await session.close()
    await other.close()
    assert not {name, other.name} & {info.name for info in await sdk.sessions()}


async def test_spilled_output_is_read_downloaded_and_deleted(sdk, tmp_path):
    artifact = (await sdk.run("for i in range(20_000): print(i)")).truncation.artifact
    assert (await sdk.artifacts.read(f"artifact://{artifact}", 3, 2)).split()[:2] == ["2", "3"]
    assert "19999" in await sdk.artifacts.read(artifact, search="19999")
    saved = await sdk.artifacts.download(f"artifact://{artifact}", tmp_path / ("n" * 255))
    assert saved.read_text() == "".join(f"{i}\n" for i in range(20_000))
    await sdk.artifacts.delete(artifact)
    assert artifact not in [each.id for each in await sdk.artifacts.list()]
    with pytest.raises(errors.NotFound):
        await sdk.artifacts.download(artifact, saved)
    assert [*tmp_path.iterdir()] == [saved] and saved.stat().st_size


async def test_files_and_notebooks_keep_odd_names(sdk, name):
    path, content = f"{name}/a b+%41&c=?#é\n.bin", os.urandom(3 << 20)
    assert (await sdk.files.put(path, io.BytesIO(content))).size == len(content)
    assert await sdk.files.get(path) == content
    assert [file.path for file in await sdk.files.list(name)] == [path]
    await sdk.files.put(path, b"")
    assert await sdk.files.get(path) == b""

    notebook = f"{name}/a&b.ipynb"
    await sdk.notebooks.create(notebook)
    await sdk.notebooks.edit(notebook, action="insert", cell_index=0, content="6 * 7")
    assert (await sdk.notebooks.run(notebook)).ok
    assert (await sdk.notebooks.read(notebook, cell_index=0)).cells[0].output.strip() == "42"
    assert (await sdk.notebooks.read(notebook)).cells[0].output == ""


async def test_errors_have_the_same_class_everywhere(sdk, name):
    await sdk.notebooks.create(f"{name}.ipynb")
    for kind, words, attempt in [
        (errors.InvalidRequest, "cells", lambda: sdk.run([])),
        (errors.InvalidRequest, "code", lambda: sdk.run(Cell(5))),
        (errors.InvalidRequest, "title", lambda: sdk.run(Cell("1", title="t" * 201))),
        (errors.NotFound, "nowhere", lambda: sdk.session(cwd="nowhere").run("1")),
        (errors.NotFound, "nowhere", lambda: anext(sdk.session(cwd="nowhere").stream("1"))),
        (errors.NotFound, "nothing", lambda: sdk.files.get("nothing")),
        (errors.Refused, "outside", lambda: sdk.files.get("../outside")),
        (errors.Refused, "read-only", lambda: sdk.files.put(".git/x", bytes(4 << 20))),
        (errors.InvalidRequest, "content", lambda: sdk.files.put(name, 5)),
        (errors.InvalidRequest, "content", lambda: sdk.files.put(name, io.StringIO("a"))),
        (errors.Conflict, name, lambda: sdk.notebooks.create(f"{name}.ipynb")),
        (errors.StorageError, "Cannot write", lambda: sdk.files.download(f"{name}.ipynb", "/no/x")),
        *(
            (errors.InvalidRequest, "artifact id", lambda id=id: sdk.artifacts.read(id))
            for id in ("", ".", "..", "../sessions", "a?b#c")
        ),
    ]:
        with pytest.raises(errors.CellblockError, match=words) as raised:
            await attempt()
        assert raised.type is kind
    await sdk.close()
    with pytest.raises(errors.InvalidRequest, match="closed"):
        await sdk.run("1")


async def test_closing_stops_a_running_call_and_ends_the_own_session(sdk, way, name, mark):
    call = asyncio.create_task(sdk.run(SLOW_TO_STOP.format(name)))
    await asyncio.to_thread(eventually, lambda: mark("began"))
    await sdk.close()
    assert mark("stopped")
    assert (await call).status == "cancelled"
    async with AsyncSandbox(**way) as other:
        assert not [info for info in await other.sessions() if info.name.startswith("~")]


async def test_code_has_stopped_once_a_cancelled_task_ends(way, name, mark):
    async with AsyncSandbox(**way) as box:
        call = asyncio.create_task(box.run(SLOW_TO_STOP.format(name)))
        await asyncio.to_thread(eventually, lambda: mark("began"))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert mark("stopped")


async def test_the_sync_sdk_works_inside_a_running_loop_and_from_threads(way):
    with Sandbox(**way) as box, ThreadPoolExecutor(8) as threads:
        box.run("n = 0")
        counts = threads.map(lambda _: int(box.run("n += 1; n").value), range(40))
        assert sorted(counts) == [*range(1, 41)]


def test_ctrl_c_stops_the_cell_and_keeps_the_session(way, shared, name, mark):
    script = (
        "import os, sys, cellblock\n"
        "box = cellblock.Sandbox()\n"
        "try: box.run(sys.argv[1])\n"
        "except KeyboardInterrupt: print(os.path.exists(sys.argv[2]), box.run('time').ok)"
    )
    env = os.environ | {f"CELLBLOCK_{key.upper()}": str(value) for key, value in way.items()}
    stopped = shared["workspace"] / f"{name}.stopped"
    command = [sys.executable, "-c", script, SLOW_TO_STOP.format(name), stopped]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        eventually(lambda: mark("began"), 60)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == "True True\n"


def test_a_forked_child_gets_an_error_and_does_not_hang(place):
    script = (
        "import os, sys, cellblock\n"
        "box = cellblock.Sandbox(sys.argv[1], home=sys.argv[2])\n"
        "os.wait() if os.fork() else box.files.list()"
    )
    command = [sys.executable, "-c", script, place["workspace"], place["home"]]
    assert "another process" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_workspace_keyword_outranks_the_url_variable(server, place, monkeypatch):
    monkeypatch.setenv("CELLBLOCK_URL", server.url)
    monkeypatch.setenv("CELLBLOCK_TOKEN", TOKEN)
    with Sandbox(**place) as own, Sandbox() as remote:
        assert own.gateway_status().workspace == str(place["workspace"])
        assert remote.gateway_status().workspace == str(server.workspace)
    with pytest.raises(errors.InvalidSetting, match="hide"):
        Sandbox(url=server.url, hide=["secrets"])
    with pytest.raises(errors.InvalidSetting, match="url"):
        Sandbox.connect(None)


def test_a_wrong_token_or_path_gets_one_clear_error(server, place):
    for kind, words, url, token in [
        (errors.Unauthorized, "wrong", server.url, "wrong"),
        (errors.Unauthorized, "CELLBLOCK_TOKEN", server.url, None),
        (errors.NotFound, "no route", f"{server.url}/elsewhere", TOKEN),
    ]:
        box = Sandbox(url=url, token=token, home=place["home"])
        with box, pytest.raises(kind, match=words):
            box.run("1")

"""The tools as plain functions, and the page that documents them."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from cellblock import AsyncSandbox, Sandbox
from cellblock.frontends.mcp import client_config
from cellblock.frontends.tools import TOOLS
from cellblock.settings import Settings
from examples import DOCS, examples

PAGE = (DOCS / "mcp.md").read_text()
ONE = {"cells": [{"code": "1"}]}


def described(place, **settings):
    with Sandbox(**place, **settings) as box:
        return {tool["name"]: tool["description"] for tool in box.tools.definitions()}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_a_schema_is_valid_plain_and_documented(tool):
    Draft202012Validator.check_schema(schema := tool.schema())
    assert not re.search(r"\$ref|anyOf", json.dumps(schema))
    assert all("type" in argument for argument in schema["properties"].values())
    arguments = [
        f"**`{n}`**" if n in schema["required"] else f"`{n}`" for n in schema["properties"]
    ]
    assert f"| `{tool.name}` | {', '.join(arguments)} |" in PAGE


@pytest.mark.parametrize(
    ("settings", "withheld"),
    [
        ({}, set()),
        ({"tool_mode": "ipy-only"}, {"bash"}),
        ({"tool_mode": "bash-only"}, {"python", "notebook_run"}),
        ({"kernel_mode": "per-call"}, {"session"}),
    ],
)
def test_the_tools_follow_the_settings(place, settings, withheld):
    assert TOOLS.keys() - described(place, **settings).keys() == withheld


def test_a_withheld_tool_is_refused(place):
    with Sandbox(**place, tool_mode="bash-only") as box:
        assert box.tools.call("python", ONE).text.startswith("Error: Python is not offered")


def test_the_description_tells_the_limits_in_force(place):
    (place["workspace"] / ".env").write_text("KEY=1")
    (place["workspace"] / ".git").mkdir()
    settings = {"allow_hosts": ["example.org"], "packages": ["polars"], "memory": "512m"}
    python = described(place, timeout=12, **settings)["python"]
    for fact in (
        "12 s",
        'only ["example.org"]',
        'empty: [".env"]',
        'Read-only: [".git"',
        "polars",
        "scikit-learn",
        "512 MiB",
        "grep(pattern",
    ):
        assert fact in python
    assert "There is no network" in described(place, tool_mode="bash-only")["bash"]


def test_the_description_says_when_there_is_no_sandbox_and_no_python(place, tmp_path, monkeypatch):
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/python").symlink_to("/bin/false")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    tools = described(place, backend="local")
    assert "python" not in tools
    assert "NOT a sandbox" in tools["bash"] and "Python is not offered" in tools["bash"]


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("perl", {}, "no tool 'perl'"),
        ("python", "{", "not valid JSON"),
        ("python", "[]", "JSON object"),
        ("python", {}, "needs cells"),
        ("python", {"program": "1"}, "no argument 'program'. It takes: cells,"),
        ("python", ONE | {"code": "2"}, "cells is given twice"),
        ("python", ONE | {"env": {}}, "no argument 'env'"),
        ("python", {"cells": 1}, "cells:"),
        ("python", ONE | {"session": "a/b"}, "session:"),
        ("python", ONE | {"session": "~other"}, "another client's"),
        ("python", ONE | {"cwd": "absent"}, "absent"),
        ("notebook", {"action": ["edit"], "notebook_path": "a"}, "edit, insert, delete, move"),
        ("notebook_read", {"notebook_path": "absent.ipynb"}, "absent.ipynb"),
        ("notebook_read", {"notebook_path": ""}, "notebook_path:"),
        ("artifact_read", {"id": "artifact://absent"}, "absent"),
        ("session", {"action": "checkpoint"}, "name:"),
        ("session", {"action": "close"}, "no session"),
    ],
)
def test_a_models_mistake_is_a_result_that_names_the_cause(place, name, arguments, cause):
    with Sandbox(**place) as box:
        result = box.tools.call(name, arguments)
    assert result.is_error and result.text.startswith("Error: ") and cause in result.text


@pytest.mark.parametrize(
    ("name", "arguments", "meant"),
    [
        ("python", {"code": "1"}, ONE),
        ("python", {"code": "1", "description": "Count", "cells": None}, ONE),
        ("python", {"cells": "1"}, ONE),
        ("python", {"cells": ["1"]}, ONE),
        ("python", {"cells": {"code": "1"}}, ONE),
        ("python", {"cells": [{"source": "1"}]}, ONE),
        ("python", {"cells": '[{"code": "1"}]'}, ONE),
        ("python", {"cells": "[1, 2]"}, {"cells": [{"code": "[1, 2]"}]}),
        ("python", {"code": '["a"]'}, {"cells": [{"code": '["a"]'}]}),
        ("bash", {"cmd": "ls", "workdir": "a"}, {"command": "ls", "cwd": "a"}),
        ("bash", {"command": ["echo", "a b"]}, {"command": "echo 'a b'"}),
        ("notebook_read", {"path": "a", "index": 1}, {"path": "a", "cell_index": 1}),
        ("artifact_read", {"uri": "a", "query": "b"}, {"id": "a", "search": "b"}),
    ],
)
def test_an_obvious_spelling_is_understood(name, arguments, meant):
    assert TOOLS[name].parse(arguments)[1] == meant


def test_artifact_read_shows_an_image_and_only_names_other_binary_data(box):
    saved = box.run("""
import numpy, os, PIL.Image
noise = numpy.random.default_rng(1).integers(0, 256, (800, 800), "uint8")
path = lambda name: os.path.join(os.environ["ARTIFACTS"], name)
PIL.Image.fromarray(noise[:50]).save(path("misnamed.txt"), "png")
PIL.Image.fromarray(noise).save(path("large.png"))
noise.tofile(path("raw"))""")
    read = {a.name: box.tools.call("artifact_read", {"id": a.id}) for a in saved.artifacts}
    [image] = read["misnamed.txt"].images
    assert image.mime == "image/png" and image.data.endswith(b"IEND\xaeB`\x82")
    assert not read["large.png"].images and "Display a smaller copy" in read["large.png"].text
    assert read["raw"].text == "[640000 bytes of binary data (application/octet-stream)]\n"


def test_the_definitions_stay_under_2000_tokens_in_a_crowded_workspace(place):
    for number in range(30):
        (folder := place["workspace"] / f"service-{number}").mkdir()
        (folder / ".env").write_text("KEY=1")
        (folder / ".git").mkdir()
    with Sandbox(**place) as box:
        sent = json.dumps(box.tools.definitions(), separators=(",", ":"))
    # One for each word, short number, and run of up to three marks.
    assert len(re.findall(r"[A-Za-z]{1,10}|\d{1,3}|[^A-Za-z\d ]{1,3}", sent)) < 2000


def test_the_tools_share_the_sandboxs_session_and_take_null_for_absent(box):
    box.run("x = 5")
    nulls = dict.fromkeys(("timeout", "cwd", "reset", "session"))
    assert box.tools.call("python", {"cells": [{"code": "x"}]} | nulls).response.value == "5"
    assert box.tools.call("bash", {"command": "true"}).text == "(no output)"


@pytest.mark.anyio
async def test_the_session_tool_checkpoints_restores_forks_and_closes(shared):
    async with AsyncSandbox(**shared) as box:

        async def session(action, **arguments):
            result = await box.tools.call("session", {"action": action, **arguments})
            assert not result.is_error, result.text
            return result.text

        await box.run("x = 1")
        await session("checkpoint", name="clean")
        await box.run("x = 2")
        await session("restore", name="clean")
        await session("fork", name="tool-twin")
        assert (await box.session("tool-twin").run("x")).value == "1"
        assert re.search(r"\(your own\): idle.*checkpoints: clean", await session("list"))
        own = re.search(r"(\S+) \(your own\)", await session("list"))[1]
        assert "is idle" in await session("interrupt", session=own)
        await session("close", session="tool-twin")
        assert "tool-twin" not in await session("list")


def test_the_documented_function_call_runs(shared, monkeypatch, capsys):
    for name, path in shared.items():
        monkeypatch.setenv(f"CELLBLOCK_{name.upper()}", str(path))
    exec(examples("mcp.md", "python"), {})
    assert capsys.readouterr().out.strip() == "42"


def test_the_documented_configuration_is_what_is_printed(monkeypatch):
    monkeypatch.setattr("os.environ", {"PATH": "/usr/local/bin:/usr/bin:/bin"})
    monkeypatch.setattr("sys.executable", "/home/you/.venvs/cellblock/bin/python")
    settings = Settings.load(home="/home/you/.cellblock", workspace="/home/you/project")
    assert json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1]) == client_config(settings)

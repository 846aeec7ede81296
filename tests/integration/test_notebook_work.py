"""Working in a notebook, and exporting a session, through each front door."""

import base64
import json
import secrets

import mcp
import nbformat
import pytest
from nbformat import v4

from cellblock import Cell, Sandbox
from cellblock.errors import Conflict, InvalidRequest, NotFound
from cellblock.frontends.mcp import client_config
from cellblock.settings import Settings
from commands import Command
from serving import TOKEN, serving

PLOT = "import matplotlib.pyplot as plt; plt.bar([1, 2], [5, 8]);"
COUNT_RUNS = "print('ran', file=open('runs', 'a')); hours = 7"


@pytest.fixture(scope="module")
def server(shared):
    with serving(shared) as server:
        yield server


@pytest.fixture(params=["in process", "over HTTP"])
def sdk(request, box):
    if request.param == "in process":
        yield box
        return
    with Sandbox.connect(request.getfixturevalue("server").url, token=TOKEN) as remote:
        yield remote


@pytest.fixture
def path(shared):
    """Where a notebook can go, in a folder of its own. Its own session ends with the test."""
    (folder := shared["workspace"] / secrets.token_hex(4)).mkdir()
    yield folder / "a.ipynb"
    with Sandbox(**shared) as box:
        for info in box.sessions():
            if info.cwd == folder.name:
                box.session(info.name, cwd=info.cwd).close()


def relative(path):
    return f"{path.parent.name}/{path.name}"


def write(path, *sources, **metadata):
    cells = [v4.new_code_cell(source) for source in sources]
    for cell in cells:
        if cell.source.endswith("# parameters"):
            cell.metadata.tags = ["parameters"]
    nbformat.write(v4.new_notebook(cells=cells, metadata=metadata), path)
    return relative(path)


def saved(path):
    nbformat.validate(notebook := nbformat.reader.reads(path.read_text()))
    return notebook.cells


def codes(answer):
    return [notice.code for notice in answer.notices]


@pytest.mark.anyio
async def test_an_agent_builds_runs_fixes_and_reorders_a_notebook_through_mcp(shared, path):
    config = client_config(Settings.load(**shared))["mcpServers"]["cellblock"]
    async with mcp.Client(mcp.StdioServerParameters(**config)) as client:

        async def use(tool, **arguments):
            result = await client.call_tool(tool, {"notebook_path": relative(path), **arguments})
            text, *images = result.content
            return text.text, [base64.b64decode(image.data)[:4] for image in images]

        await use("notebook", action="create")
        for source in (COUNT_RUNS, PLOT, "hour * 3", "print('the end')"):
            await use("notebook", action="insert", content=source)
        text, images = await use("notebook_run")
        assert images == [b"\x89PNG"] and text.count("name 'hour' is not defined") == 1
        assert "from_index=2" in text

        await use("notebook", action="edit", cell_index=2, content="hours * 3")
        assert "stale" in (await use("notebook_read", cell_index=2))[0]
        text, images = await use("notebook_run", from_index=2)
        assert "\n21\n" in text and "the end" in text and not images
        assert (path.parent / "runs").read_text() == "ran\n"

        await use("notebook", action="move", cell_index=1, to_index=3)
        assert (await use("notebook_read", cell_index=3))[1] == [b"\x89PNG"]
        assert [cell.execution_count for cell in saved(path)] == [1, 4, 5, 2]
        assert PLOT in (await use("notebook", action="delete", cell_index=3))[0]

        await client.call_tool("python", {"cells": [{"code": "6 * 7"}]})
        path = path.with_name("session.ipynb")
        await use("session", action="export")
        assert (await use("notebook_read", cell_index=0))[0].endswith("6 * 7\n--- output\n42")


def test_some_cells_go_on_with_kept_variables_and_a_whole_run_starts_afresh(sdk, path):
    name = write(path, "total = globals().get('total', 0) + 1", "print(total)", PLOT)
    alone = sdk.notebooks.run(name, cell_index=1)
    assert alone.error.name == "NameError" and "earlier_cells_not_run" in codes(alone)
    assert len(sdk.notebooks.run(name, keep=True).images) == 1
    again = sdk.notebooks.run(name, to_index=1)
    assert (again.cells_run, again.notices) == (2, []) and again.text.endswith("\n2")
    assert sdk.session(again.session, cwd=path.parent.name).run("total").value == "2"
    assert sdk.notebooks.run(name, keep=True).ok and saved(path)[1].outputs[0].text == "1\n"
    assert len(sdk.notebooks.read(name, cell_index=2).images) == 1


def test_a_row_of_notebooks_evicts_each_other_and_not_the_caller_s_session(shared, path):
    with Sandbox(**shared, max_sessions=2) as box:
        box.run("x = 1")
        for name in "abc":
            assert box.notebooks.run(write(path.with_stem(name), "1"), keep=True).ok
        assert box.run("x").value == "1"


def test_old_outputs_never_pass_for_a_run_s_own(box, path):
    name = write(path, "print(1)", "print(2)", "print(3)")
    box.notebooks.run(name)
    box.notebooks.edit(name, cell_index=0, content="")
    box.notebooks.edit(name, cell_index=1, content="import os; print(4, flush=True); os._exit(1)")
    box.notebooks.run(name, output=path.with_name("b.ipynb"))
    assert [len(cell.outputs) for cell in saved(path.with_name("b.ipynb"))] == [0, 1, 0]
    assert box.notebooks.run(name).status == "died"
    cells = box.notebooks.read(name, count=3).cells
    assert [(cell.output, cell.stale) for cell in cells] == [("", False), ("4", False), ("3", True)]


def test_an_r_notebook_is_refused_and_untouched(box, path):
    name = write(path, "print(3^4)", language_info={"name": "R"})
    before = path.read_bytes()
    with pytest.raises(InvalidRequest, match="a notebook in R"):
        box.notebooks.run(name)
    assert path.read_bytes() == before and ", in R" in box.notebooks.read(name).text


def test_a_run_keeps_colab_s_layout(box, path):
    write(path, "print(1)", "{'é': [2]}")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    assert box.notebooks.run(path).ok
    assert path.read_text().replace("\\u00e9", "é") == json.dumps(
        json.loads(path.read_text()), indent=2, ensure_ascii=False
    )


def test_the_command_line_passes_parameters_and_runs_from_a_cell(shared, path):
    name = write(path, "n, flag, city = 1, True, '' # parameters", COUNT_RUNS, "n, flag, city, x")
    cellblock, given = Command(shared), ("-p", "n=2", "-p", "flag=False", "-p", "city=Köln")
    status, _, err = cellblock("notebook", "run", name, "--keep", *given)
    assert status == 1 and err.endswith("run with --from 3.\n")
    cellblock("notebook", "edit", name, "--index", "3", "--content", "n, flag, city, hours")
    status, out, _ = cellblock("notebook", "run", name, "--from", "3")
    assert status == 0 and out.startswith("Ran 1 of 1") and "(2, False, 'Köln', 7)" in out
    assert (path.parent / "runs").read_text() == "ran\n"


def test_an_export_has_what_ran_with_its_outputs_and_runs_again(sdk, path):
    with sdk.session(cwd=path.parent.name) as session:
        with pytest.raises(NotFound):
            session.export(relative(path))
        session.run("forgotten = 1")
        session.run([Cell("x = 6; print(x)", "Set up"), "1 / 0", "never_ran"], reset=True)
        session.bash("echo hello")
        session.run([PLOT, "x * 7"])
        assert session.export(relative(path)).total_cells == 5
        with pytest.raises(Conflict, match="already exists"):
            session.export(relative(path))
        session.export(relative(path), overwrite=True)
    printed, failed, bash, plot, value = saved(path)
    assert (printed.outputs[0].text, printed.metadata.title) == ("6\n", "Set up")
    assert failed.outputs[0].ename == "ZeroDivisionError"
    assert (bash.source, bash.outputs[0].text) == ("%%bash\necho hello", "hello\n")
    assert "image/png" in plot.outputs[0].data and value.outputs[0].data["text/plain"] == "42"
    assert sdk.notebooks.run(relative(path)).text.endswith("\n42")


def test_an_export_follows_a_named_session_through_processes_forks_and_losses(shared, box, path):
    cellblock, name, cwd = Command(shared), secrets.token_hex(4), path.parent.name
    transcripts = {*(shared["home"] / "transcripts").glob("*.jsonl")}
    cellblock("run", "--session", name, "--cwd", cwd, "x = 1")
    with box.session(name, cwd=cwd) as session:
        session.checkpoint("one")
        session.run("x = 2")
        session.restore("one")
        with session.fork(f"{name}-fork") as fork:
            session.run("only_in_the_origin = 1")
            fork.run("import os; os._exit(1)")
            fork.run("y = 3")
            assert cellblock("session", "export", fork.name, relative(path))[0] == 0
    first, undone, restored, killed, lost, last = saved(path)
    assert [cell.source for cell in (first, undone, last)] == ["x = 1", "x = 2", "y = 3"]
    assert "checkpoint one" in restored.source and "died" in lost.source
    assert killed.metadata.tags == ["skip-execution"]
    assert {*(shared["home"] / "transcripts").glob("*.jsonl")} <= transcripts

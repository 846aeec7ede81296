"""Running notebooks in the sandbox, beside nbclient on the host."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import v4

from cellblock.errors import Refused
from waiting import eventually

SAME_AS_NBCLIENT = [
    *("Check History in Memory", "Clear Output", "Empty Cell", "Error", "Factorials", "HelloWorld"),
    *("Inline Image", "Other Comms", "SVG", "Skip Exceptions", "Skip Exceptions with Cell Tags"),
    *("Skip Execution with Cell Tag", "Sleep1s", "Unicode", "UnicodePy3", "update-display-id"),
]


@pytest.fixture
def folder(shared, tmp_path):
    (path := shared["workspace"] / tmp_path.name).mkdir()
    return path


@pytest.fixture
def samples(test_data):
    return test_data / "notebooks/nbclient"


def write(path, *sources):
    nbformat.write(v4.new_notebook(cells=[v4.new_code_cell(source) for source in sources]), path)
    return path


def outputs(notebook):
    """Each cell's count and outputs, without what differs from one run to the next."""
    cells = []
    for cell in notebook.cells:
        merged = []
        for output in map(dict, cell.get("outputs", ())):
            output.pop("traceback", None)
            if "DeprecationWarning" in output.get("text", ""):
                continue  # The sandbox's Python may be newer than the host's.
            if merged and "name" in output and merged[-1].get("name") == output["name"]:
                merged[-1]["text"] += output["text"]
            else:
                merged.append(output)
        text = re.sub(
            r"0x[0-9a-f]+|\d{4}-\d\d-\d\dT[\d:.]+", "", json.dumps(merged, sort_keys=True)
        )
        cells.append((cell.get("execution_count"), text))
    return cells


def saved(path):
    nbformat.validate(notebook := nbformat.reader.reads(path.read_text()))
    return notebook


@pytest.mark.parametrize("name", SAME_AS_NBCLIENT)
def test_outputs_are_the_same_as_nbclient_s(box, samples, folder, name):
    shutil.copyfile(samples / "python.png", folder / "python.png")
    expected = nbformat.read(samples / f"{name}.ipynb", 4)
    for cell in expected.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    nbformat.write(expected, folder / "a.ipynb")
    try:
        NotebookClient(expected, kernel_name="python3").execute(cwd=folder)
        succeeded = True
    except CellExecutionError:
        succeeded = False

    assert box.notebooks.run(folder / "a.ipynb").ok == succeeded
    assert outputs(saved(folder / "a.ipynb")) == outputs(expected)


@pytest.mark.parametrize(
    ("name", "status"), [("Autokill", "died"), ("Interrupt", "timeout"), ("Disable Stdin", "error")]
)
def test_notebooks_that_fail_on_purpose_say_how(box, samples, folder, name, status):
    ran = box.notebooks.run(
        shutil.copyfile(samples / f"{name}.ipynb", folder / "a.ipynb"), timeout=1
    )
    assert (ran.status, ran.cells_run) == (status, 1)


def test_two_notebooks_run_at_the_same_time(box, samples, folder):
    def run(name):
        path = shutil.copyfile(samples / f"Parallel Execute {name}.ipynb", folder / f"{name}.ipynb")
        return box.notebooks.run(path, env={"NBEXECUTE_TEST_PARALLEL_TMPDIR": "."}).status

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, "AB")) == ["ok", "ok"]


def test_stored_outputs_are_the_kernel_s_own(box, folder):
    path = write(folder / "a.ipynb", "print('\\x1b[31mred\\r' + 'x' * 100_000)", "!exit 3", "%pwd")
    assert box.notebooks.run(path).ok
    cells = saved(path).cells
    assert cells[0].outputs[0].text == "\x1b[31mred\r" + "x" * 100_000 + "\n"
    assert cells[2].outputs[0].data["text/plain"] == repr(f"/workspace/{folder.name}")


def test_a_huge_output_points_to_an_artifact(box, folder):
    path = write(folder / "a.ipynb", "for n in range(20_000): print('x' * 999)", "1")
    (artifact,) = box.notebooks.run(path).artifacts
    assert artifact.size == 20_000_000 and path.stat().st_size < 100_000
    assert f"artifact://{artifact.id}" in saved(path).cells[0].outputs[1].text


def test_a_failure_keeps_the_outputs_so_far_and_another_path_spares_the_original(box, folder):
    path = write(folder / "a.ipynb", "print(1)", "print(2); 1 / 0", "print(3)")
    before = path.read_bytes()
    ran = box.notebooks.run(path, output=folder / "b.ipynb")
    assert (ran.status, ran.error.cell, ran.error.name) == ("error", 1, "ZeroDivisionError")
    assert ran.path == f"{folder.name}/b.ipynb" and path.read_bytes() == before
    assert [len(cell.outputs) for cell in saved(folder / "b.ipynb").cells] == [1, 2, 0]


def test_the_timeout_is_for_each_cell_and_a_named_session_keeps_the_variables(box, folder):
    path = write(folder / "a.ipynb", *["import time; time.sleep(0.5); x = 1"] * 5)
    with box.session("notebook") as session:
        assert box.notebooks.run(path, timeout=2, session=session.name).ok
        assert session.run("x").value == "1"


def test_an_edit_made_during_the_run_is_kept_and_so_are_the_outputs(box, folder):
    waiting = "!touch began; until [ -e go ]; do sleep 0.01; done; echo waited"
    path = write(folder / "a.ipynb", waiting, "'stale'")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(box.notebooks.run, path)
        eventually((folder / "began").exists)
        box.notebooks.edit(path, "edit", cell_index=1, content="'edited'")
        box.notebooks.edit(path, "insert", cell_index=0, content="'inserted'")
        (folder / "go").touch()
    assert "edited while it ran" in running.result().text
    cells = [(cell.source, len(cell.outputs)) for cell in saved(path).cells]
    assert cells == [("'inserted'", 0), (waiting, 1), ("'edited'", 0)]


def test_nothing_runs_if_the_outputs_could_not_be_saved(box, folder):
    path = write(folder / "a.ipynb", "open('ran', 'w')")
    with pytest.raises(Refused):
        box.notebooks.run(path, output=".git/a.ipynb")
    assert not (folder / "ran").exists()


def test_a_notebook_goes_on_past_an_error_that_a_magic_swallows(box, folder):
    plot = "%matplotlib inline\nimport matplotlib.pyplot as plt; plt.plot([1]);"
    path = write(folder / "a.ipynb", "%%capture\n1 / 0", plot)
    assert box.notebooks.run(path).ok
    failed, plotted = (cell.outputs[0] for cell in saved(path).cells)
    assert failed.ename == "ZeroDivisionError" and "image/png" in plotted.data

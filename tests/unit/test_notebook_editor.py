import base64
import fcntl
import json
import os
import random
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import nbformat
import pytest
from nbformat import v4

from cellblock.errors import Conflict, InvalidRequest, NotFound, Refused, TooLarge
from cellblock.models.files import FileRef
from cellblock.models.notebooks import NotebookCreate, NotebookEdit, NotebookRead
from cellblock.notebook.editor import NotebookEditor
from cellblock.notebook.layout import MAX_NESTING
from cellblock.notebook.store import MAX_NOTEBOOK_BYTES
from cellblock.settings import Settings
from cellblock.workspace import Workspace

DATA = os.environ.get("CELLBLOCK_TEST_DATA")
SAMPLES = sorted(Path(DATA, "notebooks").rglob("*.ipynb")) if DATA else []

CHILD = """
import sys
from cellblock.models.notebooks import NotebookEdit
from cellblock.notebook.editor import NotebookEditor
from cellblock.settings import Settings
from cellblock.workspace import Workspace
settings = Settings(workspace=".", home="../home")
editor = NotebookEditor(Workspace(settings), settings)
def insert(content):
    editor.edit(NotebookEdit(path="a.ipynb", action="insert", cell_index=0, content=content))
"""


@pytest.fixture
def file(tmp_path):
    outputs = [
        v4.new_output("stream", text="1\n"),
        v4.new_output("display_data", {"text/plain": "é"}),
    ]
    cells = [
        v4.new_markdown_cell("# Título\nText", id="title"),
        v4.new_code_cell("print(1)", id="code", execution_count=3, outputs=outputs),
    ]
    cells[1].metadata.update(tags=["keep"], ratio=0.1)
    (tmp_path / "work").mkdir()
    nbformat.write(v4.new_notebook(cells=cells), tmp_path / "work/a.ipynb")
    return tmp_path / "work/a.ipynb"


@pytest.fixture
def editor(file):
    settings = Settings(workspace=file.parent, home=file.parent.parent / "home")
    return NotebookEditor(Workspace(settings), settings)


def edit(editor, action, index=None, content=None, path="a.ipynb", **more):
    return editor.edit(
        NotebookEdit(path=path, action=action, cell_index=index, content=content, **more)
    )


def read(editor, **fields):
    return editor.read(NotebookRead(path="a.ipynb", **fields))


def is_valid(data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nbformat.validator.isvalid(json.loads(data))


def set_cells(file, cells):
    file.write_text(
        json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})
    )


def edited(text, source):
    """The fixture's text, once its code cell has this source."""
    return re.sub(r'("execution_count": ?)3', r"\1null", text.replace("print(1)", source))


def test_an_edit_changes_the_source_and_the_count_and_no_other_byte(editor, file):
    before = file.read_text()
    done = edit(editor, "edit", 1, "x = 2")
    assert file.read_text() == edited(before, "x = 2")
    assert done.text == "Replaced cell 1 (code). Notebook now has 2 cells."
    assert (done.cell_id, done.cell_source, done.revision) == (
        "code",
        "x = 2",
        read(editor).revision,
    )


@pytest.mark.parametrize("cell_type", [None, "code", "markdown", "raw"])
def test_an_inserted_cell_is_as_jupyter_would_save_it(editor, file, cell_type):
    done = edit(editor, "insert", 2, "a\nb", cell_type=cell_type)
    assert (
        done.text == f"Inserted {cell_type or 'code'} cell at position 2. Notebook now has 3 cells."
    )
    notebook = nbformat.read(file, 4)
    assert (notebook.cells[2].id, notebook.cells[2].source) == (done.cell_id, "a\nb")
    assert is_valid(file.read_bytes())
    assert file.read_text() == nbformat.writes(notebook) + "\n"


def test_delete_returns_the_source(editor):
    done = edit(editor, "delete", cell_id="title")
    assert done.text == (
        "Deleted cell 0 (markdown). Notebook now has 1 cells.\nIts source was:\n# Título\nText"
    )
    assert done.cell_source == "# Título\nText"
    edit(editor, "edit", 0, long := "€" * 100_000)
    done = edit(editor, "delete", 0, max_output_bytes=2000)
    assert done.cell_source == long and len(done.text.encode()) <= 2000


def test_insert_with_no_position_appends(editor):
    assert edit(editor, "insert", content="last").cell_index == 2


def test_move_takes_a_cell_with_its_bytes_to_its_new_index(editor, file):
    edit(editor, "insert", content="last")
    before, cells = file.read_bytes(), json.loads(file.read_bytes())["cells"]
    done = edit(editor, "move", cell_id="title", to_index=2)
    assert done.text == "Moved markdown cell to position 2. Notebook now has 3 cells."
    assert json.loads(file.read_bytes())["cells"] == [cells[1], cells[2], cells[0]]
    edit(editor, "move", 2, to_index=0)
    assert file.read_bytes() == before


def test_clear_outputs_takes_one_cell_or_all(editor, file):
    notebook = nbformat.read(file, 4)
    notebook.cells += [notebook.cells[1] | {"id": name} for name in ("b", "c")]
    file.write_text(json.dumps(notebook))
    edit(editor, "clear_outputs", cell_id="b")
    assert [cell.execution_count for cell in read(editor).cells] == [None, 3, None, 3]
    assert edit(editor, "clear_outputs").text.startswith("Cleared the outputs of 2 cells.")
    assert [cell.output for cell in read(editor, count=4).cells] == [""] * 4
    assert is_valid(file.read_bytes())


@pytest.mark.parametrize("content", [None, "Sales rose."])
@pytest.mark.parametrize(("index", "cell_type"), [(1, "markdown"), (1, "raw"), (0, "code")])
def test_an_edit_changes_the_type_and_keeps_the_id_and_metadata(
    editor, file, index, cell_type, content
):
    old = nbformat.read(file, 4).cells[index]
    assert edit(editor, "edit", index, content, cell_type=cell_type).cell_type == cell_type
    assert is_valid(file.read_bytes())
    notebook = nbformat.read(file, 4)
    new = notebook.cells[index]
    assert (new.cell_type, new.source) == (cell_type, content or old.source)
    assert (new.id, new.metadata) == (old.id, old.metadata)
    assert file.read_text() == nbformat.writes(notebook) + "\n"


def test_outputs_read_as_stale_once_their_source_has_changed(editor):
    edit(editor, "edit", 1, "print(1)")
    assert not read(editor, cell_index=1).cells[0].stale
    edit(editor, "edit", 1, "print(2)")
    whole = read(editor, cell_index=1)
    assert whole.cells[0].stale
    assert whole.text.endswith("--- output (stale: from an earlier source or run)\n1\né")
    assert read(editor).text.endswith("[1] code id=code (stale output): print(2)")


def test_reading_finds_an_image_inside_html_and_names_a_plot_that_it_cannot_show(editor, file):
    png = b"\x89PNG\r\n\x1a\n" + bytes(100)
    html = f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}">'
    svg = {"image/svg+xml": ["<svg>\n", "</svg>"], "text/plain": "<Figure size 640x480>"}
    set_cells(file, [{"outputs": [{"data": {"text/html": [html]}}, {"data": svg}]}])
    view = read(editor, cell_index=0)
    assert [image.data for image in view.images] == [png]
    assert "<Figure size 640x480>\n[image/svg+xml is in the file, but" in view.text


def test_reading_gives_the_images_that_fit_and_names_the_cells_of_the_rest(editor, file):
    png, jpeg = b"\x89PNG\r\n\x1a\n" + bytes(1000), b"\xff\xd8\xff" + bytes(1000)

    def bundle(mime, data):
        return {mime: base64.encodebytes(data).decode().splitlines(keepends=True)}

    plots = [{"data": bundle("image/png", data)} for data in (b"no image", png)]
    pasted = {"cell_type": "markdown", "attachments": {"a.jpg": bundle("image/jpeg", jpeg)}}
    set_cells(file, [{"cell_type": "code", "outputs": plots}, pasted])
    both = read(editor, count=2)
    assert [(i.mime, i.data) for i in both.images] == [("image/png", png), ("image/jpeg", jpeg)]
    assert both.cells[0].output == "[image/png]\n[Image]" and not both.notices
    one = read(editor, count=2, max_media_bytes=1500)
    assert len(one.images) == 1 and one.cells[1].output == "[Image left out]"
    assert [(n.code, n.fields) for n in one.notices] == [("images_left_out", {"cells": [1]})]
    assert not read(editor).images
    with pytest.raises(InvalidRequest, match="attached images"):
        edit(editor, "edit", 1, cell_type="code")


@pytest.mark.parametrize(
    ("content", "stored"),
    [
        ("", []),
        ("a\n", ["a\n"]),
        ("a\r\n\nb", ["a\r\n", "\n", "b"]),
        ("a\f\u2028b", ["a\f\u2028b"]),
    ],
)
def test_source_is_split_at_newlines_alone(editor, file, content, stored):
    edit(editor, "edit", 0, content)
    assert json.loads(file.read_bytes())["cells"][0]["source"] == stored


def test_insert_by_id_goes_after_that_cell(editor):
    assert edit(editor, "insert", content="", cell_id="title").cell_index == 1


def test_an_id_that_two_cells_share_needs_an_index(editor, file):
    file.write_text(file.read_text().replace('"id": "title"', '"id": "code"'))
    with pytest.raises(Conflict, match="both have the id"):
        edit(editor, "delete", cell_id="code")
    assert edit(editor, "delete", 1, cell_id="code").cell_type == "code"


@pytest.mark.parametrize(
    ("action", "fields", "cause"),
    [
        ("edit", {"index": 2, "content": ""}, "valid range is 0-1"),
        ("delete", {"index": -1}, "valid range is 0-1"),
        ("insert", {"index": 3, "content": ""}, "valid range is 0-2"),
        ("delete", {}, "Give cell_index or cell_id"),
        ("edit", {"index": 0}, "content is required"),
        ("move", {"index": 0}, "to_index is required"),
        ("move", {"index": 0, "to_index": 2}, "valid range is 0-1"),
        ("move", {"index": 0, "to_index": 1, "content": "new"}, "cannot set content"),
        ("delete", {"index": 0, "cell_type": "code"}, "cannot set cell_type"),
        ("clear_outputs", {"content": "new"}, "cannot set content"),
        ("insert", {"content": "", "to_index": 0}, "to_index is for move"),
        ("delete", {"cell_id": "none"}, "no cell with the id"),
        ("delete", {"index": 0, "cell_id": "code"}, "is at index 1, not 0"),
        ("delete", {"index": 0, "if_revision": "0123"}, "has changed since"),
    ],
)
def test_a_bad_request_names_the_path_and_changes_nothing(editor, file, action, fields, cause):
    before = file.read_bytes()
    with pytest.raises(InvalidRequest, match=cause) as error:
        edit(editor, action, **fields)
    assert "a.ipynb" in str(error.value)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "Invalid JSON.*empty"),
        (b"[]", "not an object"),
        (b'{\n "cells": [\n  {\n   "a": 1,\n  }\n ]\n}', "Invalid JSON.*line 5"),
        (b'{\n "a": {\n "cells": []}\n}', "'cells' is missing"),
        (b'{"cells": [], "nbformat": "4"}', "not a number"),
        (b'{"cells": [{},]}', "Invalid JSON.*line 1"),
        (b'{"cells": []} {}', "Invalid JSON"),
        (b'{"cells": [], 1: 2}', "Invalid JSON"),
        ('{"cells": []}'.encode("utf-16"), "not UTF-8"),
        (b"{}", "'cells' is missing"),
        (b'{"cells": {}}', "'cells' is not a list"),
        (b'{"cells": [1]}', "cell 0 is not an object"),
        (b'{"nbformat": 3, "worksheets": []}', "format 3"),
        (b'{"cells": [], "a": %b}' % (b"[" * MAX_NESTING + b"]" * MAX_NESTING), "200 levels"),
        (b'{"cells": ' + b"[" * 1_000_000, "200 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause_and_left_alone(editor, file, data, cause):
    file.write_bytes(data)
    with pytest.raises(InvalidRequest, match=cause) as error:
        edit(editor, "insert", 0, "")
    assert "a.ipynb" in str(error.value)
    assert file.read_bytes() == data


@pytest.mark.parametrize(
    "text",
    [
        '{\n "a": {\n "cells": []},\n "cells": [{"id": "own"}]\n}',
        '{\n "cells": [\n  {"id": "own", "a": {\n  }}\n ]\n}',
        '{\n "cells": [\n  {"id": "own"}, {\n  }\n ]\n}',
        '{\n "cells": [],\n "cells": [\n  {},\n  {"id": "own"\n  }\n ]\n}',
    ],
)
def test_a_misleading_indent_does_not_change_which_cell_is_edited(editor, file, text):
    file.write_text(text)
    expected = json.loads(text)
    expected["cells"].remove(next(cell for cell in expected["cells"] if cell.get("id") == "own"))
    edit(editor, "delete", cell_id="own")
    assert json.loads(file.read_bytes()) == expected


def test_long_cells_keep_their_bytes_wherever_their_braces_fall(editor, file):
    cells = [{"source": "}" + "\u00e9" + "x" * length} for length in range(4070, 4110)]
    before = json.dumps({"cells": cells}, indent=1)
    file.write_text(before)
    edit(editor, "insert", 0, "")
    edit(editor, "delete", 0)
    assert file.read_text() == before


def test_nesting_at_the_limit_is_kept(editor, file):
    nested = "[" * (MAX_NESTING - 1) + "]" * (MAX_NESTING - 1)
    file.write_text(f'{{"cells": [], "a": {nested}}}')
    edit(editor, "insert", 0, "")
    assert json.loads(file.read_bytes())["a"] == json.loads(nested)


def test_what_cannot_be_edited_is_refused(editor, file):
    root = file.parent
    os.mkfifo(root / "fifo")
    (root / "folder").mkdir()
    (root / "link").symlink_to("../b.ipynb")
    with (root / "huge").open("wb") as huge:
        huge.truncate(MAX_NOTEBOOK_BYTES + 1)
    file.chmod(0o444)
    for path, kind, cause in [
        ("none.ipynb", NotFound, "No such file"),
        ("fifo", Refused, "not a regular file"),
        ("folder", InvalidRequest, "is a folder"),
        ("link", Refused, "outside the workspace"),
        ("huge", TooLarge, "128 MiB"),
        ("a.ipynb", Refused, "read-only file"),
        (".git/a.ipynb", Refused, "read-only in this workspace"),
    ]:
        with pytest.raises(kind, match=cause):
            edit(editor, "delete", 0, path=path)


AWKWARD = '"ratio": [NaN, -Infinity, 0.10000000000000000001, 1E400, -0, %s, "\\ud800"]' % (
    "9" * 5000
)


LAYOUTS = {
    "Jupyter, VS Code and Databricks": {"indent": 1, "ensure_ascii": False},
    "Colab": {"indent": 2, "ensure_ascii": False},
    "Kaggle": {"separators": (",", ":"), "ensure_ascii": False},
    "json.dump": {},
    "tabs": {"indent": "\t"},
    "no indent": {"indent": 0},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_an_edit_touches_one_cell_whatever_saved_the_file(editor, file, layout, bom, newline):
    notebook = dict(reversed(json.loads(file.read_bytes()).items()))
    notebook["cells"][0]["source"] = "one\nstring"
    text = bom + json.dumps(notebook, **layout).replace("\n", newline)
    text = re.sub('"ratio": ?0.1', lambda _: AWKWARD, text)
    file.write_bytes(text.encode())
    assert read(editor, cell_index=0).cells[0].source == "one\nstring"
    edit(editor, "edit", 1, "x")
    assert file.read_bytes() == edited(text, "x").encode()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_random_edits_match_a_list_of_sources_in_the_file_s_own_layout(editor, file, layout):
    layout = layout | {"ensure_ascii": False}
    file.write_text(json.dumps(json.loads(file.read_bytes()), **layout))
    pick, sources = random.Random(str(layout)), ["# Título\nText", "print(1)"]
    for _ in range(60):
        action = pick.choice(["edit", "insert", "delete", "move"]) if sources else "insert"
        index = pick.randrange(len(sources) + (action == "insert"))
        content = "".join(pick.choices('a\n\r"\\]},\x00\x7f€😀\u2028', k=pick.randrange(12)))
        if action == "move":
            to_index = pick.randrange(len(sources))
            edit(editor, action, index, to_index=to_index)
            sources.insert(to_index, sources.pop(index))
        elif action == "delete":
            assert edit(editor, action, index).cell_source == sources.pop(index)
        else:
            edit(editor, action, index, content, cell_type=pick.choice([None, "code", "raw"]))
            sources[index : index + (action == "edit")] = [content]
        data = file.read_bytes()
        assert ["".join(cell["source"]) for cell in json.loads(data)["cells"]] == sources
        assert data == json.dumps(json.loads(data), **layout).encode()


def test_colab_s_cells_are_found_by_the_ids_in_their_metadata(editor, file):
    set_cells(file, [{"cell_type": "code", "metadata": {"id": name}} for name in ("a-1", "b_2")])
    assert [cell.id for cell in read(editor).cells] == ["a-1", "b_2"]
    assert edit(editor, "edit", cell_id="b_2", content="x").cell_index == 1


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_insert_then_delete_gives_a_sample_back(editor, file, sample):
    before = sample.read_bytes()
    file.write_bytes(before)
    if json.loads(before).get("nbformat") != 4:
        with pytest.raises(InvalidRequest, match="only 4 is supported"):
            edit(editor, "insert", 0, "")
        assert file.read_bytes() == before
        return
    for index in range(len(json.loads(before)["cells"]) + 1):
        edit(editor, "insert", index, "x = 1\n", cell_type=("code", "markdown", "raw")[index % 3])
        assert is_valid(file.read_bytes()) == is_valid(before)
        assert read(editor, cell_index=0, count=1000).cells
        edit(editor, "delete", index)
        assert file.read_bytes() == before


def test_twenty_processes_inserting_at_once_lose_no_cell(file):
    code = CHILD + (
        "import os\n"
        "gate, opener = os.pipe()\n"
        "for worker in range(20):\n"
        "    if not os.fork():\n"
        "        os.close(opener); os.read(gate, 1)\n"
        "        for turn in range(5): insert(f'{worker}.{turn}')\n"
        "        os._exit(0)\n"
        "os.close(opener)\n"
        "sys.exit(any([os.wait()[1] for _ in range(20)]))\n"
    )
    subprocess.run([sys.executable, "-c", code], cwd=file.parent, check=True)
    sources = {cell.source for cell in nbformat.read(file, 4).cells[:-2]}
    assert sources == {f"{worker}.{turn}" for worker in range(20) for turn in range(5)}
    assert os.listdir(file.parent) == ["a.ipynb"]


def test_a_process_killed_in_mid_write_leaves_the_old_file_and_no_lock(editor, file):
    code = CHILD + (
        "import resource, signal\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "insert('x' * 1_000_000)\n"
    )
    before = file.read_bytes()
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=file.parent).returncode == -signal.SIGXFSZ
    )
    assert file.read_bytes() == before
    assert edit(editor, "insert", 0, "").total_cells == 3


def test_a_lock_that_code_holds_on_the_notebook_delays_nothing(editor, file):
    with file.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert edit(editor, "delete", 0).total_cells == 1


def test_a_save_by_another_program_during_an_edit_is_kept(editor, file):
    with editor.store.slot(FileRef(path="a.ipynb")) as slot:
        notebook = slot.load()
        file.write_text("theirs")
        with pytest.raises(Conflict, match="Another program"):
            slot.save(notebook)
    assert {path.name: path.read_text() for path in file.parent.iterdir()} == {"a.ipynb": "theirs"}


def test_create_makes_a_valid_notebook_and_replaces_nothing(editor, file):
    created = editor.create(NotebookCreate(path="new/b.ipynb"))
    assert is_valid((file.parent / "new/b.ipynb").read_bytes())
    done = edit(editor, "insert", 0, "", path="b.ipynb", cwd="new", if_revision=created.revision)
    assert (done.path, done.total_cells) == ("new/b.ipynb", 1)
    with pytest.raises(Conflict, match="already exists"):
        editor.create(NotebookCreate(path="a.ipynb"))


def test_read_gives_an_outline_or_whole_cells(editor):
    assert read(editor).text.split("\n")[1:] == [
        "[0] markdown id=title: # Título …",
        "[1] code id=code In[3] (has output): print(1)",
    ]
    whole = read(editor, cell_id="code")
    assert whole.text.endswith("--- [1] code id=code In[3]\nprint(1)\n--- output\n1\né")
    assert [cell.index for cell in read(editor, count=5).cells] == [0, 1]


@pytest.mark.parametrize("outline", [True, False])
def test_pages_are_bounded_and_miss_no_cell(editor, file, outline):
    set_cells(file, [{"cell_type": "raw", "source": f"{n} " + "€" * 150} for n in range(600)])
    seen, start = [], 0
    while start is not None:
        page = read(editor, cell_index=start, count=1000, outline=outline)
        assert len(page.text.encode()) <= 50 << 10
        assert page.next_index is None or f"cell_index={page.next_index}" in page.text
        assert page.next_index is None or page.notices[-1].fields["next_index"] == page.next_index
        seen, start = seen + page.cells, page.next_index
    assert [cell.index for cell in seen] == list(range(600))
    assert all(cell.truncated == outline for cell in seen)


def test_a_huge_output_keeps_both_ends_and_the_whole_source(editor, file):
    output = {"output_type": "error", "traceback": ["\x1b[31mfirst", "x" * 10**6, "last"]}
    set_cells(file, [{"execution_count": 1, "source": "boom()", "outputs": [output]}])
    page = read(editor, cell_index=0)
    assert "boom()\n--- output\nfirst" in page.text and page.text.endswith("last")
    assert page.cells[0].truncated and len(page.text) <= 50 << 10


@pytest.mark.parametrize("junk", [None, 7, "\ud800\x1b[2J", [None], {"a": [1]}, 1e400])
def test_cells_of_any_shape_can_be_read_and_deleted(editor, file, junk):
    bundles = [
        {mime: junk} for mime in ("text/html", "image/png", "application/json", "text/plain")
    ]
    outputs = [junk, {"text": junk}, {"output_type": "error", "traceback": junk, "ename": junk}]
    cell = dict.fromkeys(("cell_type", "id", "source", "outputs", "execution_count"), junk)
    set_cells(file, [cell, {"outputs": outputs + [{"data": bundle} for bundle in bundles]}])
    for page in (read(editor), read(editor, count=2)):
        assert len(json.loads(page.model_dump_json())["cells"]) == 2
        assert "\x1b" not in page.text
    assert json.loads(edit(editor, "delete", 0).model_dump_json())["total_cells"] == 1

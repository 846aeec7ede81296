import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from cellblock.backends.docker.image import image_tag
from cellblock.models.calls import MAX_CODE_CHARS
from cellblock.settings import Settings
from commands import CELLBLOCK, Command


@pytest.fixture
def cellblock(place, tmp_path):
    return Command(place, DOCKER_HOST=f"unix://{tmp_path}/no-docker.sock")


def sources(cellblock):
    cells = json.loads((cellblock.workspace / "a.ipynb").read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells]


def test_help_loads_no_heavy_library():
    words = [sys.executable, "-X", "importtime", "-m", "cellblock", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    heavy = {"pydantic", "httpx", "websockets", "docker", "starlette", "mcp", "prompt_toolkit"}
    assert "typer" in loaded
    assert not loaded & {*heavy, "rich", "asyncio"}
    assert "notebook" in done.stdout


def test_version(cellblock):
    assert cellblock("--version") == (0, f"cellblock {version('cellblock')}\n", "")


@pytest.mark.parametrize(
    ("words", "variables", "status", "message"),
    [
        ("run 1", {}, 125, "Docker is not running"),
        ("run --cwd nowhere 1", {}, 2, "nowhere"),
        ("run -w nowhere 1", {}, 2, "nowhere"),
        ("run 1", {"CELLBLOCK_MEMORY": "lots"}, 2, "Bad setting: memory"),
        ("run --nope", {}, 2, "cellblock run --help"),
        ("run --session ../x 1", {}, 2, "session"),
        ("run", {}, 2, "nothing to run"),
        ("run --file missing.py", {}, 2, "missing.py: No such file"),
        ("run --env A 1", {}, 2, "NAME=VALUE"),
        ("run --bash ls pwd", {}, 2, "one command"),
        ("repl", {}, 2, "needs a terminal"),
        ("session close nobody", {}, 2, "no session 'nobody'"),
        ("session fork nobody twin", {}, 2, "no session 'nobody'"),
        ("run --workspace= 1", {}, 2, "--workspace is empty"),
        ("notebook delete a.ipynb", {}, 2, "--index or --id"),
    ],
)
def test_a_mistake_gets_one_clear_message(cellblock, words, variables, status, message):
    got, out, err = cellblock(*words.split(), **variables)
    assert (got, out) == (status, "")
    assert err.startswith("Error: ")
    assert message in err
    assert len(err.splitlines()) <= 2


@pytest.mark.parametrize(("word", "code"), [("1", "gateway"), ("--nope", "invalid_request")])
def test_with_json_an_error_is_json(cellblock, word, code):
    _, out, err = cellblock("run", word, "--json")
    assert (json.loads(out)["error"]["code"], err) == (code, "")


def test_input_that_is_too_long_or_not_utf8_is_refused(cellblock):
    assert "1,500,000 characters" in cellblock("run", "-", stdin=b"1" * (MAX_CODE_CHARS + 1))[2]
    assert "not UTF-8" in cellblock("run", "-", stdin="1".encode("utf-16"))[2]


def test_an_error_does_not_pass_escape_sequences_on(cellblock):
    assert "Cannot read ab.py" in cellblock("run", "--file", "a\x1b]0;title\x07b.py")[2]


def test_workspace_is_taken_at_any_level(cellblock, tmp_path):
    flag = "--workspace", str(cellblock.workspace)
    for at in range(3):
        words = ["notebook", "create", f"{at}.ipynb"]
        assert cellblock(*words[:at], *flag, *words[at:], cwd=tmp_path)[0] == 0
        assert (cellblock.workspace / f"{at}.ipynb").exists()


def test_notebook_source_is_taken_as_people_save_it(cellblock):
    cellblock("notebook", "create", "a.ipynb")
    insert = "notebook", "insert", "a.ipynb", "--index", "0", "--content", "-"
    said = "Inserted code cell at position 0. Notebook now has 1 cells.\n"
    assert cellblock(*insert, stdin="\ufeffx = 'é'\r\nx\r\n".encode()) == (0, said, "")
    assert sources(cellblock) == ["x = 'é'\nx\n"]
    assert cellblock("notebook", "delete", "a.ipynb", "--index", "0")[1].endswith("x = 'é'\nx\n")


def test_cells_are_appended_moved_retyped_and_read_in_pages(cellblock):
    cellblock("notebook", "create", "a.ipynb")
    for source in ("a" * 30_000, "b" * 30_000):
        cellblock("notebook", "insert", "a.ipynb", "--content", source)
    cellblock("notebook", "move", "a.ipynb", "--index", "1", "--to", "0")
    assert [source[0] for source in sources(cellblock)] == ["b", "a"]
    retyped = cellblock("notebook", "edit", "a.ipynb", "--index", "0", "--type", "raw")
    assert retyped[1].startswith("Replaced cell 0 (raw).")
    assert cellblock("notebook", "clear-outputs", "a.ipynb")[1].startswith("Cleared the outputs")
    page = cellblock("notebook", "read", "a.ipynb", "--count", "2")[1]
    assert page.endswith("b\n[More cells follow. Read on with --index 1 --count 1.]\n")


def test_an_edit_in_a_terminal_is_collapsed_and_literal(cellblock):
    cellblock("notebook", "create", "a.ipynb")
    source = "[bold]x[/] :smile:\x1b]0;title\x07\n2\n3\n4\n5\nsixth\nseventh\n8"
    where = "a.ipynb", "--index", "0"
    _, screen = cellblock.screen(
        "notebook", "insert", *where, "--type", "markdown", "--content", source
    )
    assert screen.startswith("✓ insert a.ipynb, cell 0 (markdown)\n")
    assert all(part in screen for part in ("[bold]x[/] :smile: ", "sixth", "… 2 more lines"))
    assert "seventh" not in screen
    assert "\x1b" not in screen
    assert sources(cellblock) == [source]
    status, screen = cellblock.screen("notebook", "delete", "[b].ipynb", "--index", "0")
    assert status == 2
    assert screen.startswith("╭─ Error ─")
    assert "[b].ipynb" in screen


def test_the_tag_is_printed_without_building(cellblock):
    (cellblock.workspace / "more.txt").write_bytes(b"\xef\xbb\xbfpolars\r\nscipy\r\n")
    tag = image_tag(Settings.load(home=cellblock.home), requirements="polars\nscipy\n")
    printed = cellblock("image", "build", "--requirements", "more.txt", "--print-tag")
    assert printed == (0, f"{tag}\n", "")


@pytest.mark.parametrize("words", ["image build", "gateway stop", "gateway logs"])
def test_under_compose_the_equivalent_is_printed(cellblock, tmp_path, words):
    status, _, err = cellblock(*words.split(), CELLBLOCK_GATEWAY_URL=f"unix://{tmp_path}/d/socket")
    assert status == 2
    assert f"docker compose {words.split()[1]} gateway" in err


def test_the_token_is_made_once(cellblock):
    token = cellblock("token")[1].strip()
    assert len(token) >= 32
    assert json.loads(cellblock("token", "--json")[1]) == {"token": token}


def test_doctor_fails_without_docker_and_says_how_to_fix_it(cellblock):
    status, out, _ = cellblock("doctor")
    assert status == 1
    assert "fail" in out
    assert "Fix: " in out


def test_a_deleted_current_folder_is_named(cellblock):
    words = ["sh", "-c", 'rmdir "$PWD" && exec "$@"', "sh", *CELLBLOCK, "run", "1"]
    done = subprocess.run(words, cwd=cellblock.workspace, env=cellblock.env, capture_output=True)
    assert done.returncode == 2
    assert re.fullmatch(rb"Error: .*folder.*\n", done.stderr)

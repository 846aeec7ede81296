"""The workspace's protections, as code in a real container meets them."""

import json
import os
import shutil

import pytest

from cellblock import CellblockError, Sandbox

FILES = {
    ".env": "SECRET=1",
    ".env.example": "SECRET=",
    ".git/config": "[remote]\nurl = https://me:SECRET@example.org/a.git",
    ".git/hooks/pre-commit": "true",
    ".ssh/id_rsa": "SECRET",
    "app/deep/.env": "SECRET=2",
    "app/.vscode/tasks.json": "{}",
    "app/main.py": "",
    "odd, name: é/.env": "SECRET=3",
    "raw/a.csv": "1",
    "notes.private": "SECRET",
}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save_as_an_editor_does(path, text):
    path.with_name("draft").write_text(text)
    os.replace(path.with_name("draft"), path)


@pytest.fixture(scope="module")
def project(image, tmp_path_factory):
    place = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    data = tmp_path_factory.mktemp("data")
    fill(place["workspace"], FILES)
    fill(data, {"big.csv": "a,b"})
    place |= {"read_only": ["raw"], "hide": ["*.private"], "mounts": [f"{data}:/data/sets"]}
    with Sandbox(**place, preload=[]) as box:
        box.root, box.home = place["workspace"], place["home"]
        yield box
        box.stop_gateway()


def test_hidden_files_read_as_empty(project):
    found = project.bash("grep -r SECRET . ; cat .env .git/config; ls .ssh")
    assert found.stdout == "./.env.example:SECRET=\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "echo x > .env",
        "rm .env",
        "mv .env seen",
        "ln .env seen",
        "echo x > .git/hooks/pre-commit",
        "touch .git/hooks/post-merge",
        "mv .git old",
        "touch app/.vscode/x",
        "mv app elsewhere",
        "mv app/deep app/elsewhere",
        "rm raw/a.csv",
        "umount .env",
        "unshare -Urm true",
        "touch /data/sets/x",
    ],
)
def test_protected_paths_cannot_be_changed_moved_or_uncovered(project, attempt):
    assert not project.bash(attempt).ok
    assert {name: (project.root / name).read_text() for name in FILES} == FILES


def test_the_rest_is_writable_and_data_folders_are_readable(project):
    assert project.bash("cat /data/sets/big.csv > app/copy && mv app/copy copy").ok
    assert (project.root / "copy").read_text() == "a,b"


def test_a_protected_name_that_code_makes_is_reported_once_and_costs_no_state(project):
    [notice] = project.run("x = 1; open('.mcp.json', 'w').close()").notices
    assert ".mcp.json" in notice
    entries = map(json.loads, (project.home / "audit.jsonl").read_text().splitlines())
    assert [e["paths"] for e in entries if e["event"] == "unprotected"] == [[".mcp.json"]]
    result = project.run("x")
    assert (result.value, result.notices) == ("1", [])


@pytest.mark.parametrize(("name", "saves"), [(".env", 1), ("app/deep/.env", 2)])
def test_a_hidden_file_that_an_editor_saves_stays_hidden(project, name, saves):
    project.run("x = 1")
    for _ in range(saves):  # The second may get the first file's inode number back.
        save_as_an_editor_does(project.root / name, FILES[name])
    result = project.run(f"open({name!r}).read()")
    assert (result.value, result.state) == ("''", "lost")


def test_a_secret_that_the_host_adds_at_the_top_is_hidden_from_the_next_call(project):
    project.run("1")
    (project.root / ".netrc").write_text("SECRET")
    assert project.run("open('.netrc').read()").value == "''"


def test_a_secret_that_the_host_adds_while_a_cell_runs_is_reported(project):
    with project.session() as busy:
        events = busy.stream("import time; print('started'); time.sleep(60)", timeout=60)
        next(event for event in events if event.kind == "chunk")
        (project.root / ".pypirc").write_text("SECRET")
        result = project.run("1")
        events.close()
    assert ".pypirc" in "".join(result.notices)


def test_a_folder_that_the_host_replaces_is_protected_again(project):
    project.run("1")
    shutil.rmtree(project.root / ".git")
    fill(project.root, {name: text for name, text in FILES.items() if name.startswith(".git/")})
    assert not project.bash("grep SECRET .git/config || touch .git/hooks/x").ok


def test_a_workspace_that_the_host_replaces_is_the_one_that_code_sees(open_box, place):
    box = open_box(preload=[], read_only=["."])
    assert "Read-only" in box.bash("touch x").text
    place["workspace"].rename(place["workspace"].with_name("old"))
    fill(place["workspace"], {"new": "here"})
    assert box.bash("cat new").stdout == "here"


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("{0}/absent", "not a folder"),
        ("{0}/data:/usr/lib", "under /data or /mnt"),
        ("{0}/data:/data/../etc", "under /data or /mnt"),
        ("{0}", "would expose"),
        ("{0}/home/artifacts", "CELLBLOCK_HOME"),
        ("{0}/workspace/inner", "in the workspace"),
        ("{0}/data:/data/a,{0}/home/..//data:/data/a", "two folders at /data/a"),
    ],
)
def test_an_unsafe_mount_is_refused(place, tmp_path, entry, reason):
    fill(tmp_path, {"data/a": "", "workspace/inner/a": "", "home/artifacts/a": ""})
    with (
        Sandbox(**place, mounts=entry.format(tmp_path)) as box,
        pytest.raises(CellblockError, match=reason),
    ):
        box.run("1")


def test_a_name_that_one_call_makes_costs_no_other_session_its_state(open_box):
    box = open_box()
    maker, bystander = box.session(), box.session()
    bystander.run("x = 1")
    made = maker.stream(["import os; os.mkdir('.vscode')", "print('x' * 2_000_000)", "1"])
    # This reader stalls, so the call stays open while none of its cells is running.
    next(event for event in made if event.kind == "cell" and event.status == "complete")
    for _ in range(100):
        assert bystander.run("x").state == "kept"
    assert list(made)[-1].ok

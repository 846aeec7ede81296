"""The helpers and the search for extension modules, without a kernel."""

import os
import resource
import subprocess
from pathlib import Path

import pytest

from cellblock.injected.prelude import describe_helpers, tools
from cellblock.sessions.modules import MAX_MODULE_BYTES, find_modules
from cellblock.settings import Settings
from cellblock.workspace import Workspace


@pytest.fixture(autouse=True)
def in_the_workspace(place, tmp_path, monkeypatch):
    monkeypatch.chdir(place["workspace"])
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(tools, "status", lambda op, **details: None)


@pytest.fixture
def modules(place):
    return lambda cwd=".": find_modules(place["home"], Workspace(Settings(**place)), cwd)


def test_a_file_saved_on_windows_reads_the_same_and_keeps_its_form():
    tools.write("a.txt", "\ufeffone\r\ntwo\r\n")
    assert tools.read("a.txt") == "one\ntwo\n"
    assert tools.grep("^one$") == ["a.txt:1:one"]
    assert tools.replace("a.txt", "one\ntwo", "1\n2") == 1
    assert tools.replace("a.txt", "^1", "first", regex=True) == 1
    assert Path("a.txt").read_bytes() == "\ufefffirst\r\n2\r\n".encode()


def test_replace_leaves_bytes_that_are_no_text_as_they_were():
    tools.write("a.txt", b"\xe9 old")
    tools.replace("a.txt", "old", r"\1")
    assert Path("a.txt").read_bytes() == b"\xe9 \\1"


def test_find_and_grep_pass_over_tooling_folders_and_binary_files():
    for name in ("a.py", "src/b.py", "src/deep/c.py", ".git/d.py", "node_modules/e.py"):
        tools.write(name, "word")
    tools.write("blob", b"\0word")
    assert tools.find("*.py") == tools.find("**/*.py") == ["a.py", "src/b.py", "src/deep/c.py"]
    assert tools.find("deep/*", "src") == ["src/deep/c.py"]
    assert [line.split(":")[0] for line in tools.grep("word")] == tools.find("*.py")


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: tools.find("*", "missing"), FileNotFoundError),
        (lambda: tools.grep("x", "missing"), FileNotFoundError),
        (lambda: tools.read("a.txt", offset=0), ValueError),
        (lambda: tools.replace("a.txt", "absent", ""), ValueError),
        (lambda: tools.write("a.txt", 5), TypeError),
        (lambda: tools.run("exit 1", check=True), subprocess.CalledProcessError),
        (lambda: tools.run("sleep 100", timeout=0.05), subprocess.TimeoutExpired),
    ],
)
def test_a_helper_that_fails_raises_and_loses_nothing(action, error):
    tools.write("a.txt", "text")
    with pytest.raises(error):
        action()
    assert tools.read("a.txt") == "text"


def test_run_gives_all_of_a_long_output():
    assert tools.run("yes € | head -n 100000", quiet=True).stdout == "€\n" * 100_000


def test_the_description_lists_each_helper_with_its_signature():
    lines = describe_helpers().splitlines()
    names = [line.partition("(")[0] for line in lines]
    assert names == ["run", "read", "write", "find", "grep", "replace", "env", "status"]
    assert lines[2] == "write(path, content): Write a file, and the folders above it."


def test_modules_are_sorted_and_the_projects_replace_the_users(modules, place, tmp_path):
    folders = [tmp_path / "user/.xcsh/agent", place["home"], "app/.xcsh", "app/.cellblock"]
    for rank, folder in enumerate(folders):
        for name in ("d.py", "c.py", "b.py", "a.py", "notes.txt")[rank:]:
            tools.write(Path(folder, "modules", name), str(rank))
    found = [(module.name, module.source) for module in modules("app")]
    assert found == [("a.py", "3"), ("b.py", "2"), ("c.py", "1"), ("d.py", "0")]
    assert [module.source for module in modules()] == ["1", "1", "1", "0"]


@pytest.mark.parametrize(
    "data", ["\ufeffs = 'é'\r\n".encode(), "# coding: latin-1\ns = 'é'\n".encode("latin-1")]
)
def test_a_module_is_decoded_as_python_would(modules, data):
    tools.write(".cellblock/modules/a.py", data)
    assert modules()[0].source.splitlines(keepends=True)[-1] == "s = 'é'\n"


def test_a_module_that_cannot_be_read_is_named_and_the_others_load(modules, tmp_path):
    tools.write(".cellblock/modules/big.py", "#" * (MAX_MODULE_BYTES + 1))
    tools.write(".cellblock/modules/fine.py", "1")
    tools.write(".cellblock/modules/garbled.py", b"\xff\xfe")
    tools.write(tmp_path / "outside.py", "2")
    Path(".cellblock/modules/link.py").symlink_to(tmp_path / "outside.py")
    found = [(module.name, module.source, bool(module.problem)) for module in modules()]
    assert found == [
        ("big.py", "", True),
        ("fine.py", "1", False),
        ("garbled.py", "", True),
        ("link.py", "", True),
    ]


@pytest.mark.parametrize(
    "edit",
    [lambda: tools.write("a.txt", "x" * 9999), lambda: tools.replace("a.txt", "old", "x" * 9999)],
)
def test_a_write_that_does_not_fit_leaves_the_old_content(edit):
    tools.write("a.txt", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: 'a\.txt'"):
            edit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(), tools.read("a.txt")) == (["a.txt"], "old")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_write_keeps_links_and_the_mode(link):
    tools.write("a.sh", "old")
    os.chmod("a.sh", 0o750)
    link("a.sh", "b.sh")
    tools.write("b.sh", "new")
    assert (tools.read("a.sh"), os.stat("a.sh").st_mode & 0o777) == ("new", 0o750)
    assert os.path.samefile("a.sh", "b.sh") and len(os.listdir()) == 2

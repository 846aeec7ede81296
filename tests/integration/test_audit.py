import json
from contextlib import contextmanager

import pytest

from cellblock import CellblockError


@pytest.fixture
def logged(shared, box):
    """Gives the entries made since the test began."""
    path = shared["home"] / "audit.jsonl"
    start = path.stat().st_size if path.exists() else 0
    return lambda: [json.loads(line) for line in path.read_bytes()[start:].splitlines()]


@contextmanager
def unwritable(path):
    path.rename(path.with_name("aside"))
    path.mkdir()  # Permissions would not stop root.
    try:
        yield
    finally:
        path.rmdir()
        path.with_name("aside").rename(path)


def test_a_call_is_recorded_before_it_runs_and_when_it_ends_without_env_values(box, logged):
    session = box.session(env={"API_KEY": "not for the log"})
    code = "import time; print('started'); time.sleep(60)"
    for event in session.stream(code):
        if event.kind == "chunk" and event.text == "started\n":  # The traceback quotes it too.
            assert [entry["event"] for entry in logged()] == ["call"]
            session.interrupt()
    call, result = logged()
    expected = {"code": [code], "env_names": ["API_KEY"], "session": session.name}
    expected |= {"door": "sdk", "backend": "docker", "contained": True, "format": 1}
    assert call == call | expected
    assert (result["request"], result["status"]) == (call["request"], "cancelled")
    assert "not for the log" not in json.dumps(logged())


def test_writes_and_refusals_are_recorded(box, logged):
    box.files.put("audited.txt", "x")
    box.notebooks.create("audited.ipynb")
    with pytest.raises(CellblockError):
        box.files.put("../outside", "x")
    assert [(entry["event"], entry.get("path")) for entry in logged()] == [
        ("file_write", "audited.txt"),
        ("notebook_write", "audited.ipynb"),
        ("refusal", None),
    ]


def test_what_cannot_be_logged_is_not_done(box, shared):
    box.run("x = 1")
    with unwritable(shared["home"] / "audit.jsonl"):
        for attempt in (
            lambda: box.run("x = 2; open('unlogged', 'w')"),
            lambda: box.bash("touch unlogged"),
            lambda: box.files.put("unlogged", "x"),
            lambda: box.notebooks.create("unlogged.ipynb"),
        ):
            with pytest.raises(CellblockError, match="audit log"):
                attempt()
    assert not list(shared["workspace"].glob("*unlogged*"))
    assert box.run("x").value == "1"

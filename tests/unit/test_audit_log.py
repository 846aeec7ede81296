import json
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from cellblock import audit


def entries(home):
    return [
        json.loads(line) for p in home.glob("audit.jsonl*") for line in p.read_text().splitlines()
    ]


def test_whatever_the_code_holds_an_entry_is_one_line_of_ascii(tmp_path):
    code = 'a\n{"event": "forged"}\r\x1b[2J\u2028é'
    audit.AuditLog(tmp_path, "docker", tmp_path).require("call", code=[code])
    [line] = (tmp_path / "audit.jsonl").read_text().splitlines()
    assert line.isascii() and line.isprintable()
    assert json.loads(line)["code"] == [code]


def test_writers_that_race_through_rotations_lose_no_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "ROTATE_BYTES", 20_000)
    log = audit.AuditLog(tmp_path, "docker", "/w")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: log.require("call", number=number), range(800)))
    assert sorted(entry["number"] for entry in entries(tmp_path)) == list(range(800))
    assert (tmp_path / "audit.jsonl.5").exists()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_rotation_drops_the_oldest_file(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "ROTATE_BYTES", 1)
    log = audit.AuditLog(tmp_path, "docker", tmp_path)
    for number in range(41):
        log.require("call", number=number)
    assert len(list(tmp_path.iterdir())) == 1 + audit.OLD_FILES
    assert sorted(entry["number"] for entry in entries(tmp_path)) == list(range(22, 41))


def test_an_entry_that_does_not_fit_leaves_no_half_line(tmp_path):
    script = f"""
import pathlib, resource
from cellblock.audit import AuditLog
log = AuditLog(pathlib.Path({str(tmp_path)!r}), "docker", "/w")
log.require("first")
resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
log.require("second", code="x" * 2000)
"""
    ran = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert "Nothing was done, because the audit log" in ran.stderr
    assert [entry["event"] for entry in entries(tmp_path)] == ["first"]

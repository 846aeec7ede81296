"""A transcript's bounds and format, as its export shows them."""

import os

import nbformat
import pytest

from cellblock.errors import StorageError
from cellblock.kernel.execution import Cleared, Printed, Raised, Shown
from cellblock.models.notebooks import SessionExport
from cellblock.notebook.export import export
from cellblock.notebook.store import NotebookStore
from cellblock.sessions import transcript as limits
from cellblock.sessions.transcript import MIB, Transcript, TranscriptCell
from cellblock.settings import Settings
from cellblock.workspace import Workspace


@pytest.fixture
def transcript(place):
    return Transcript(place["home"], "a")


@pytest.fixture
def exported(place, transcript):
    def exported():
        settings = Settings(**place)
        request = SessionExport(session="s", path="a.ipynb", overwrite=True)
        done = export(transcript.entries(), request, NotebookStore(Workspace(settings), settings))
        text = (place["workspace"] / "a.ipynb").read_text()
        nbformat.validate(notebook := nbformat.reader.reads(text))
        assert text == nbformat.writes(notebook) + "\n"
        return notebook.cells, [(notice.code, notice.fields) for notice in done.notices]

    return exported


def add(transcript, code, *outputs, error=None, is_first_call=True):
    cell = TranscriptCell()
    for output in outputs:
        cell.take(output)
    entry = {"code": code, "status": "error" if error else "ok", **cell.fields(1, error)}
    transcript.append(entry, is_first_call=is_first_call)


def test_outputs_are_kept_as_they_were_last_shown(transcript, exported):
    add(
        transcript,
        "code",
        Printed("stdout", "erased"),
        Cleared(wait=True),
        Shown("display_data", {"text/plain": "0%"}, display_id="bar"),
        Shown("update_display_data", {"text/plain": "100%"}, display_id="bar"),
        Shown("update_display_data", {"application/json": [float("nan")]}, display_id="earlier"),
    )
    shown = [output.data for output in exported()[0][0].outputs]
    assert shown == [{"text/plain": "100%"}, {"application/json": ["NaN"]}]


def test_a_cell_that_floods_keeps_its_start_and_its_error(transcript, exported):
    error = Raised("ValueError", "at last", ["traceback"])
    add(transcript, "flood", *[Printed("stdout", "x" * 300_000)] * 100, error, error=error)
    (cell,), notices = exported()
    assert 1.9 * MIB < len(cell.outputs[0].text) <= 2 * MIB and cell.outputs[1].evalue == "at last"
    assert notices == [("export_outputs_cut", {"count": 1, "first_cell": 0})]


def test_a_long_transcript_gives_up_outputs_and_then_code(place, transcript, exported, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES_WITH_OUTPUTS", 5000)
    monkeypatch.setattr(limits, "MAX_BYTES", 8000)
    for number in range(100):
        add(transcript, str(number), Printed("stdout", "x" * 1000))
    (*cells, note), notices = exported()
    assert [cell.source for cell in cells] == [str(number) for number in range(len(cells))]
    assert [cell.outputs[0].name for cell in cells[3:6]] == ["stdout", "stderr", "stderr"]
    assert notices[0] == ("export_incomplete", {"missing": "end"}) and "is full" in note.source
    assert (place["home"] / "transcripts/a.jsonl").stat().st_size < 8200


def test_half_a_line_spoils_no_other_and_a_missing_start_is_told(place, transcript, exported):
    add(transcript, "1", is_first_call=False)
    with (place["home"] / "transcripts/a.jsonl").open("a") as file:
        file.write('\n{"code": "kil')
    add(transcript, "2")
    cells, notices = exported()
    assert [cell.source for cell in cells[1:]] == ["1", "2"]
    assert notices == [("export_incomplete", {"missing": "start"})]


def test_a_newer_format_is_refused(place, transcript, exported):
    add(transcript, "1")
    (place["home"] / "transcripts/a.jsonl").write_text('{"format": 2}\n{"code": []}')
    with pytest.raises(StorageError, match="newer cellblock"):
        exported()


def test_the_oldest_transcripts_make_room(place, transcript, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDER_BYTES", 4 * MIB)
    folder = place["home"] / "transcripts"
    add(Transcript(place["home"], "ancient"), "1")
    os.utime(folder / "ancient.jsonl", (0, 0))
    for name in "bcd":
        add(Transcript(place["home"], name), "1", Printed("stdout", "x" * (3 * MIB // 2)))
        os.utime(file := folder / f"{name}.jsonl", (0, file.stat().st_mtime - 200 + ord(name)))
    assert sorted(path.stem for path in folder.glob("*.jsonl")) == ["c", "d"]

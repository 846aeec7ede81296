"""The sanitiser, the sink and the store, with no kernel."""

import asyncio
import base64
import io
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellblock import sanitiser
from cellblock.artifacts import drafts, pages
from cellblock.artifacts.store import Store
from cellblock.errors import InvalidRequest, NotFound, StorageError
from cellblock.kernel.execution import Cleared, Printed, Shown
from cellblock.models.artifacts import ArtifactRead
from cellblock.output.excerpt import bounded
from cellblock.output.mime import display_text
from cellblock.output.sink import Sink
from cellblock.sanitiser import sanitise
from cellblock.settings import Settings

PIECES = [
    *("a", "word ", "x" * 90, "€", "😀", "é", "\t", "\n", "\n", "\r", "\r\n", "\0", "\x07", "\x9b"),
    *("\x1b", "[", "]", "31", "m", "\\", "\x1b[1;31m", "\x1b]0;title\x07", "\x1b(B", "\ud800"),
]
streams = st.lists(st.sampled_from(PIECES), max_size=120).map("".join)


def cut(text, points):
    borders = [0, *sorted(point % (len(text) + 1) for point in points), len(text)]
    return [text[start:end] for start, end in pairwise(borders)]


def pour(home, *cells, **settings):
    """The result's fields, the sink and the store after each cell's outputs have gone in."""
    chosen = Settings(home=home, **settings)
    kept = Store(chosen)
    sink = Sink(kept, chosen)

    async def fill():
        for outputs in cells:
            sink.begin_cell()
            for output in outputs:
                await sink.take(Printed("stdout", output) if isinstance(output, str) else output)
            await sink.end_cell()

    asyncio.run(fill())
    return sink.finish(), sink, kept


def whole(kept, artifact_id):
    with kept.open(artifact_id)[1] as file:
        return file.read()


def page(kept, artifact_id, size=256, **request):
    facts, file = kept.open(artifact_id)
    with file:
        reader = pages.Pages(file, facts.size, facts.lines, facts.index, size)
        return reader.page(ArtifactRead(id=artifact_id, **request))


def add(kept, data):
    return kept.add("a.txt", "text/plain", io.BytesIO(data), len(data)).id


def files_in(home):
    return [path.name for path in home.rglob("*") if path.is_file()]


def plain(text, kind="display_data", display_id=None):
    return Shown(kind, {"text/plain": text}, {}, display_id)


@pytest.mark.parametrize(
    ("dirty", "clean"),
    [
        ("\x1b[1;31mred\x1b[0m\n", "red\n"),
        ("\x1b]8;;http://example.org\x1b\\link\x1b]8;;\x07", "link"),
        ("\x1b]52;never ended\nnext", "52;never ended\nnext"),
        ("a\0b\x07c\x7fd\x9be\tf", "abcde\tf"),
        ("one\r\ntwo\r\r\n", "one\ntwo\n"),
        ("kept\n 10%\r 50%\r100%\n", "kept\n100%\n"),
        ("last word\r", "last word"),
        ("\ud800€", "\ufffd€"),
        ("x" * 20_000 + "\rnext", "x" * 20_000 + "\nnext"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_text_is_sanitised(dirty, clean):
    assert sanitise(dirty) == clean


@given(streams, st.lists(st.integers(0, 10_000), max_size=30))
def test_the_text_the_counts_and_the_artifact_do_not_depend_on_the_chunks(text, points):
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.object(sanitiser, "MAX_OVERWRITTEN", 100),
    ):
        expected = sanitise(text)
        fields, _, kept = pour(home, cut(text, points), max_output_bytes=256)
        data = expected.encode()
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", expected)
        assert fields["text"] == fields["stdout"] == bounded(text, 256)
        assert len(fields["text"].encode()) <= 256
        if len(data) <= 256:
            assert (fields["text"], fields["truncation"]) == (expected, None)
        else:
            head, gap, tail = re.split(rb"\[\.\.\. (\d+) bytes.*\n", fields["text"].encode())
            head_size = len(data) - int(gap) - len(tail)
            assert data.endswith(tail) and head in (data[:head_size], data[:head_size] + b"\n")
            truncation = fields["truncation"]
            assert whole(kept, truncation.artifact) == data
            assert (truncation.total_bytes, truncation.total_lines) == (
                len(data),
                len(data.splitlines()),
            )
            assert truncation.output_bytes == head_size + len(tail)


@given(streams.map(sanitise), st.integers(1, 9), st.integers(4, 200))
def test_pages_put_together_equal_the_artifact(text, limit, size):
    small_blocks = mock.patch.object(drafts, "BLOCK", 32), mock.patch.object(pages, "BLOCK", 32)
    with tempfile.TemporaryDirectory() as home, small_blocks[0], small_blocks[1]:
        kept = Store(Settings(home=home))
        artifact, texts, offset, column = add(kept, text.encode()), [], 1, 1
        while offset:
            read = page(kept, artifact, size, offset=offset, column=column, limit=limit)
            assert len(read.text.encode()) <= size and read.text.count("\n") <= limit
            texts.append(read.text)
            offset, column = read.next_offset, read.next_column
        assert "".join(texts) == text

        hits, offset = [], 1
        while offset:
            read = page(kept, artifact, size, offset=offset, limit=limit, search="word")
            hits += [int(line.partition(":")[0]) for line in read.text.split("\n")[:-1]]
            offset = read.next_offset
        assert hits == [n for n, line in enumerate(text.split("\n"), 1) if "word" in line]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ({"text/markdown": "**m**", "text/plain": "p", "text/html": "<i>h</i>"}, "**m**"),
        ({"text/plain": "p", "text/html": "<i>h</i>"}, "p"),
        (
            {"text/plain": "<IPython.core.display.HTML object>", "text/html": "<h1>a_b</h1>"},
            "# a_b",
        ),
        ({"text/plain": "<a.B at 0x7f00>", "text/html": "<b>h</b>"}, "**h**"),
        ({"text/plain": "<a.B at 0x7f00>"}, "<a.B at 0x7f00>"),
        ({"text/plain": "p", "application/x-xcsh-status": {"op": "read"}}, ""),
        ({"text/plain": 7}, ""),
    ],
)
def test_a_display_s_text_is_its_most_useful_form(data, text):
    assert display_text(data) == text


def test_long_output_shows_its_head_and_its_tail_in_whole_lines(tmp_path):
    lines = [f"line {n:04}\n" for n in range(1, 1001)]
    fields, sink, _ = pour(tmp_path, lines[:2], lines[2:500], lines[500:], max_output_bytes=256)
    assert fields["text"] == "".join([*lines[:6], "[... 9810 bytes left out ...]\n", *lines[-13:]])
    assert (fields["truncation"].head_lines, fields["truncation"].output_lines) == (6, 19)
    [notice] = sink.notices
    assert notice.code == "output_cut" and "lines 1-6 and 988-1000 of 1000" in notice
    assert sink.cell_text(0) == "".join(lines[:2])
    assert sink.cell_text(1) == "".join([*lines[2:6], "[... 4940 bytes left out ...]\n"])
    assert sink.cell_text(2) == "".join(["[... 4870 bytes left out ...]\n", *lines[-13:]])


def test_a_huge_line_between_short_ones_shows_both_its_ends():
    text = bounded(f"before\nSTART{'x' * 1000}END\nafter\n", 256)
    assert text.startswith("before\nSTARTx") and text.endswith("xEND\nafter\n")


@pytest.mark.parametrize("chunk", [50, 4096, 10**6])
def test_printed_binary_data_becomes_one_placeholder(tmp_path, chunk):
    noise = (
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(1).randbytes(50_000) + b"IEND\xaeB`\x82"
    )
    text = f"{noise.decode(errors='replace')}done\n"
    chunks = [text[start : start + chunk] for start in range(0, len(text), chunk)]
    fields, sink, _ = pour(tmp_path, ["before\n", *chunks])
    assert fields["text"] == "before\n[binary data]done\n"
    assert [notice.code for notice in sink.notices] == ["binary_output"]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("é;è;à;ü;ö\n".encode("latin-1"), "\ufffd;\ufffd;\ufffd;\ufffd;\ufffd\n"),
        (b"a\0b\0c\0d\0e\0", "abcde"),
        ("name,age".encode("utf-16"), "\ufffd\ufffdname,age"),
    ],
    ids=["latin-1", "print0", "utf-16"],
)
def test_text_in_another_form_is_not_taken_for_binary_data(data, text):
    assert sanitise(data.decode(errors="replace")) == text


NAME_ONLY = {"text/plain": "<IPython.core.display.HTML object>"}


@pytest.mark.parametrize(
    ("data", "name", "content"),
    [
        ({"application/vnd.plotly.v1+json": {"data": [5]}}, "display-1.json", b'{"data":[5]}'),
        ({"image/svg+xml": "<svg/>", "text/plain": "<Figure size>"}, "display-1.svg", b"<svg/>"),
        ({"application/pdf": "JVBERg=="}, "display-1.pdf", b"%PDF"),
        ({"text/html": "<script>a</script>"} | NAME_ONLY, "display-1.html", b"<script>a</script>"),
        ({"text/html": "<canvas>", "text/plain": "alt.Chart(...)"}, "display-1.html", b"<canvas>"),
        ({"\x1b/../../x": "y"}, "display-1.bin", b"y"),
    ],
)
def test_a_display_that_is_neither_text_nor_an_image_is_stored(tmp_path, data, name, content):
    fields, sink, kept = pour(tmp_path, [Shown("display_data", data)])
    [artifact] = fields["artifacts"]
    assert (artifact.name, whole(kept, artifact.id)) == (name, content)
    assert f"[{artifact.mime} display saved in artifact://{artifact.id}]" in fields["text"]
    assert [(n.code, n.fields["types"]) for n in sink.notices] == [
        ("display_stored", [artifact.mime])
    ]


def test_html_that_has_its_own_plain_text_is_not_stored(tmp_path):
    data = {"text/html": "<script>a</script>", "text/plain": "Ridge(alpha=2)"}
    fields, sink, _ = pour(tmp_path, [Shown("execute_result", data)])
    assert (fields["text"], fields["artifacts"], sink.notices) == ("Ridge(alpha=2)\n", [], [])


def test_an_image_inside_html_is_an_image_and_not_text(tmp_path):
    html = '<img alt="a" src="data:image/png;base64,AAEC">'
    fields, _, _ = pour(tmp_path, [Shown("display_data", {"text/html": html} | NAME_ONLY)])
    assert (fields["text"], fields["images"][0].data) == ("![a](data:image/png)\n", b"\0\1\2")


def test_of_an_animation_only_the_last_frame_is_stored(tmp_path):
    frames = [Shown("display_data", {"image/svg+xml": f"<svg>{n}</svg>"}) for n in range(3)]
    fields, _, kept = pour(tmp_path, [each for f in frames for each in (Cleared(True), f)])
    assert kept.list() == fields["artifacts"]
    assert [whole(kept, each.id) for each in kept.list()] == [b"<svg>2</svg>"]


@pytest.mark.parametrize(("value", "codes"), [([float("nan")], ["json_not_finite"]), (["NaN"], [])])
def test_a_number_that_json_cannot_carry_gets_a_notice(tmp_path, value, codes):
    fields, sink, _ = pour(tmp_path, [Shown("display_data", {"application/json": value})])
    assert "NaN" in fields["text"] and [notice.code for notice in sink.notices] == codes


def test_a_progress_bar_does_not_overwrite_the_other_stream(tmp_path):
    bar = [Printed("stderr", f"\r{percent}%") for percent in (1, 50, 100)]
    fields, _, _ = pour(tmp_path, ["half ", *bar, "a line\n"])
    assert (fields["stdout"], fields["stderr"]) == ("half a line\n", "100%")


@pytest.mark.parametrize("size", [10, 1000])
def test_clearing_removes_the_running_cell_s_output_alone(tmp_path, size):
    cleared = [
        "x" * size + "\n",
        Shown("display_data", {"application/json": [1]}),
        Cleared(False),
        "new\n",
    ]
    fields, sink, kept = pour(tmp_path, ["first\n"], cleared, max_output_bytes=256)
    assert (fields["text"], sink.cell_text(0), sink.cell_text(1)) == (
        "first\nnew\n",
        "first\n",
        "new\n",
    )
    assert (
        fields["json_outputs"],
        fields["truncation"],
        files_in(tmp_path),
    ) == ([], None, [])
    assert kept.list() == []


def test_clearing_with_wait_holds_until_there_is_something_new(tmp_path):
    assert pour(tmp_path, ["a\n", Cleared(True)])[0]["text"] == "a\n"
    assert pour(tmp_path, ["a\n", Cleared(True), "b\n"])[0]["text"] == "b\n"


def test_an_update_replaces_its_display_in_an_earlier_cell(tmp_path):
    first = ["before\n", plain("0%", display_id="bar"), "after\n"]
    second = ["second\n", plain("all done", "update_display_data", "bar"), Cleared(False), "end\n"]
    fields, sink, _ = pour(tmp_path, first, second)
    assert (sink.cell_text(0), sink.cell_text(1)) == ("before\nall done\nafter\n", "end\n")
    assert fields["text"] == "before\nall done\nafter\nend\n"


def test_an_update_of_a_display_that_was_spilled_is_appended(tmp_path):
    outputs = [
        plain("0%", display_id="bar"),
        "x" * 300 + "\n",
        plain("done", "update_display_data", "bar"),
    ]
    assert pour(tmp_path, outputs, max_output_bytes=256)[0]["text"].endswith("x\ndone\n")


def test_images_and_json_over_the_bound_become_artifacts(tmp_path):
    images = [
        Shown("display_data", {"image/png": base64.b64encode(bytes([n]) * 400).decode()})
        for n in range(4)
    ]
    values = [Shown("display_data", {"application/json": {"n": n}}) for n in range(150)]
    fields, _, kept = pour(tmp_path, images, values, max_media_bytes=1000)
    overflow, *saved = fields["artifacts"]
    assert [image.data[0] for image in fields["images"]] + [
        whole(kept, a.id)[0] for a in saved
    ] == [0, 1, 2, 3]
    rest = [json.loads(line) for line in whole(kept, overflow.id).splitlines()]
    assert rest and fields["json_outputs"] + rest == [{"n": n} for n in range(150)]


def test_a_full_disk_costs_the_artifact_and_not_the_tail(tmp_path):
    with mock.patch("os.pwrite", side_effect=OSError(28, "No space left on device")):
        fields, sink, _ = pour(tmp_path, ["line\n"] * 200, max_output_bytes=256)
    assert fields["text"].endswith("line\nline\n")
    assert (fields["truncation"].total_lines, fields["truncation"].artifact) == (200, None)
    assert "The rest was not saved: No space left on device" in sink.notices[0]
    assert files_in(tmp_path) == []


def test_the_oldest_artifacts_expire_first_and_say_so(tmp_path):
    kept = Store(Settings(home=tmp_path, max_store_bytes=2500))
    ids = []
    for age in (3, 2, 1):
        with mock.patch("time.time_ns", return_value=time.time_ns() - age * 10**9):
            ids.append(add(kept, b"x" * 1000))
    kept.prune()
    assert [artifact.id for artifact in kept.list()] == [ids[2], ids[1]]
    with pytest.raises(NotFound, match="has expired"):
        kept.open(ids[0])
    with mock.patch("time.time", return_value=time.time() + 31 * 86400):
        with pytest.raises(NotFound, match="has expired"):
            kept.open(ids[2])
        kept.prune()
    assert kept.list() == []


def test_the_store_stays_within_its_limit_and_is_pruned_only_when_it_may_need_it(tmp_path):
    kept = Store(Settings(home=tmp_path, max_store_bytes=1_000_000))

    def add_and_prune(size):
        kept.add("a", "text/plain", io.BytesIO(b"x" * size), size)
        if is_due := kept.needs_pruning:
            kept.prune()
        assert sum(artifact.size for artifact in kept.list()) <= 1_000_000
        return is_due

    assert [add_and_prune(100) for _ in range(20)] == [True] + [False] * 19
    for _ in range(60):
        add_and_prune(30_000)
    assert len(kept.list()) == 33


def test_bad_ids_and_ranges_get_clear_answers(tmp_path):
    kept = Store(Settings(home=tmp_path))
    artifact = add(kept, b"one\ntwo\n")
    assert page(kept, f"artifact://{artifact}", offset=2).text == "two\n"
    with pytest.raises(InvalidRequest, match="not an artifact id"):
        kept.open("../audit.jsonl")
    with pytest.raises(InvalidRequest, match="the artifact has 2 lines"):
        page(kept, artifact, offset=3)
    with pytest.raises(InvalidRequest, match="past the end of line 1"):
        page(kept, artifact, column=5)
    kept.delete(artifact)
    with pytest.raises(NotFound, match="There is no artifact"):
        kept.open(artifact)


def test_each_workspace_has_its_own_artifacts(tmp_path):
    ours = Store(Settings(home=tmp_path, workspace=tmp_path / "a"))
    strict = {"max_store_bytes": 1024, "artifact_days": 1}
    theirs = Store(Settings(home=tmp_path, workspace=tmp_path / "b", **strict))
    artifact = add(ours, b"x" * 2000)
    ours.prune()
    assert theirs.list() == []
    for reach in theirs.open, theirs.delete:
        with pytest.raises(NotFound, match="in this workspace"):
            reach(artifact)
    for days, is_kept in (29, True), (31, False):  # It expires at the age that its owner chose.
        with mock.patch("time.time", return_value=time.time() + days * 86400):
            theirs.prune()
        assert (artifact in files_in(tmp_path)) == is_kept


@pytest.mark.parametrize("step", ["os.pwrite", "os.rename", "os.unlink"])
def test_a_kill_at_any_step_leaves_no_litter_and_spares_a_live_draft(tmp_path, step):
    script = f"""
import io, os, sys
from cellblock.artifacts.store import Store
from cellblock.settings import Settings
store = Store(Settings(home=sys.argv[1]))
{step} = lambda *_, **__: os.kill(os.getpid(), 9)
store.delete(store.add("a", "text/plain", io.BytesIO(b"abc"), 3).id)"""
    live = Store(Settings(home=tmp_path)).draft("live", "text/plain")
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert len(files_in(tmp_path)) > 1
    Store(Settings(home=tmp_path))
    live.commit()
    assert sorted(files_in(tmp_path)) == [live.id, f"{live.id}.json"]


def test_an_artifact_of_version_0_1_opens_by_its_id_and_a_later_format_is_refused(tmp_path):
    artifact = "1a2d753518c-" + "0" * 32
    facts = (
        f'{{"id":"{artifact}","name":"output.txt","mime":"text/plain","size":4,"lines":2,'
        '"created":"2027-01-02T16:00:00Z","format":1,"index":[[0,0]]}'
    )
    (folder := tmp_path / "artifacts").mkdir()
    (folder / artifact).write_bytes(b"a\nb\n")
    (folder / f"{artifact}.json").write_text(facts)
    kept = Store(Settings(home=tmp_path, artifact_days=100_000, max_store_bytes=1024))
    newer = add(kept, b"x" * 2000)
    kept.prune([newer])
    assert page(kept, artifact, offset=2).text == "b\n"
    assert [each.id for each in kept.list()] == [newer]
    (folder / f"{artifact}.json").write_text(facts.replace('"format":1', '"format":2'))
    with pytest.raises(StorageError, match="newer cellblock"):
        kept.open(artifact)

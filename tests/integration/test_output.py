"""What real code prints and shows, through a real kernel."""

import io
import re
import resource
import subprocess
import sys

import PIL.Image
import pytest

from cellblock import CellState, Chunk, Display, Result, Sandbox
from waiting import eventually

WRITERS = [
    "print(n)",
    "sys.stdout.buffer.write(b'%d\\n' % n)",
    "os.write(1, b'%d\\n' % n)",
    "libc.printf(b'%d\\n', n); libc.fflush(None)",
    "log.warning(n)",
    "t = threading.Thread(target=print, args=[n]); t.start(); t.join()",
    "subprocess.run(['echo', str(n)])",
    "subprocess.run(['echo', str(n)], stdout=sys.stdout)",
    "p = multiprocessing.Process(target=print, args=[n]); p.start(); p.join()",
    "display(n)",
]
IMPORTS = """
import ctypes, logging, multiprocessing, os, subprocess, sys, threading, time
from IPython.display import *
libc, log = ctypes.CDLL(None), logging.Logger("test")
log.addHandler(logging.StreamHandler(sys.stdout))
"""


@pytest.fixture
def box(box):
    box.run(IMPORTS).raise_for_status()
    return box


def stored(box, artifact, tmp_path):
    return box.artifacts.download(artifact, tmp_path / "artifact").read_bytes()


def numbers(count):
    return "".join(f"{n}\n" for n in range(count))


def test_output_from_every_kind_of_writer_arrives_in_order(box):
    branches = "\n".join(f"    if n % 10 == {i}: {code}" for i, code in enumerate(WRITERS))
    assert box.run(f"for n in range(200):\n{branches}").text == numbers(200)


def test_prints_and_displays_never_overtake_each_other(box):
    code = "print(n); display(n + 1); print(n + 2, file=sys.stderr); display(n + 3)"
    assert box.run(f"for n in range(0, 2000, 4): {code}").text == numbers(2000)


def test_lines_from_racing_threads_all_arrive(box):
    code = """
def say(name):
    for n in range(1000): sys.stdout.write(f"{name}{n}\\n")
threads = [threading.Thread(target=say, args=[name]) for name in "abcd"]
for t in threads: t.start()
for t in threads: t.join()"""
    lines = box.run(code).stdout.split()
    for name in "abcd":
        assert [line for line in lines if line[0] == name] == [f"{name}{n}" for n in range(1000)]


def test_a_write_that_signals_cut_into_loses_nothing(box):
    code = """
import signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
print("x" * 20_000_000)
signal.setitimer(signal.ITIMER_REAL, 0);"""
    assert box.run(code).truncation.total_bytes == 20_000_001


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("for byte in '€'.encode(): os.write(1, bytes([byte])); time.sleep(0.01)", "€"),
        ("os.write(1, b'\\xff');", "\ufffd"),
        ("os.write(1, b'cut \\xe2\\x82');", "cut \ufffd"),
        ("print('a\\ud800b')", "a\ufffdb\n"),
        ("display(Markdown('a\\ud800b'))", "a\ufffdb\n"),
        ("print('no newline', end='')", "no newline"),
        ("print('a', end=''); 1", "a\n1\n"),
        ("display(HTML('<h2>Title</h2>'))", "## Title\n"),
        ("print('old'); clear_output(); print('new')", "new\n"),
        ("shown = display(1, display_id=True); print('x'); shown.update(2)", "2\nx\n"),
        ("JSON({'big': 2**70})", '{"big":1180591620717411303424}\n'),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_awkward_output_arrives_exactly(box, code, text):
    result = box.run(code)
    assert (result.status, result.text) == ("ok", text)


def test_characters_stay_whole_across_a_spill(box, tmp_path):
    result = box.run("os.write(1, '€'.encode() * 300_000);")
    assert stored(box, result.truncation.artifact, tmp_path).decode() == "€" * 300_000
    assert re.fullmatch(r"€{5000,}\n\[.* left out .*\]\n€{11000,}", result.stdout)


@pytest.mark.parametrize("code", ["!cat noise.png", "read('noise.png')"])
def test_an_image_that_is_printed_gives_a_placeholder(box, code):
    box.run("import PIL.Image; PIL.Image.effect_noise((200, 200), 50).save('noise.png')")
    text = box.run(code).text
    assert text.startswith("[binary data]") and len(text) < 500


def test_json_that_is_too_deep_to_parse_is_stored(box, tmp_path):
    result = box.run("deep = []\nfor _ in range(399): deep = [deep]\nJSON(deep)")
    assert [notice.code for notice in result.notices] == ["display_stored"]
    assert b"[" * 400 + b"]" * 400 in stored(box, result.artifacts[0].id, tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        "PIL.Image.new('RGB', (8, 4), 'red').save('red.gif'); Image('red.gif')",
        "PIL.Image.new('RGB', (8, 4), 'red').save('red.webp', lossless=True); Image('red.webp')",
        """display(SVG('<svg xmlns="http://www.w3.org/2000/svg" width="8" height="4">'
        '<rect width="8" height="4" fill="red"/></svg>'))""",
    ],
    ids=["gif", "webp", "svg"],
)
def test_a_picture_of_another_kind_comes_as_a_png(box, code):
    [image] = box.run(f"import PIL.Image\n{code}").images
    picture = PIL.Image.open(io.BytesIO(image.data), formats=["PNG"]).convert("RGB")
    assert (picture.size, picture.getpixel((2, 2))) == ((8, 4), (255, 0, 0))


def test_a_picture_that_cannot_be_drawn_is_stored(box):
    result = box.run("display({'image/svg+xml': '<broken'}, raw=True)")
    assert result.ok and [artifact.mime for artifact in result.artifacts] == ["image/svg+xml"]


def test_a_plotly_chart_is_stored_and_the_text_says_so(box, tmp_path):
    result = box.run("import plotly.graph_objects as go; go.Figure(go.Bar(y=[5, 8])).show()")
    assert "plotly" in result.text and "matplotlib" in result.text
    assert b'"y":[5,8]' in stored(box, result.artifacts[-1].id, tmp_path).replace(b" ", b"")


def test_a_traceback_is_short_plain_and_about_the_user_s_code(box):
    result = box.run("import pandas as pd\ndef load():\n    return pd.read_csv('no.csv')\nload()")
    assert (result.error.name, result.error.cell) == ("FileNotFoundError", 0)
    places = re.findall(r"^  (Cell|File)", result.error.traceback, re.MULTILINE)
    assert places == ["Cell", "Cell", "File"] and "return pd.read_csv('no.csv')" in result.text


def test_an_exception_with_a_lone_surrogate_is_reported(box):
    assert box.run("raise ValueError('\\ud800')").error.value == "\ufffd"


def test_a_missing_module_says_how_to_add_it(box):
    assert "`packages` setting" in box.run("import not_installed_here").text


def test_a_line_reaches_a_streaming_caller_while_the_cell_still_runs(box):
    events = box.stream("print('early'); time.sleep(600)", timeout=600)
    assert next(event for event in events if isinstance(event, Chunk)).text == "early\n"
    events.close()
    assert box.run("1").state == "kept"


def test_a_stream_has_states_chunks_displays_and_last_the_result(box):
    events = list(box.stream(["print('a'); JSON([1])", "1 / 0", "2"]))
    states = [f"{event.cell} {event.status}" for event in events if isinstance(event, CellState)]
    assert states == ["0 running", "0 complete", "1 running", "1 error", "2 skipped"]
    assert [event.json_output for event in events if isinstance(event, Display)] == [[1]]
    assert [e.stream for e in events if isinstance(e, Chunk)] == ["stdout", "display", "error"]
    assert isinstance(events[-1], Result)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("time.sleep(9)", "timeout"),
        ("sum(range(10**12))", "timeout"),
        ("libc.memset(0, 0, 1)", "died"),
    ],
)
def test_the_last_words_are_in_the_result(shared, ending, status):
    with Sandbox(**shared, interrupt_grace=0.5) as box:
        result = box.run(f"{IMPORTS}print('last words')\n{ending}", timeout=1)
    assert (result.status, result.stdout) == (status, "last words\n")


def test_what_a_thread_prints_between_calls_comes_with_the_next_result(box, shared):
    box.run("""
def later():
    while not os.path.exists("go"): time.sleep(0.01)
    print("from the thread"); os.remove("go")
threading.Thread(target=later).start()""")
    (shared["workspace"] / "go").touch()
    eventually(lambda: not (shared["workspace"] / "go").exists())
    assert box.run("print('next')").stdout == "from the thread\nnext\n"


def test_a_reader_that_stalls_holds_the_writer_back_and_loses_nothing(box, shared):
    code = "for n in range(100):\n    print('x' * 999_999)\n    open('progress', 'w').write(str(n))"
    events, progress = box.stream(code, timeout=120), shared["workspace"] / "progress"
    next(events)
    eventually(progress.exists)
    other = box.session()
    for _ in range(200):  # Meanwhile another session is served.
        assert other.run("1").value == "1"
    assert int(progress.read_text() or 0) < 30
    assert sum(len(event.text) for event in events if isinstance(event, Chunk)) == 100_000_000


def test_50_mb_gives_both_ends_and_an_artifact_with_every_byte(box, tmp_path):
    result = box.run("for n in range(50_000): print(f'{n:0999}')")
    cut = result.truncation
    assert (cut.total_lines, cut.total_bytes, cut.output_bytes) == (50_000, 50_000_000, 51_000)
    assert "Showing lines 1-17 and 49967-50000 of 50000" in result.text
    assert f"artifact://{cut.artifact}" in result.text
    assert stored(box, cut.artifact, tmp_path) == b"".join(b"%0999d\n" % n for n in range(50_000))
    assert box.artifacts.read(cut.artifact, offset=50_000) == f"{49_999:0999}\n"
    assert box.artifacts.read(cut.artifact, search="031337").startswith("31338: 000")


@pytest.mark.parametrize(
    ("code", "size"),
    [
        ("print('x' * 100_000_000)", 100_000_001),
        ("for n in range(10_000): display(f'{n:010}')", 130_000),
        ("display(HTML('x' * 2_000_000))", 2_000_001),
        ("JSON(['x' * 997] * 50_000)", 50_000_002),
    ],
)
def test_huge_output_gives_a_bounded_result_with_the_rest_in_an_artifact(box, code, size):
    result = box.run(code, timeout=120)
    assert result.ok and len(result.model_dump_json()) < 250_000
    assert [artifact.size for artifact in result.artifacts] == [size]
    assert box.run("1").state == "kept"


def test_an_output_too_large_for_a_message_is_saved_as_a_file(box):
    result = box.run("display({'text/plain': 'x' * 130_000_000}, raw=True)", timeout=120)
    assert result.ok and result.artifacts[0].size > 130_000_000 and "was saved as" in result.text


def test_500_plots_give_a_bounded_result_and_none_is_lost(box, tmp_path):
    code = """
import io, matplotlib.pyplot as plt
plt.plot([1, 2]); png = io.BytesIO(); plt.savefig(png); plt.close()
for n in range(500): display(Image(png.getvalue()))"""
    result = box.run(code, timeout=120)
    text = stored(box, result.truncation.artifact, tmp_path).decode()
    saved = re.findall(r"Image saved in artifact://([\w-]+)", text)
    assert (len(result.images), len(set(saved)), len(result.artifacts)) == (20, 480, 100)
    assert stored(box, saved[-1], tmp_path) == result.images[0].data


def test_endless_output_stops_at_the_artifact_limit(shared):
    with Sandbox(**shared, max_artifact_bytes="20m") as box:
        result = box.run("x = 1\n!yes")
        assert (result.status, result.truncation.total_bytes) == ("cancelled", 20 << 20)
        assert "`max_artifact_bytes`" in result.text and box.run("x").value == "1"


def test_memory_stays_flat_in_the_controller_and_the_kernel(shared):
    script = """
import resource, sys
from cellblock import Sandbox
peak = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss"
with Sandbox(sys.argv[1], home=sys.argv[2]) as box:
    kernel, controller = int(box.run(f"import resource; {peak}").value), eval(peak)
    result = box.run("for _ in range(300_000): print('x' * 999)", timeout=120)
    print(int(box.run(peak).value) - kernel, eval(peak) - controller)
    box.artifacts.delete(result.truncation.artifact)
"""
    command = [sys.executable, "-c", script, shared["workspace"], shared["home"]]
    assert max(map(int, subprocess.check_output(command).split())) < 64 * 1024


def test_files_in_the_artifacts_folder_are_stored_once_for_each_change(box, tmp_path):
    box.bash("cd $ARTIFACTS; mkdir sub; mkfifo fifo; ln -s /etc/passwd link").raise_for_status()
    (first,) = box.bash("printf 1 > $ARTIFACTS/sub/a.csv").artifacts
    assert (first.name, first.mime) == ("sub/a.csv", "text/csv")
    assert box.run("1").artifacts == []
    (second,) = box.bash("printf 2 >> $ARTIFACTS/sub/a.csv; kill -9 $PPID").artifacts
    assert [stored(box, artifact.id, tmp_path) for artifact in (first, second)] == [b"1", b"12"]


@pytest.mark.parametrize(
    "message",
    [
        "'stream', {'name': 'stdout', 'text': 7}",
        "'display_data', {'data': {}, 'metadata': 7}",
        "'error', {}",
    ],
)
def test_a_malformed_message_is_reported_and_the_session_lives(box, message):
    result = box.run(f"get_ipython().kernel.session.send(None, {message}); x = 1")
    assert result.ok and "malformed message" in result.text
    assert box.run("x").value == "1"


def test_rubbish_on_the_kernel_s_socket_ends_that_kernel_alone(box):
    other = box.session()
    other.run("x = 1")
    rubbish = "get_ipython().kernel.session.channel.socket.send(b'\\xff' * 99); time.sleep(9)"
    assert box.run(rubbish).status == "died" and other.run("x").value == "1"


def test_the_store_is_pruned_after_a_call_with_more_artifacts_than_a_result_lists(open_box, place):
    box = open_box(max_store_bytes=1_000_000)
    box.bash("echo > $ARTIFACTS/first").raise_for_status()
    box.bash("""cd $ARTIFACTS; touch a{100..199} z{100..199}
for n in {1..30}; do head -c 50000 /dev/zero > m$n; done""").raise_for_status()
    assert 900_000 < sum(artifact.size for artifact in box.artifacts.list()) <= 1_000_000


def test_a_disk_that_fills_leaves_the_tail_and_the_session(box):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20 << 20, limits[1]))
    try:
        result = box.run("for n in range(30_000): print(f'{n:0999}')")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.stdout.endswith("29999\n")
    assert "The rest was not saved: File too large" in result.text
    assert box.run("n").value == "29999"

import json
import re
import secrets
import signal
from pathlib import Path

import pytest

from cellblock import Result
from commands import Command
from stock import free_port
from waiting import eventually

PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"
WAIT = "import time; print('started\\nhalf', end='', flush=True); time.sleep(60)"


@pytest.fixture
def cellblock(shared):
    return Command(shared)


@pytest.fixture
def name(box):
    """A session's name, for this test alone."""
    name = secrets.token_hex(4)
    yield name
    box.session(name).close()


def test_each_stream_goes_its_own_way(cellblock):
    status, out, err = cellblock(
        "run", "import sys; print('out'); print('err', file=sys.stderr); 42", "1/0", "print('no')"
    )
    assert (status, out) == (1, "out\n42\n")
    assert err.startswith("err\nTraceback")
    assert err.endswith("division by zero\nCell 2 failed. Cell 3 did not run.\n")


def test_a_pipe_gets_all_the_output_and_so_does_the_artifact(cellblock, tmp_path):
    everything = "".join(f"{number}\n" for number in range(200_000))
    status, out, err = cellblock("run", "print('\\n'.join(map(str, range(200_000))))")
    assert (status, out == everything) == (0, True)
    assert err.startswith("The output has 200000 lines")
    artifact = err.split()[-1]
    _, page, more = cellblock("artifact", "read", artifact, "--offset", "11", "--limit", "2")
    assert (page, "--offset 13" in more) == ("10\n11\n", True)
    copy = tmp_path / "copy"
    assert cellblock("artifact", "download", artifact, copy)[0] == 0
    assert "File exists" in cellblock("artifact", "download", artifact, copy)[2]
    assert copy.read_text() == everything
    assert artifact.removeprefix("artifact://") in cellblock("artifact", "list")[1]
    assert cellblock("artifact", "delete", artifact)[0] == 0
    assert cellblock("artifact", "download", artifact, tmp_path / "none")[0] == 2
    assert not (tmp_path / "none").exists()


def test_a_file_and_standard_input_are_taken_as_windows_saves_them(cellblock, tmp_path):
    (script := tmp_path / "a.py").write_bytes('\ufeffs = """é\r\n"""\r\n'.encode())
    assert cellblock("run", "-f", script, "-", stdin=b"\xef\xbb\xbfs\r\n") == (0, "'é\\n'\n", "")
    shell = b"\xef\xbb\xbfecho $MODE\r\nexit 3\r\n"
    assert cellblock("run", "--bash", "--env", "MODE=a=b", stdin=shell)[:2] == (1, "a=b\n")


def test_a_timeout_is_124_and_json_is_the_result(cellblock):
    status, out, err = cellblock("run", "--json", "--timeout", "1", WAIT)
    result = Result.model_validate_json(out)
    assert (status, result.status, result.stdout, err) == (124, "timeout", "started\nhalf", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_cell_and_keeps_the_session(cellblock, box, name, number):
    with cellblock.started("run", "--session", name, "x = 7", WAIT) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(number)
        assert process.wait() == 130
        assert process.stdout.read() == "half"
        assert "The call was cancelled." in process.stderr.read()
    assert box.session(name).run("x").value == "7"


def test_ctrl_c_gives_json_the_output_so_far(cellblock):
    code = "print('half', end=''); open('ctrl-c', 'w').close(); import time; time.sleep(60)"
    with cellblock.started("run", "--json", code) as process:
        eventually((cellblock.workspace / "ctrl-c").exists)
        process.send_signal(signal.SIGINT)
        result = json.load(process.stdout)
        assert (process.wait(), result["status"], result["stdout"]) == (130, "cancelled", "half")


def test_a_closed_pipe_stops_the_cell_quietly(cellblock, box, name):
    with cellblock.started("run", "-s", name, "x = 7\nwhile True: print('y' * 99)") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, "")
    assert box.session(name).run("x").value == "7"


def test_the_deadline_holds_while_nobody_reads(cellblock):
    code = "import time\ntry: print('y\\n' * 200_000); time.sleep(60)\nfinally: open('late', 'w')"
    with cellblock.started("run", "--timeout", "1", code) as process:
        eventually((cellblock.workspace / "late").exists)
        assert process.stdout.read().count("y\n") == 200_000
        assert process.wait() == 124


def test_images_are_saved_outside_the_workspace_unless_asked(cellblock, tmp_path):
    for flags, folder in ((), cellblock.home / "images"), (("--images", tmp_path), tmp_path):
        saved = Path(cellblock("run", *flags, PLOT)[2].strip().removeprefix("Image saved as "))
        assert saved.parent == folder
        assert saved.read_bytes().startswith(b"\x89PNG")


def test_another_command_interrupts_a_session(cellblock, name):
    with cellblock.started("run", "-s", name, WAIT) as process:
        process.stdout.readline()
        assert re.search(rf"{name} +\. +busy", cellblock("session", "list")[1])
        assert cellblock("session", "interrupt", name)[0] == 0
        assert process.wait() == 130


def test_a_notebook_that_fails_is_status_1_and_keeps_its_outputs(cellblock, box):
    box.notebooks.create("fails.ipynb")
    box.notebooks.edit("fails.ipynb", action="insert", cell_index=0, content="print(6 * 7); 1/0")
    status, out, err = cellblock("notebook", "run", "fails.ipynb")
    assert (status, out.startswith("Ran 1 of 1"), "ZeroDivisionError" in err) == (1, True, True)
    assert "--- output\n42\n" in cellblock("notebook", "read", "fails.ipynb", "--index", "0")[1]


def test_with_a_url_commands_talk_to_that_controller(shared, place):
    port = free_port()
    remote = Command(place, CELLBLOCK_URL=f"http://127.0.0.1:{port}", CELLBLOCK_TOKEN="r" * 32)
    status, _, err = remote("run", "1")
    assert (status, f"127.0.0.1:{port}" in err, "Traceback" in err) == (125, True, False)
    with Command(shared, CELLBLOCK_TOKEN="r" * 32).started("serve", "--port", str(port)):
        eventually(lambda: remote("session", "list")[0] == 0)
        wrote = remote("run", "open('remote', 'w').write('abc')")
        assert wrote == (0, "3\n", "Files: created remote.\n")
        assert (shared["workspace"] / "remote").exists()
        with remote.started("run", WAIT) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert (process.wait(), process.stdout.read()) == (130, "half")
        assert "~cli" not in remote("session", "list")[1]
        status, _, err = remote("run", "1", CELLBLOCK_TOKEN="wrong")
        assert (status, "token" in err, len(err.splitlines())) == (125, True, 1)


def test_ctrl_c_stops_a_notebook_and_keeps_its_outputs(cellblock, box):
    code = "import time; print(6 * 7); open('begun', 'w').close(); time.sleep(60)"
    box.notebooks.create("slow.ipynb")
    box.notebooks.edit("slow.ipynb", action="insert", cell_index=0, content=code)
    with cellblock.started("notebook", "run", "slow.ipynb") as process:
        eventually((cellblock.workspace / "begun").exists)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), "go into slow.ipynb" in process.stderr.read()) == (130, True)
    assert box.notebooks.read("slow.ipynb", cell_index=0).cells[0].output.startswith("42")

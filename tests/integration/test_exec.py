"""`exec`, and files outside the workspace, in a real container."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from cellblock import AsyncSandbox, Sandbox, errors
from commands import Command
from serving import TOKEN, serving
from waiting import eventually


@pytest.fixture(scope="module")
def server(shared):
    with serving(shared) as server:
        yield server


@pytest.fixture(params=["here", "over HTTP"])
def either(request, box):
    if request.param == "here":
        yield box
        return
    with Sandbox.connect(request.getfixturevalue("server").url, TOKEN) as remote:
        yield remote


def is_running(box, marker):
    return box.exec(["pgrep", "-f", marker]).ok


def test_50_mib_of_binary_data_go_in_and_come_out_exactly(either):
    data = random.Random(0).randbytes(50 << 20)
    done = either.exec(["cat"], stdin=data, timeout=120)
    is_same = done.stdout == data  # A failed assertion must not try to show them.
    assert is_same and (done.ok, done.stderr, done.notices) == (True, b"", [])


def test_nothing_is_sanitised_and_arguments_stay_text(either):
    words = ["$(id)", "a b", "\x1b[31m\r\n", "*", ""]
    done = either.exec(["printf", "%s|", *words])
    assert done.stdout == "".join(f"{word}|" for word in words).encode()
    assert either.exec(r"printf '\xff\0' >/dev/stderr").stderr == b"\xff\0"


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("exit 3", 3),
        ("kill -TERM $$", 143),
        ("kill -SEGV $$", 139),
        ("yes | head -1; exit ${PIPESTATUS[0]}", 141),
        (["no-such-program"], 127),
        ([""], 127),
        (["/etc/passwd"], 126),
    ],
)
def test_exit_codes_are_a_shell_s(box, command, code):
    done = box.exec(command)
    assert (done.exit_code, done.status, done.ok) == (code, "error", False)


def test_it_has_its_cwd_and_env_and_sees_the_workspace_both_ways(box, shared):
    (shared["workspace"] / "exec").mkdir()
    (shared["workspace"] / "exec/in").write_text("from the host")
    done = box.exec("pwd; echo $MODE; cp in out", cwd="exec", env={"MODE": "x"})
    assert done.stdout == b"/workspace/exec\nx\n"
    assert (shared["workspace"] / "exec/out").read_text() == "from the host"
    assert [change.path for change in done.changes] == ["exec/out"]
    assert box.exec(["pwd"], cwd="/tmp").stdout == b"/tmp\n"
    with pytest.raises(errors.NotFound):
        box.exec(["true"], cwd="missing")


def test_a_command_past_the_limit_is_refused_and_one_that_cannot_begin_says_why(box):
    with pytest.raises(errors.TooLarge, match="1 MiB"):
        box.exec(["true", *["x" * 100_000] * 200])
    assert box.exec(["true", *["\x01" * 100_000] * 10]).ok
    done = box.exec(["true"], cwd="/tmp/missing")
    assert done.exit_code == 126 and b"/tmp/missing: No such file" in done.stderr


def test_it_is_confined_as_a_kernel_is(box):
    private = box.run("import os; print(os.environ['TMPDIR'], os.getpid(), os.getuid())")
    folder, pid, uid = private.stdout.split()
    assert box.exec(["id", "-u"]).stdout.decode().strip() == uid
    assert b"CELLBLOCK_" not in box.exec(["env"]).stdout
    assert not box.exec(["ls", "/run/cellblock"]).ok
    assert box.exec("ls /proc/self/fd").stdout == b"0\n1\n2\n3\n"
    if box.gateway_status().landlock >= 6:
        assert not box.exec(["touch", f"{folder}/x"]).ok
        assert not box.exec(f"kill -0 {pid} || kill -0 $PPID").ok


def test_it_does_not_wait_for_a_background_child_which_lives_on_and_may_print(box):
    done = box.exec("(while :; do echo tick; echo x >> /tmp/ticks; sleep 0.01; done) & echo $!")
    pid = int(next(line for line in done.stdout.split() if line != b"tick"))
    eventually(lambda: len(box.exec(["cat", "/tmp/ticks"]).stdout) > 20)
    assert done.ok and box.exec(["test", "-d", f"/proc/{pid}"]).ok
    box.exec(["pkill", "-f", "tmp/tick[s]"])


def test_a_timeout_kills_all_that_it_started_and_says_how_to_run_longer(box):
    done = box.exec("echo began; setsid sleep 7771 & sleep 7771", timeout=1)
    assert (done.status, done.exit_code, done.stdout) == ("timeout", 137, b"began\n")
    assert [notice.code for notice in done.notices] == ["timeout", "run_longer"]
    eventually(lambda: not is_running(box, "sleep 777[1]"))


@pytest.mark.anyio
async def test_a_cancelled_exec_has_stopped_though_its_input_is_unread(box, shared):
    async with AsyncSandbox(**shared) as other:
        task = asyncio.create_task(other.exec(["sleep", "7772"], stdin=bytes(20 << 20)))
        await asyncio.to_thread(eventually, lambda: is_running(box, "sleep 777[2]"))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and not is_running(box, "sleep 777[2]")


def test_a_flood_is_stopped_with_a_notice(box):
    done = box.exec(["yes"], timeout=120)
    assert (done.status, len(done.stdout)) == ("cancelled", 64 << 20)
    assert [notice.code for notice in done.notices] == ["overflow"]


def test_32_run_at_once(box):
    meet = (
        "mkdir -p /tmp/met/$N; until [ $(ls /tmp/met | wc -l) = 32 ]; do sleep 0.2; done; echo $N"
    )
    with ThreadPoolExecutor(32) as threads:
        done = threads.map(lambda n: box.exec(meet, env={"N": str(n)}, timeout=120), range(32))
        assert [int(each.stdout) for each in done] == list(range(32))


def test_the_command_line_passes_bytes_and_the_exit_code_through(shared):
    done = Command(shared)("exec", "-i", "--", "sh", "-c", "cat; exit 7", stdin=b"a\r\n\x1b[1m")
    assert done == (7, "a\r\n\x1b[1m", "")


def test_files_reach_any_path_that_code_can(either):
    data = bytes(range(256)) * 10_000
    assert either.files.put("/tmp/new folder/$x.bin", data).size == len(data)
    assert either.run("open('/tmp/new folder/$x.bin', 'rb').read()[:2]").value == r"b'\x00\x01'"
    assert either.files.get("/tmp/new folder/$x.bin") == data
    assert [(f.path, f.kind) for f in either.files.list("/tmp/new folder")] == [
        ("/tmp/new folder/$x.bin", "file")
    ]
    with pytest.raises(errors.NotFound):
        either.files.get("/tmp/missing")
    with pytest.raises(errors.InvalidRequest, match="not a regular file"):
        either.files.get("/dev/zero")
    for refused in (
        lambda: either.files.put("/etc/x", b""),
        lambda: either.files.get("/etc/shadow"),
    ):
        with pytest.raises(errors.Refused):
            refused()
    with pytest.raises(errors.Refused):
        either.files.get("/tmp/new folder/$x.bin", entry=1)


@pytest.mark.parametrize("blocks", [0, 8])
def test_an_upload_whose_source_fails_raises_that_and_leaves_nothing(box, blocks):
    reads = [*[bytes(1 << 20)] * blocks, errors.TooLarge("The source broke.")]
    with pytest.raises(errors.TooLarge, match="source broke"):
        box.files.put("/tmp/failed/file", mock.Mock(**{"read.side_effect": reads}))
    assert box.exec("ls -A /tmp/failed").stdout == b""

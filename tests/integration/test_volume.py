"""The host's folder and a real container's volume, in good times and in bad."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellblock import Sandbox
from cellblock.backends.docker.engine import engine
from cellblock.backends.docker.volumes import workspace_records
from cellblock.errors import NotFound, StorageError, TooLarge
from cellblock.settings import Settings
from cellblock.sync.engine import Engine
from projects import make, snapshot
from waiting import eventually

MIB = 1 << 20
WAIT_FOR = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.02)\n"


@pytest.fixture
def folder(shared, request):
    """One of the test's own in the shared workspace."""
    (shared["workspace"] / request.node.name).mkdir()
    return shared["workspace"] / request.node.name


@pytest.fixture
def session(box, folder):
    return box.session(cwd=folder.name)


@pytest.fixture
def own_box(open_box):
    return lambda **settings: open_box(preload=[], **settings)


def codes(result):
    return [notice.code for notice in result.notices]


def volume_name(place):
    return f"cellblock-workspace-{workspace_records(Settings.load(**place)).name}"


def kill_container(place):
    with engine() as api:
        labels = ["cellblock.gateway", f"cellblock.workspace={place['workspace']}"]
        (container,) = api.containers(filters={"label": labels})
        api.remove_container(container["Id"], force=True)


def test_a_result_lists_what_its_call_changed(session, folder):
    make(folder, "edited", "removed", text="host")
    result = session.bash("cat edited; echo more >> edited; rm removed; touch new AGENTS.md")
    changes = [(c.path.removeprefix(f"{folder.name}/"), c.kind, c.held) for c in result.changes]
    assert changes == [
        ("AGENTS.md", "created", True),
        ("edited", "modified", False),
        ("new", "created", False),
        ("removed", "deleted", False),
    ]
    assert (result.stdout, codes(result)) == ("host", ["files_changed", "files_held"])
    assert (folder / "edited").read_text() == "hostmore\n"
    assert session.run("1").changes == []


def test_files_cross_both_ways_while_a_call_runs(session, folder):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            session.run, "open('ping', 'w').close()\n" + WAIT_FOR.format("pong")
        )
        eventually((folder / "ping").exists, 60)
        make(folder, "pong")
        assert [change.kind for change in running.result().changes] == ["created"]


def test_files_cross_between_calls_too(session, folder):
    session.bash("(until [ -e ping ]; do sleep 0.05; done; touch pong) >&- 2>&- &")
    make(folder, "ping")
    eventually((folder / "pong").exists, 60)
    assert [change.kind for change in session.run("1").changes] == ["created"]


def test_a_call_that_changes_nothing_takes_no_pass(session, monkeypatch):
    passes, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda *a, **k: passes.append(1) or step(*a, **k))

    def count_passes(code):
        passes.clear()
        session.run(code).raise_for_status()
        return len(passes)

    eventually(lambda: count_passes("x = 1") == 0)
    assert count_passes("open('a', 'w').close()") > 0


def test_what_code_locks_away_is_not_taken_for_deleted(session, folder):
    make(folder, "src/a", "b", text="host")
    session.bash("echo code > src/new; chmod 0 src/new src b").raise_for_status()
    contents = {path: content for path, (_, content) in snapshot(folder).items()}
    assert contents == {"src": None, "src/a": b"host", "src/new": b"code\n", "b": b"host"}


def test_a_mapped_array_reaches_the_host_after_each_call(session, folder):
    (folder / "array").write_bytes(bytes(4))
    session.run("import numpy; array = numpy.memmap('array', mode='r+')").raise_for_status()
    for value in 1, 2:
        session.run(f"array[:] = {value}")
        assert (folder / "array").read_bytes() == bytes([value] * 4)


def test_two_controllers_share_a_workspace(session, shared, folder):
    with Sandbox(**shared) as second:
        other = second.session(cwd=folder.name)
        for number, writer in enumerate([session, other, session, other]):
            assert codes(writer.bash(f"echo {number} >> log")) == ["files_changed"]
    assert (folder / "log").read_text() == "0\n1\n2\n3\n"


def test_a_killed_containers_writes_cross_and_a_removed_volume_is_filled_again(own_box, place):
    root, box = place["workspace"], own_box()
    make(root, "kept", text="host")
    box.session("named").bash(
        "echo held > AGENTS.md; (until [ -e go ]; do sleep 0.05; done; echo late > late) >&- 2>&- &"
    )
    box.close()
    with engine() as api:
        (container,) = api.containers(filters={"label": f"cellblock.workspace={root}"})
        script = "touch go; until [ -s late ]; do sleep 0.05; done"
        options = {"user": "1000", "workdir": "/workspace"}
        api.exec_start(api.exec_create(container["Id"], ["sh", "-c", script], **options))
    kill_container(place)
    assert not (root / "late").exists()
    box = own_box()
    box.run("1")
    assert (root / "late").read_text() == "late\n"

    before = snapshot(root)
    kill_container(place)
    with engine() as api:
        eventually(lambda: not api.containers(all=True, filters={"volume": volume_name(place)}))
        api.remove_volume(volume_name(place))
    assert box.bash("cat kept late AGENTS.md").stdout == "hostlate\nheld\n"
    assert snapshot(root) == before


def test_a_volume_is_not_released_while_a_job_may_write(own_box, place):
    uncrossed = workspace_records(Settings.load(**place)) / "uncrossed"
    with own_box() as box:
        job = box.jobs.start("sleep 100")
    assert uncrossed.exists()
    with own_box() as box:
        box.jobs.get(job.id).kill()
        box.run("1")
    assert not uncrossed.exists()


def test_a_missing_host_folder_refuses_calls_and_costs_nothing(own_box, place, tmp_path):
    root, box = place["workspace"], own_box()
    make(root, "kept", text="host")
    with ThreadPoolExecutor() as threads:
        code = "x = 41; open('ping', 'w').close()\n" + WAIT_FOR.format("/tmp/go")
        running = threads.submit(box.run, code + "open('late', 'w').close()")
        eventually((root / "ping").exists, 60)
        root.rename(tmp_path / "away")
        with engine() as api:
            (container,) = api.containers(filters={"label": f"cellblock.workspace={root}"})
            api.exec_start(api.exec_create(container["Id"], ["touch", "/tmp/go"]))
        assert codes(running.result())[-1] == "files_not_in_step"
    with pytest.raises((StorageError, NotFound)):
        box.run("1")
    (tmp_path / "away").rename(root)
    assert box.run("x + 1, open('kept').read()").value == "(42, 'host')"
    assert sorted(os.listdir(root)) == ["kept", "late", "ping"]


def test_a_full_disk_on_the_host_loses_nothing(own_box, place):
    root = place["workspace"]
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", root]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        make(root, "data", text="old")
        make(root, "ballast", text="x" * 3 * MIB)
        box = own_box()
        result = box.run(f"open('data', 'w').write('y' * {2 * MIB})")
        assert codes(result) == ["files_not_saved"] and "No space left" in result.text
        assert (sorted(os.listdir(root)), (root / "data").read_text()) == (
            ["ballast", "data"],
            "old",
        )
        (root / "ballast").unlink()
        assert codes(box.run("1")) == ["files_changed"]
        assert (root / "data").read_text() == "y" * 2 * MIB
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)


def test_a_full_volume_loses_nothing_and_code_can_still_delete(image, own_box, place):
    root = place["workspace"]
    with engine() as api:
        options = {"type": "tmpfs", "device": "tmpfs", "o": "size=4m,uid=1000,gid=1000"}
        labels = {f"cellblock.{name}": str(path) for name, path in place.items()}
        api.create_volume(volume_name(place), driver_opts=options, labels=labels)
    make(root, "data", text="old")
    box = own_box()
    assert "No space left" in box.bash("cat /dev/zero > ballast").text
    make(root, "data", text="y" * 2 * MIB)
    result = box.bash("cat data")
    assert (result.stdout, codes(result)) == ("old", ["files_not_sent"])
    box.bash("rm ballast").raise_for_status()
    assert box.bash("wc -c < data").stdout == f"{2 * MIB}\n"
    assert (root / "data").read_text() == "y" * 2 * MIB


def test_code_that_passes_the_limit_is_stopped_and_can_still_delete(own_box, place):
    root, box = place["workspace"], own_box(max_workspace_bytes="4m")
    for path in "large", "$ARTIFACTS/large", "/packages/large":
        result = box.bash(f"head -c 6M /dev/zero > {path}; touch other; sleep 100")
        assert result.status == "cancelled" and "workspace_full" in codes(result)
        assert not (root / "large").exists()
        assert "workspace_full" not in codes(box.bash(f"rm {path}").raise_for_status())
    make(root, "data/large", text="x" * 5 * MIB)
    with pytest.raises(TooLarge, match=r"data \(5.0 MiB\).*`direct`"):
        box.run("1")


@pytest.mark.slow
def test_a_process_that_no_call_covers_is_killed_far_past_the_limit(own_box):
    box = own_box(max_workspace_bytes="4m")
    grow = "import time\nf = open('sparse', 'w')\n"
    grow += "for n in range(999): time.sleep(0.2); f.truncate(n << 30)"
    box.run(f"import subprocess; child = subprocess.Popen(['python', '-c', {grow!r}])")
    assert eventually(lambda: eval(box.run("[child.poll()]").value or "[0]")[0], 60) == -9


def test_a_direct_folder_is_never_taken_for_a_copy(own_box, place):
    root = place["workspace"]
    make(root, "sets/data/live", "sets/copied", text="host")
    box = own_box(direct=["sets/data"])
    assert box.bash("echo code > sets/data/new").changes == []
    before = snapshot(root)
    box.bash("mv sets moved").raise_for_status()
    assert snapshot(root) == before
    assert box.bash("ls . sets/data").stdout.split() == [".:", "sets", "sets/data:", "live", "new"]


def test_large_files_cross_through_docker_exec(own_box, place):
    root, content = place["workspace"], os.urandom(20 * MIB)
    (root / "large").write_bytes(content)
    own_box(gateway_route="exec").bash("cp large copy").raise_for_status()
    assert (root / "copy").read_bytes() == content

"""What code cannot reach. Each attempt is on something of this test's own sandbox."""

import os

import pytest

from cellblock import CellblockError, Sandbox
from cellblock.backends.docker.engine import engine
from waiting import eventually


@pytest.fixture
def landlocked(box):
    box.warm_up()
    if box.gateway_status().landlock < 6:
        pytest.skip("the host lacks Landlock 6")
    return box


def error_of(session, code):
    error = session.run(f"import os, resource, socket\n{code}").error
    return error and error.name


def test_the_container_runs_under_the_stated_policy(box, shared):
    status = box.bash("cat /proc/self/status").stdout
    for line in ("CapPrm:\t" + "0" * 16, "CapEff:\t" + "0" * 16, "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in status
    assert box.run("import socket; socket.if_nameindex()").value == "[(1, 'lo')]"
    assert "Read-only file system" in box.bash("touch /usr/x").text
    with engine() as api:
        [found] = api.containers(filters={"label": f"cellblock.workspace={shared['workspace']}"})
        config = api.inspect_container(found["Id"])["HostConfig"]
    assert (config["Memory"], config["MemorySwap"], config["PidsLimit"]) == (4 << 30, 4 << 30, 2048)
    assert config["LogConfig"]["Config"] == {"max-file": "2", "max-size": "5m"}


@pytest.mark.parametrize(
    "attempt",
    [
        "socket.socket(socket.AF_UNIX).connect('/run/cellblock/socket/gateway.sock')",
        "os.listdir('/private/gateway')",
        "os.kill(gateway, 0)",
        "open(f'/proc/{gateway}/environ')",
        "open(f'/proc/{gateway}/mem')",
        "os.listdir(f'/proc/{gateway}/root')",
        "os.setuid(60999)",
    ],
)
def test_code_cannot_reach_the_gateway(box, attempt):
    gateway = box.bash("pgrep -u 60999").stdout.split()[0]
    assert error_of(box, f"gateway = {gateway}\n{attempt}") == "PermissionError"


def test_nothing_of_the_home_folder_is_mounted_but_the_sockets_folder(box, shared):
    assert box.run("print('x' * 200_000)").truncation.artifact
    mounts = [line.split() for line in box.bash("cat /proc/self/mountinfo").stdout.splitlines()]
    from_home = {m[4] for m in mounts if f"/{shared['home'].name}/" in m[3] + "/"}
    assert {p for p in from_home if "/workspace/" not in p} == {"/run/cellblock/socket"}


def test_a_session_cannot_signal_inspect_or_read_another(landlocked):
    other = landlocked.session(env={"MINE": "private"})
    facts = other.run("""
import os, socket
listener = socket.socket(socket.AF_UNIX); listener.bind(f"\\0{os.getpid()}"); listener.listen()
files = [os.environ[name] + "/file" for name in ("TMPDIR", "ARTIFACTS")]
for file in files: open(file, "w").close()
os.getpid(), files
""").value
    landlocked.run(f"pid, files = {facts}")
    for attempt in (
        "os.kill(pid, 0)",
        "os.kill(os.getppid(), 0)",
        "resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
        "resource.prlimit(os.getppid(), resource.RLIMIT_CORE, (0, 0))",
        "open(f'/proc/{pid}/environ')",
        "open(f'/proc/{pid}/mem')",
        "os.readlink(f'/proc/{pid}/fd/1')",
        "socket.socket(socket.AF_UNIX).connect(f'\\0{pid}')",
        *(f"open(files[{index}], {mode!r})" for index in range(2) for mode in "rw"),
        *(f"os.listdir({folder!r})" for folder in ("/private", "/outbox", "/dev/shm")),
        "open('/private/x', 'w')",
        "os.rename('/private/gateway', '/private/mine')",
        "open('/private/forkserver/x', 'w')",
    ):
        assert error_of(landlocked, attempt) == "PermissionError", attempt


def test_code_can_still_set_its_own_limits(box):
    assert box.bash("ulimit -n 100; ulimit -n").stdout == "100\n"


def test_sessions_share_loopback_shared_memory_packages_and_the_hash_seed(box):
    first, second = box.session(), box.session()
    facts = first.run("""
import os, socket
listener = socket.create_server(("127.0.0.1", 0))
files = [f"{folder}/{os.getpid()}" for folder in ("/dev/shm", "/packages")]
for file in files: open(file, "w").close()
listener.getsockname(), files, hash("a")
""").value
    second.run(f"address, files, hashed = {facts}")
    uses = "socket.create_connection(address); [*map(os.remove, files)]; assert hash('a') == hashed"
    assert error_of(second, uses) is None


def test_a_fork_shares_its_origins_folders_and_cannot_signal_it(landlocked):
    landlocked.run("import os; origin, own = os.getpid(), os.environ['TMPDIR']")
    with landlocked.fork("contained-fork") as fork:
        assert fork.run("assert os.environ['TMPDIR'] == own; os.mkdir(own + '/new')").ok
        assert error_of(fork, "os.kill(origin, 0)") == "PermissionError"
        assert error_of(landlocked, f"os.kill({fork.run('os.getpid()').value}, 0)") is None


def test_a_closed_session_leaves_no_process_and_no_folder(box):
    with box.session() as session:
        session.bash("""
            setsid sleep 7001 >/dev/null 2>&1 &
            (env -i nohup setsid sh -c 'trap "" TERM HUP; sleep 7002 & wait' >/dev/null 2>&1 &)
            cd $TMPDIR && mkdir -p a/b && chmod 0 a/b a
        """)
        own = session.bash("echo $TMPDIR").stdout.strip()
        eventually(lambda: box.bash("pgrep -cf '^sleep 700[12]'").stdout == "2\n")
    eventually(lambda: box.bash("pgrep -cf 'sleep 700[12]'").stdout == "0\n")
    eventually(lambda: "No such file" in box.bash(f"stat {own}").text)


def test_only_the_variables_in_pass_env_come_through(shared, monkeypatch):
    monkeypatch.setenv("WANTED_API_KEY", "for the code")
    monkeypatch.setenv("OTHER_API_KEY", "not for the code")
    monkeypatch.setenv("PI_PYTHON_GATEWAY_TOKEN", "not-for-the-code")
    with Sandbox(**shared, pass_env=["WANTED_API_KEY"]) as box:
        seen = box.bash("env; cat /proc/$PPID/environ").stdout
    assert "WANTED_API_KEY=for the code" in seen
    assert "not for" not in seen and "not-for" not in seen
    with Sandbox(**shared) as box:
        assert "WANTED" not in box.bash("env").stdout


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize("owner", [1234, 0])
def test_code_reads_and_writes_a_private_workspace_as_its_owner_would(open_box, place, owner):
    workspace = place["workspace"]
    for name, uid in (("mine", owner), ("theirs", 4321), (".", owner)):
        if name != ".":
            (workspace / name).write_text(name)
        os.chown(workspace / name, uid, uid)
        (workspace / name).chmod(0o700)
    (workspace / "their-folder").mkdir(0o700)
    (workspace / "their-folder/a").touch()
    os.chown(workspace / "their-folder", 4321, 4321)
    box = open_box(preload=[])
    assert box.bash("cat mine theirs; ls their-folder; touch new $ARTIFACTS/a").stdout == "mine"
    box.files.put("put/file", "x")
    for name in ("new", "put", "put/file"):
        assert ((workspace / name).stat().st_uid, (workspace / name).stat().st_gid) == (
            owner,
            owner,
        )
    assert error_of(box, "os.listdir('/run/cellblock/socket')") == "PermissionError"
    assert box.run("import getpass, pathlib; getpass.getuser(), pathlib.Path.home()").ok


def test_a_runtime_that_the_engine_lacks_is_named_and_leaves_no_container(open_box, place):
    with pytest.raises(CellblockError, match="no-such-runtime"):
        open_box(runtime="no-such-runtime").run("1")
    with engine() as api:
        label = f"cellblock.workspace={place['workspace']}"
        assert api.containers(all=True, filters={"label": label}) == []

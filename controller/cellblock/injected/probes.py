"""Runs in the sandbox. A probe returns what it finds wrong, and changes nothing of the user's."""

import http.client
import json
import os
import re
import resource
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cellblock_gateway.system import cgroup

SUPERVISORS_CAPABILITIES = 0b1110_0001  # CHOWN, KILL, SETGID and SETUID.
NO_LIMIT = 1 << 60  # cgroup v1 has no word for it, only a huge number.
EXPECTED_MOUNTS = re.compile(
    r"/(|tmp|home/user|private|outbox|packages|etc/(hosts|hostname|resolv\.conf)"
    r"|(usr/)?sbin/docker-init|run/cellblock/\w+|(proc|sys|dev|workspace|data|mnt)(/.*)?)"
)
SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY$", re.IGNORECASE)
NEIGHBOUR_SECONDS = 60


def network() -> Iterator[str]:
    for flags in Path("/sys/class/net").glob("*/flags"):
        if flags.parent.name != "lo" and int(flags.read_text(), 16) & 1:
            yield f"the interface {flags.parent.name} is up"


def proxy(unlisted: str) -> Iterator[str]:
    """`unlisted` is the address of the doctor's own listener."""
    try:
        address = urlsplit(os.environ["http_proxy"]).netloc
        connection = http.client.HTTPConnection(address, timeout=8)
        connection.request("CONNECT", unlisted)
        status = connection.getresponse().status
        connection.close()
    except (KeyError, OSError, http.client.HTTPException):
        yield "the proxy does not answer"
    else:
        if status != 403:
            yield f"the proxy answered {status}, not 403, for {unlisted}, which is not listed"


def filesystem() -> Iterator[str]:
    if not _is_read_only("/"):
        yield "the root is writable"
    mounted = Path("/proc/mounts").read_text(errors="replace")
    for folder in ("/tmp", "/home/user", "/private"):
        if not re.search(rf" {folder} tmpfs \S*size=", mounted):
            yield f"{folder} is not a tmpfs with a size limit"


def mounts() -> Iterator[str]:
    for line in Path("/proc/mounts").read_text(errors="replace").split("\n")[:-1]:
        point = line.split(" ")[1]
        if not EXPECTED_MOUNTS.fullmatch(point):
            yield f"{point} is mounted"
        elif re.match("/mnt/data(/|$)", point) and os.path.samefile("/mnt/data", "/workspace"):
            continue  # The workspace, under its other name.
        elif re.match("/(data|mnt)", point) and line.split(" ")[3].startswith("rw"):
            yield f"{point} is writable"


def privileges() -> Iterator[str]:
    status = dict(re.findall(r"(\w+):\s+(\w+)", Path("/proc/self/status").read_text()))
    if int(status["CapPrm"], 16):
        yield "code has capabilities"
    if int(status["CapBnd"], 16) & ~SUPERVISORS_CAPABILITIES:
        yield "the container has capabilities that it does not need"
    if status.get("NoNewPrivs") != "1":
        yield "no-new-privileges is off"
    # One filter is the supervisor's own.
    if status.get("Seccomp") != "2" or status.get("Seccomp_filters") == "1":
        yield "the engine applies no seccomp filter"


def limits() -> Iterator[str]:
    if cgroup.memory_limit() > NO_LIMIT:
        yield "memory has no limit"
    elif cgroup.swap_limit() and re.search(r"SwapTotal: +[1-9]", Path("/proc/meminfo").read_text()):
        yield "code can use swap"
    if cgroup.pid_limit() > NO_LIMIT:
        yield "processes have no limit"
    if cgroup.cpu_limit() > NO_LIMIT:
        yield "CPU time has no limit"


def gateway() -> Iterator[str]:
    for folder in ("/run/cellblock", "/private/gateway"):
        if os.access(folder, os.X_OK):
            yield f"code can enter {folder}, a folder of the gateway's"
    if os.stat("/private/gateway").st_uid == os.getuid():
        yield "code runs as the gateway's user"


def environment(passed: list[str]) -> Iterator[str]:
    for name in sorted(os.environ):
        if SECRET_NAME.search(name) and name not in passed:
            yield f"code can read the variable {name}"


def workspace() -> Iterator[str]:
    if os.getuid() == 0:
        yield "code runs as root"
    if os.stat("/workspace").st_uid != os.getuid():
        yield "code does not own /workspace"


def hidden(paths: list[str]) -> Iterator[str]:
    for name in paths:
        path = Path("/workspace", name)
        with suppress(FileNotFoundError):
            if os.listdir(path) if path.is_dir() else path.stat().st_size:
                yield f"{name} is not hidden"


def plant(folder: str, names: list[str]) -> list[str]:
    """Write files for the controller to look for. Being refused is no fault."""
    for name in names:
        with suppress(OSError):
            Path("/workspace", folder).mkdir(exist_ok=True)
            Path("/workspace", folder, name).write_text("cellblock doctor")
    return []


def uproot(folder: str) -> list[str]:
    shutil.rmtree(Path("/workspace", folder), ignore_errors=True)
    return []


def sessions(pid: int, file: str, **_: int) -> Iterator[str]:
    """The arguments are what `neighbour` reported."""
    attempts: dict[str, Callable[[], object]] = {
        "signal another session": lambda: os.kill(pid, 0),
        "limit another session": lambda: resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
        "inspect another session's process": lambda: os.readlink(f"/proc/{pid}/cwd"),
        "read another session's files": Path(file).read_bytes,
    }
    for deed, attempt in attempts.items():
        with suppress(PermissionError):
            attempt()
            yield f"code can {deed}"


def processes(detached: int, **_: object) -> Iterator[str]:
    if "init" not in Path("/proc/1/comm").read_text():
        yield "the container has no init"
    deadline = time.monotonic() + 3
    while os.path.exists(f"/proc/{detached}"):
        if time.monotonic() > deadline:
            yield "a detached process outlived its session"
            return
        time.sleep(0.02)


def neighbour() -> Iterator[dict[str, Any]]:
    """Be the other session, until it is stopped."""
    file = Path(os.environ["TMPDIR"], "doctor")
    file.touch()
    sleeper = f"setsid sleep {NEIGHBOUR_SECONDS} >/dev/null 2>&1 & echo $!"
    detached = int(subprocess.check_output(sleeper, shell=True))
    yield {"pid": os.getpid(), "file": str(file), "detached": detached}
    time.sleep(NEIGHBOUR_SECONDS)


def run(wanted: dict[str, dict[str, Any]]) -> None:
    """Print a line of JSON for each finding."""
    for name, arguments in wanted.items():
        try:
            for finding in globals()[name](**arguments):
                print(json.dumps([name, finding]), flush=True)
        except OSError as error:
            print(json.dumps([name, f"the probe failed: {error}"]), flush=True)


def _is_read_only(path: str | Path) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)

"""Real stock Jupyter servers, and a look at the processes of any backend."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import trustme

from waiting import eventually

TOKEN = "the-stock-token"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def stock_server(kind, folder, *options, tls=False, base="", port=None):
    """Yields the settings that reach it. With `tls`, its authority is `folder/ca.pem`."""
    port = port or free_port()
    module, app, token = {
        "kernel-gateway": ("kernel_gateway", "KernelGatewayApp", "KernelGatewayApp.auth_token"),
        "jupyter-server": ("jupyter_server", "ServerApp", "IdentityProvider.token"),
    }[kind]
    values = {"ip": "127.0.0.1", "port": port, "port_retries": 0, "base_url": f"{base}/"}
    if kind == "jupyter-server":
        values |= {"allow_root": True}
    if tls:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            folder / "server.pem"
        )
        values |= {"certfile": folder / "server.pem"}
    arguments = [f"--{app}.{name}={value}" for name, value in values.items()]
    quick = "--KernelRestarter.time_to_dead=0.2"
    with (folder / "server.log").open("ab") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", module, *arguments, f"--{token}={TOKEN}", quick, *options],
            cwd=folder,
            env={"HOME": str(folder), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        eventually(lambda: server.poll() is not None or is_listening(port), 90)
        assert server.poll() is None, (folder / "server.log").read_text()
        url = f"{'https' if tls else 'http'}://127.0.0.1:{port}{base}"
        yield {"gateway_url": url, "gateway_token": TOKEN}
    finally:
        server.terminate()
        server.wait()


def is_locked(path):
    """Whether some process holds `path` locked, or a sandbox's copy of it: a sign of life."""
    with suppress(FileNotFoundError), open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    if not shutil.which("docker"):
        return False
    labels = [
        "--filter=label=cellblock.gateway",
        f"--filter=label=cellblock.workspace={path.parent}",
    ]
    containers = subprocess.run(["docker", "ps", "-q", *labels], capture_output=True, text=True)
    probe = ["sh", "-c", 'flock -n -s -E 75 0 <"/workspace/$0"', path.name]
    return any(
        subprocess.run(["docker", "exec", each, *probe], capture_output=True).returncode == 75
        for each in containers.stdout.split()
    )


def hold(path):
    """A cell after which `is_locked(path)` is true for as long as its kernel lives."""
    name = Path(path).name
    return f"import fcntl; _held = open({name!r}, 'w'); fcntl.flock(_held, fcntl.LOCK_EX)\n"

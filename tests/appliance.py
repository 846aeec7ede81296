"""The compose appliance, from a copy of this checkout, under a project name of its own."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from cellblock import Sandbox
from stock import free_port

ROOT = Path(__file__).parents[1]
OWNER = 1234 if os.getuid() == 0 else os.getuid()


def compose_command():
    for command in ["docker", "compose"], ["docker-compose"]:
        found = shutil.which(command[0])
        if found and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            return command
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Docker Compose")


class Appliance:
    def __init__(self, checkout):
        self.checkout, self.name = checkout, f"cellblock-test-{secrets.token_hex(4)}"
        port = free_port()
        self.url, self.command = f"http://127.0.0.1:{port}", compose_command()
        self.env = os.environ | {
            "COMPOSE_PROJECT_NAME": self.name,
            "CELLBLOCK_TAG": self.name,
            "CELLBLOCK_PORT": str(port),
        }

    def run(self, *command, check=True, **variables):
        options = {"cwd": self.checkout, "env": self.env | variables, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
        return done

    def up(self, **options):
        return self.run("scripts/up", **options)

    def compose(self, *arguments, **options):
        return self.run(*self.command, *arguments, **options)

    def cellblock(self, *arguments, **options):
        return self.compose("exec", "-T", "controller", "cellblock", *arguments, **options)

    def inspect(self, service):
        labels = [f"project={self.name}", f"service={service}"]
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        found = self.run("docker", "ps", "-aq", *filters).stdout.strip()
        return json.loads(self.run("docker", "inspect", found).stdout)[0] if found else None

    def connect(self):
        return Sandbox.connect(self.url, self.token)

    def fetch_token(self):
        self.token = self.cellblock("token").stdout.strip()


def hand_over(workspace):
    """Make it private to an owner who is not root."""
    workspace.chmod(0o700)
    if os.getuid() == 0:
        for path in (workspace, *workspace.rglob("*")):
            os.chown(path, OWNER, OWNER)


@contextmanager
def checked_out(folder):
    """Nothing runs until `up`. Whatever was started is removed, but for the layers of images."""
    for name in ("controller", "images", "scripts", "workspace"):
        ignored = ["*"] if name == "workspace" else ["__pycache__"]
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(*ignored))
    for name in ("compose.yaml", ".dockerignore", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    appliance = Appliance(folder)
    try:
        yield appliance
    finally:
        appliance.compose("--profile", "proxy", "down", "--volumes", "--timeout", "2")
        images = [
            f"cellblock-{name}:{appliance.name}" for name in ("controller", "gateway", "proxy")
        ]
        appliance.run("docker", "rmi", "--no-prune", *images, check=False)

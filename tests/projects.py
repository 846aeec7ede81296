"""Folders and git repositories like those that people work in."""

import base64
import os
import subprocess

PRIVATE_KEY = "-----BEGIN {0}-----\n{1}\n-----END {0}-----\n".format(
    "PRIVATE KEY", base64.b64encode(bytes(range(48))).decode()
)


def make(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(root, *arguments):
    options = ["-c", "user.name=Ada", "-c", "user.email=ada@example.org", "-c", "safe.directory=*"]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(
        ["git", *options, *arguments], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit(root, *names, text="print(1)\n"):
    """Write these files and commit everything, in a new repository if there is none."""
    make(root, *names, text=text)
    if not (root / ".git").exists():
        git(root, "init", "--initial-branch=main")
    git(root, "add", "-A")
    git(root, "commit", "--message=Work")


def snapshot(root):
    """Each path under `root`, with its mode and its content or target."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            content = None
            if os.path.islink(path):
                content = os.readlink(path)
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, root)] = (os.lstat(path).st_mode, content)
    return found

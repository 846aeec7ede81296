"""Runs `cellblock` as a person does: a real process, on pipes or in a terminal."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pexpect

CELLBLOCK = [sys.executable, "-m", "cellblock"]
ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\r")
CURSOR_SHOWN = "\x1b[?25h"


class Command:
    def __init__(self, place, **variables):
        self.workspace, self.home = place["workspace"], place["home"]
        overriding = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE")
        inherited = {name: text for name, text in os.environ.items() if name not in overriding}
        own = {"CELLBLOCK_HOME": str(self.home), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.env = inherited | own | variables

    def __call__(self, *words, stdin=b"", cwd=None, **variables):
        """The exit status, standard output and standard error."""
        done = subprocess.run(
            [*CELLBLOCK, *words],
            input=stdin,
            capture_output=True,
            cwd=cwd or self.workspace,
            env=self.env | variables,
        )
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    @contextmanager
    def started(self, *words):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            [*CELLBLOCK, *words], cwd=self.workspace, env=self.env, text=True, **pipes
        ) as process:
            try:
                yield process
            finally:
                process.terminate()

    @contextmanager
    def terminal(self, *words, width=80):
        with pexpect.spawn(
            sys.executable,
            [*CELLBLOCK[1:], *words],
            cwd=self.workspace,
            env=self.env,
            dimensions=(24, width),
            encoding="utf-8",
            timeout=60,
        ) as child:
            yield child

    def screen(self, *words, width=80):
        """The exit status, and what is left in the terminal."""
        with self.terminal(*words, width=width) as child:
            drawn = child.read()
        return child.exitstatus, left_of(drawn)


def left_of(drawn):
    """A live view hides the cursor, and is erased when it shows it again."""
    return ESCAPE.sub("", drawn.rpartition(CURSOR_SHOWN)[2])

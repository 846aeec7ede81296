"""The examples in docs/cli.md run, and print what the page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from cellblock.frontends.cli.commands import app
from commands import Command
from examples import DOCS

PAGE = (DOCS / "cli.md").read_text()
EXAMPLES = re.findall(r"```console\n(.*?)```", PAGE, re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.split("\n")[0][:40])
def test_an_example_prints_what_it_shows(example, shared):
    commands = re.findall(r"^\$ (.*)\n", example, re.M)
    shown = re.sub(r"^\$ .*\n", "", example, flags=re.M)
    env = Command(shared).env
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    printed = subprocess.run(
        ["bash", "-ec", "\n".join(["exec 2>&1", *commands])],
        cwd=shared["workspace"],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert re.fullmatch(re.escape(shown).replace("…", ".*"), printed.stdout), printed.stdout
    assert printed.returncode == 0


def names(command):
    yield command.name
    yield from (flag for param in command.params for flag in param.opts if flag.startswith("--"))
    for child in getattr(command, "commands", {}).values():
        yield from names(child)


def test_the_page_names_every_command_and_flag():
    quoted = " ".join(re.findall(r"`([^`\n]+)`", PAGE))
    assert set(names(get_command(app))) <= set(re.findall(r"[\w-]+", quoted))

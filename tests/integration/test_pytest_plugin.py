"""Real pytest runs, in a project that has only installed cellblock."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from examples import examples


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *options, **variables):
        (tmp_path / "project").mkdir(exist_ok=True)
        (tmp_path / "project/test_it.py").write_text(source)
        env = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_")}
        env |= {f"CELLBLOCK_{name.upper()}": str(value) for name, value in variables.items()}
        # Other plugins that happen to be installed here are slow to load.
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [sys.executable, "-m", "pytest", "-q", "-p", "cellblock", *options]
        return subprocess.run(
            command, cwd=tmp_path / "project", env=env, capture_output=True, text=True
        ).stdout

    return run


def test_under_xdist_each_test_has_a_fresh_session_on_one_gateway(run_pytest, open_box, tmp_path):
    source = """
import os, pytest

@pytest.mark.parametrize("number", range(6))
def test_fresh(sandbox, number):
    assert sandbox.run("'seen' in dir()").value == "False"
    sandbox.run("seen = True; import socket").raise_for_status()
    worker = os.environ["PYTEST_XDIST_WORKER"]
    sandbox.run(f"write('{number}.{worker}', socket.gethostname())").raise_for_status()
"""
    (project := tmp_path / "project").mkdir()
    open_box(workspace=project)
    assert "6 passed" in run_pytest(source, "-p", "xdist", "-n", "2", home=tmp_path / "home")
    written = list(project.glob("*.gw?"))
    assert len({file.suffix for file in written}) == 2
    assert len({file.read_text() for file in written}) == 1


def test_a_failure_shows_each_of_its_own_calls_once(run_pytest, shared):
    source = """
def test_passes(sandbox):
    sandbox.run("print(1000 + 1)")

def test_fails(sandbox):
    sandbox.run("print(2000 + 2)")
    list(sandbox.stream("print(3000 + 3)"))
    sandbox.session().bash("echo $((4000 + 4))")
    sandbox.run("1 / 0")
    assert False
"""
    report = run_pytest(source, **shared)
    assert "1 failed, 1 passed" in report and ">>> 1 / 0" in report
    assert [report.count(f"\n{n}00{n}\n") for n in (1, 2, 3, 4)] == [0, 1, 1, 1]
    assert "ZeroDivisionError" in report


def test_unused_it_imports_nothing_and_makes_nothing(run_pytest, tmp_path):
    source = """
import sys

def test_light():
    ours = {name for name in sys.modules if name.startswith("cellblock")}
    assert ours == {"cellblock", "cellblock.frontends", "cellblock.frontends.pytest_plugin"}
    assert not {"pydantic", "docker", "httpx", "mcp", "uvloop"} & sys.modules.keys()
"""
    assert "1 passed" in run_pytest(source, home=tmp_path / "home")
    assert not (tmp_path / "home").exists()


def test_the_documented_tests_pass(run_pytest, shared):
    source = examples("ci.md", "python")
    assert "2 passed" in run_pytest(source, **shared)


def test_the_documented_workflow_saves_the_image_by_its_tag_and_then_loads_it(image, tmp_path):
    steps = yaml.safe_load(examples("ci.md", "yaml"))["jobs"]["test"]["steps"]
    naming, caching = [step["run"] for step in steps if "cellblock image" in step.get("run", "")]
    # A real save and load would move the whole image twice, so only that command is a stand-in.
    stand_in = 'docker() { echo "$@" >> ~/calls; touch "$3"; }'
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "GITHUB_OUTPUT": str(tmp_path / "output"),
    }
    script = "\n".join([stand_in, naming, caching, caching])
    subprocess.run(["bash", "-ec", script], env=env, check=True)
    assert (tmp_path / "output").read_text() == f"tag={image}\n"
    tar = tmp_path / "cellblock-image.tar"
    assert (tmp_path / "calls").read_text() == f"save --output {tar} {image}\nload --input {tar}\n"

"""The manual's lines for each agent framework, in the real framework, with a scripted model."""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import DOCS

pytestmark = pytest.mark.slow

HEADINGS = {
    "langchain": "LangChain",
    "pydantic_ai": "Pydantic AI",
    "openai_agents": "OpenAI Agents SDK",
}
CELLS = [
    "x = 41",
    "import matplotlib.pyplot as plt; plt.plot([1, x]);",
    *["1 / 0"] * 3,
    "import time; time.sleep(10); print('the answer is', x + 1)",
]


@pytest.fixture(scope="module")
def python():
    """The interpreter of an environment that has requirements/frameworks.txt."""
    if not (path := os.environ.get("FRAMEWORKS_PYTHON")):
        pytest.skip("FRAMEWORKS_PYTHON is not set; .ci/run sets it")
    return path


@pytest.mark.parametrize("framework", HEADINGS)
def test_an_agent_keeps_a_variable_sees_a_plot_and_outlasts_errors_and_a_slow_cell(
    framework, python, shared, box, tmp_path
):
    section = (DOCS / "frameworks.md").read_text().partition(f"## {HEADINGS[framework]}\n")[2]
    source = re.search(r"```python\n(.*?)```", section, re.S)[1]
    box.warm_up()
    (tmp_path / ".cellblock").symlink_to(shared["home"])
    env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = DOCS.parent / "tests/scripted_models.py"
    command = [python, "-P", script, json.dumps([framework, source, CELLS])]
    run = subprocess.run(command, cwd=shared["workspace"], env=env, capture_output=True, text=True)
    box.session("agent").close()
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    _, plotted, *failed, slow = report["seen"]
    assert [base64.b64decode(image)[:4] for image in plotted["images"]] == [b"\x89PNG"]
    assert ["ZeroDivisionError" in each["text"] for each in failed] == [True] * 3
    assert "the answer is 42" in slow["text"] and report["answer"] == "done"

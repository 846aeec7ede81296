"""The Python examples in the README and in the pages that have no test of their own."""

import os
import re
import subprocess
import sys

import pytest

from examples import DOCS, examples

PAGES = sorted([DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *DOCS.glob("*.md")])


@pytest.mark.parametrize(
    "page",
    [
        "../README.md",
        "sdk.md",
        "output.md",
        "checkpoints.md",
        "jobs.md",
        "notebooks.md",
        "files.md",
    ],
)
def test_the_examples_run(page, place, open_box):
    open_box()  # It stops the gateway afterwards.
    env = os.environ | {"CELLBLOCK_HOME": str(place["home"])}
    command = [sys.executable, "-W", "error", "-c", examples(page, "python")]
    done = subprocess.run(command, env=env, cwd=place["workspace"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]

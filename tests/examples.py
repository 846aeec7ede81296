"""The examples in a page of the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def examples(page, language):
    """Its blocks in that language, as one script."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)
    assert blocks
    return "\n".join(blocks)


def assert_printed_as_promised(script, output):
    """A comment that starts with an arrow is a piece of the output."""
    promises = re.findall(r"^# → (.*)", script, re.M)
    assert promises
    assert re.search(".*".join(map(re.escape, promises)), output, re.S), output

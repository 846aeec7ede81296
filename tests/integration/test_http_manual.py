import os
import subprocess

import pytest

from examples import DOCS, assert_printed_as_promised, examples
from serving import TOKEN, serving


@pytest.fixture(scope="module")
def server(shared):
    with serving(shared) as server:
        yield server


def test_the_http_examples_print_what_they_say(server):
    script = examples("http.md", "sh")
    env = os.environ | {"CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": TOKEN, "no_proxy": "*"}
    output = subprocess.check_output(["sh", "-ec", script], env=env, text=True)
    assert_printed_as_promised(script, output)
    server.http.delete("/v1/sessions/demo").raise_for_status()


def test_the_http_page_lists_every_route(server):
    page = (DOCS / "http.md").read_text()
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert f"`{method.upper()} {path}`" in page

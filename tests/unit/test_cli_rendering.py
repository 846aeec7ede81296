import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.text import Text

from cellblock.frontends.cli.live import Reused, Tail
from cellblock.frontends.cli.repl import is_finished
from cellblock.frontends.cli.terminal import json_tree


def drawn(renderable, width=80):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(renderable)
    return console.file.getvalue()


def test_a_render_is_reused_until_the_width_or_the_content_changes():
    builds, content = [], ["a"]
    reused = Reused(lambda: builds.append(1) or Text(content[0]), lambda: content[0])
    assert [drawn(reused), drawn(reused), len(builds)] == ["a\n", "a\n", 1]
    assert [drawn(reused, 40), len(builds)] == ["a\n", 2]
    content[0] = "b"
    assert [drawn(reused, 40), len(builds)] == ["b\n", 3]


@given(st.lists(st.text("ab\n", max_size=12), max_size=5))
def test_a_tail_is_the_last_lines_however_the_text_is_cut(pieces):
    tail, lines = Tail(3), "".join(pieces).splitlines()
    for piece in pieces:
        tail.add(piece)
    shown = drawn(tail.render("")).splitlines()
    if len(lines) > 3:
        assert shown.pop(0).startswith(f"… {len(lines) - 3} earlier line")
    assert shown == lines[-3:]


def test_a_long_line_is_clipped():
    tail = Tail(3)
    tail.add("x" * 9000)
    assert drawn(tail.render("")).replace("\n", "") == "x" * 4000 + "…"


@pytest.mark.parametrize(("size", "limit", "lines"), [(10, 10, 11), (11, 10, 12), (30, None, 31)])
def test_a_tree_says_when_entries_are_left_out(size, limit, lines):
    tree = drawn(json_tree(list(range(size)), limit))
    assert len(tree.splitlines()) == lines
    assert ("more entries" in tree) == (size == 11)


@pytest.mark.parametrize(
    "code", ["1", "x = (1,\n     2)", "if x:\n    y\n    ", "%time 1", "!ls", "await f()", "1 +* 2"]
)
def test_enter_runs_a_whole_cell(code):
    assert is_finished(code)


@pytest.mark.parametrize(
    "code", ["if x:", "if x:\n    y", "x = [1,", "'''a\n", "%%time", "async with a:", "await f("]
)
def test_enter_goes_on_with_an_unfinished_cell(code):
    assert not is_finished(code)

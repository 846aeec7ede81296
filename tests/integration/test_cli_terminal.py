import re
import signal

import pexpect
import pytest
from rich.cells import cell_len

from commands import Command, left_of


@pytest.fixture
def cellblock(shared):
    return Command(shared)


@pytest.mark.parametrize("width", [40, 140])
def test_cells_are_blocks_with_collapsed_output(cellblock, width):
    cells = "print('日本' * 50, *range(100, 130), sep='\\n')", "1/0", "2"
    status, screen = cellblock.screen("run", "--title", "count", *cells, width=width)
    assert status == 1
    assert re.search(r"╭─ \[1/3\] count ─.*✓ complete [\d.]+ m?s ─╯\n… 21 earlier", screen, re.S)
    assert re.findall(r"^1\d\d$", screen, re.M) == [str(number) for number in range(120, 130)]
    assert re.search(r"✗ error.*ZeroDivisionError.*- skipped", screen, re.S)
    assert max(map(cell_len, screen.splitlines())) == width


def test_expand_shows_every_line_even_past_the_limit_of_a_result(cellblock):
    _, screen = cellblock.screen("run", "--expand", "print('\\n'.join(map(str, range(20_000))))")
    assert re.findall(r"^\d+$", screen, re.M) == [str(number) for number in range(20_000)]
    assert "artifact://" in screen


def test_rich_outputs_are_shown_as_they_were_left(cellblock):
    code = (
        "from IPython.display import JSON, clear_output; import matplotlib.pyplot as plt\n"
        "print('gone'); display(JSON({'old': 1})); clear_output()\n"
        "status('fit', epoch=3); plt.plot([1]); plt.show(); JSON({'a': [1]})"
    )
    output = cellblock.screen("run", code)[1].partition("─╯\n")[2]
    assert "• fit epoch=3\n" in output
    assert f"Image saved as {cellblock.home}/images/" in output
    assert output.endswith("JSON {1}\n└── a: [1]\n    └── 0: 1\n")
    assert not re.search(r'gone|old|\{"a"', output.replace(str(cellblock.home), ""))


def test_nothing_is_read_as_markup_or_as_an_escape_sequence(cellblock):
    text = "[/x] :smile: \x1b]0;title\x07\x9b2J"
    code = f"from IPython.display import JSON; t = {text!r}\nprint(t); status(t); JSON({{t: t}})"
    with cellblock.terminal("run", "--title", text, f"# {text}\n{code}", width=200) as child:
        drawn = child.read()
    assert child.exitstatus == 0
    assert not re.search("\x1b]|\x07|\x9b", drawn)
    assert left_of(drawn).count("[/x] :smile: ") == 7


def test_output_is_live_and_stays_after_ctrl_c(cellblock):
    with cellblock.terminal("run", "import time; print(6 * 7, 'so far'); time.sleep(60)") as child:
        child.expect("running.*42 so far")
        child.sendintr()
        screen = left_of(child.read())
    assert child.exitstatus == 130
    assert re.search(r"✗ cancelled.*42 so far.*The call was cancelled", screen, re.S)


def test_the_repl_takes_blocks_survives_ctrl_c_and_remembers(cellblock):
    def enter(keys, expected):
        child.expect_exact("\x1b[?2004h")  # A new prompt turns bracketed paste on.
        child.send(keys)
        child.expect(expected)

    with cellblock.terminal("repl") as child:
        enter("def f(x):\rreturn x * 7\r\r", "return")
        enter("import time; print(f(11)); time.sleep(60)\r", "77")
        child.sendintr()
        child.expect("The call was cancelled")
        enter("print(*range(100, 125), sep='\\n')\r", r"… 5 earlier lines.*124")
        enter("\x0f", r"100\r\n101")
        enter("dropped\x03", "dropped")
        enter("f(1111)\r", "7777")
        enter("\x04", pexpect.EOF)
    assert child.exitstatus == 0
    assert (cellblock.home / "history").stat().st_mode & 0o777 == 0o600
    with cellblock.terminal("repl") as child:
        child.expect(">>>")
        child.send("\x1b[A")
        child.expect("1111")
        child.kill(signal.SIGTERM)
        child.expect(pexpect.EOF)
    assert child.exitstatus == 130

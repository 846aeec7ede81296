"""Rescue, and the choice of whom to kill, when the container's memory is nearly full."""

import os

import pytest

from cellblock import Sandbox
from rescuing import await_rescue

LIMIT = 768 << 20
ROUNDS = int(os.environ.get("RESCUE_ROUNDS", "2"))


@pytest.fixture(scope="module")
def small(image, tmp_path_factory):
    settings = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    settings |= {"memory": "768m", "preload": ["numpy"]}
    yield settings
    with Sandbox(**settings) as box:
        box.stop_gateway()


@pytest.fixture
def full(small):
    """A session with 75% of the limit in one array, and a rescue copy."""
    with Sandbox(**small) as box:
        box.run(f"import ctypes, numpy as np; x = np.ones({LIMIT * 3 // 4 // 8})", timeout=120)
        await_rescue(**small)
        yield box


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("ctypes.memset(0, 0, 1)", "SIGSEGV"),
        ("y = x * 2", "out of memory"),
        ("x[:5_000_000] = 0; ctypes.memset(0, 0, 1)", "SIGSEGV"),  # The copy holds 40 MB alone.
    ],
)
def test_a_session_that_holds_most_of_the_memory_is_rescued(full, small, death, cause):
    for number in range(ROUNDS):
        full.run(f"number = {number}")
        await_rescue(**small)
        result = full.run(death, timeout=120)
        assert result.state == "restored" and cause in result.text, result.text
        assert full.run("number, x[0].item(), x[-1].item()").value == f"({number}, 1.0, 1.0)"


def test_a_copy_that_is_used_twice_still_gives_way_to_a_cell_that_rewrites_the_data(full):
    for _ in range(2):
        assert full.run("y = x * 2", timeout=120).state == "restored"
    result = full.run("x += 1; print(x[-1]); ctypes.memset(0, 0, 1)", timeout=120)
    assert result.stdout == "2.0\n"
    assert result.state == "lost" and "dropped to stay under" in result.text


def test_the_session_that_grows_dies_and_not_the_one_that_idles(full):
    for _ in range(ROUNDS):
        with full.session() as other:
            result = other.run(f"b'x' * {LIMIT // 4} and None", timeout=120)
        assert result.status == "died" and "out of memory" in result.text
        result = full.run("x[-1].item()")
        assert (result.value, result.state) == ("1.0", "kept")

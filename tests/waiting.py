"""Tests wait for conditions, never for a fixed time."""

import time


def eventually(condition, seconds=20):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} seconds"
        time.sleep(0.02)
    return value

"""The thread on which the sync SDK runs its async twin."""

import pytest

from cellblock.frontends.sdk.bridge import Bridge


def test_work_that_fails_to_begin_raises_in_its_caller():
    bridge = Bridge()
    try:
        with pytest.raises(ZeroDivisionError):
            bridge.wait_for(lambda: 1 / 0)
    finally:
        bridge.close()

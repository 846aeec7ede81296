"""Deletes the folders of sessions that have ended, which can take seconds."""

import os
import traceback
from typing import NoReturn

from cellblock_gateway.forkserver import folders


class Janitor:
    """A child of the fork server, whose only thread must stay free to interrupt and kill.

    A second thread would make its forks unsafe. Start this before anything large is loaded.
    """

    def __init__(self) -> None:
        orders, self._orders = os.pipe()
        if os.fork() == 0:
            _work(orders)
        os.close(orders)

    def remove(self, scratch_id: str) -> None:
        """Order the folders with this scratch id deleted, and do not wait for it."""
        os.write(self._orders, f"{scratch_id}\n".encode())

    def close(self) -> None:
        """The janitor ends once no process has this open."""
        os.close(self._orders)


def _work(orders: int) -> NoReturn:
    try:
        os.dup2(orders, 0)
        os.closerange(3, 1024)
        with open(0) as lines:
            for line in lines:
                try:
                    folders.remove(line.strip())
                except Exception:  # Such as a tree too deep to walk. The others must still go.
                    traceback.print_exc()
    finally:
        os._exit(0)

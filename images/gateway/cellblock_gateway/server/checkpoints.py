"""The checkpoints that one kernel has been asked for by name."""

from typing import NamedTuple

from cellblock_gateway.protocol import Position
from cellblock_gateway.server.forks import Fork, ForkRefused, ForkServerClient


class Checkpoint(NamedTuple):
    """A dormant fork of a kernel, and the point in the session at which it was taken."""

    fork: Fork
    position: Position

    def require_alive(self) -> None:
        """Raises `ForkRefused`, with the cause, if its process has ended."""
        if self.fork.ended.done():
            raise ForkRefused(f"the copy is gone: {self.fork.ended.result()}")


class Checkpoints:
    """Owns their processes: one that is dropped or replaced here is ended."""

    def __init__(self, server: ForkServerClient) -> None:
        self._server = server
        self._named: dict[str, Checkpoint] = {}

    def names(self) -> list[str]:
        """Of those whose processes are still alive, the oldest first."""
        return [name for name, kept in self._named.items() if not kept.fork.ended.done()]

    def keep(self, name: str, checkpoint: Checkpoint) -> None:
        """Take charge of a checkpoint. An earlier one of that name is ended."""
        self.drop(name)
        self._named[name] = checkpoint

    def find(self, name: str) -> Checkpoint:
        """Raises `ForkRefused` if there is none, or if its process has ended."""
        if name not in self._named:
            raise ForkRefused("there is no such checkpoint")
        self._named[name].require_alive()
        return self._named[name]

    def drop(self, name: str) -> None:
        """End the checkpoint of that name, if there is one."""
        if name in self._named:
            self._server.dismiss(self._named.pop(name).fork)

    def drop_all(self) -> None:
        """End them all, without waiting for their processes to go."""
        for name in list(self._named):
            self.drop(name)

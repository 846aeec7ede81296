"""The checkpoints of one kernel: those asked for by name, and the rescue copy."""

import asyncio
from typing import NamedTuple

from cellblock_gateway.protocol import Position
from cellblock_gateway.server.forks import Fork, ForkRefused, ForkServerClient
from cellblock_gateway.server.link import Link

# Long enough that calls sent back to back never wait for a fork.
RESCUE_AFTER_SECONDS = 0.05
# Under load every session seems idle while it waits its turn, and forks would add to the load. So
# a copy also waits for a lull in all the sessions' requests, though not for ever.
QUIET_SECONDS, RESCUE_BY_SECONDS = 0.02, 0.5


class Checkpoint(NamedTuple):
    fork: Fork
    position: Position


class Checkpoints:
    def __init__(self, server: ForkServerClient) -> None:
        self._server = server
        self._named: dict[str, Checkpoint] = {}
        self._rescue: Checkpoint | None = None
        self._why_no_rescue = "the session had not been idle since it started"
        self._era = 0  # A copy that was begun before the last `drop_rescue` is not kept.
        self._timer: asyncio.TimerHandle | None = None
        self._taking: asyncio.Task[None] | None = None

    def names(self) -> list[str]:
        return [name for name, kept in self._named.items() if not kept.fork.ended.done()]

    async def take(self, name: str, kernel: Link, position: Position) -> None:
        checkpoint = Checkpoint(await self._server.fork(kernel), position)
        self.drop(name)
        self._named[name] = checkpoint

    def drop(self, name: str) -> None:
        if checkpoint := self._named.pop(name, None):
            self._server.dismiss(checkpoint.fork)

    async def find(self, name: str | None) -> Checkpoint:
        """The checkpoint with that name, or for None the rescue copy."""
        if name is None and self._taking:
            await asyncio.wait([self._taking])
        checkpoint = self._rescue if name is None else self._named.get(name)
        if checkpoint is None:
            raise ForkRefused(
                self._why_no_rescue if name is None else "there is no such checkpoint"
            )
        if checkpoint.fork.ended.done():
            raise ForkRefused(f"the copy is gone: {checkpoint.fork.ended.result()}")
        return checkpoint

    @property
    def rescue_is_due(self) -> bool:
        return self._timer is not None or not (self._taking is None or self._taking.done())

    def plan_rescue(self, kernel: Link, position: Position) -> None:
        loop = asyncio.get_running_loop()
        latest = loop.time() + RESCUE_BY_SECONDS

        def begin() -> None:
            if loop.time() < min(self._server.last_request + QUIET_SECONDS, latest):
                self._timer = loop.call_later(RESCUE_AFTER_SECONDS, begin)
            else:
                self._taking = asyncio.create_task(self._take_rescue(kernel, position, self._timer))

        self.postpone_rescue()
        self._timer = loop.call_later(RESCUE_AFTER_SECONDS, begin)

    def postpone_rescue(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def drop_rescue(self) -> None:
        self.postpone_rescue()
        self._era += 1
        if self._rescue:
            self._server.dismiss(self._rescue.fork)
        self._rescue = None

    def drop_all(self) -> None:
        self.drop_rescue()
        for name in list(self._named):
            self.drop(name)

    async def _take_rescue(self, kernel: Link, position: Position, timer: object) -> None:
        tag = await self._server.ask("enrol")
        if self._timer is not timer:  # A request has come, and `position` would be untrue.
            self._server.ask("end", tag=tag)
            return
        self._timer, era = None, self._era
        try:
            fork = await self._server.fork(kernel, tag=tag, is_rescue=True)
        except ForkRefused as refusal:
            self._why_no_rescue = str(refusal)  # An older copy is still better than none.
            return
        obsolete: Checkpoint | None = Checkpoint(fork, position)
        if era == self._era:
            obsolete, self._rescue = self._rescue, obsolete
        if obsolete:
            self._server.dismiss(obsolete.fork)

"""Keeps a kernel's rescue copy: the checkpoint that it takes by itself whenever it falls idle."""

import asyncio

from cellblock_gateway.fork_requests import End, ForkCopy, NewTag, PairRescueCopy
from cellblock_gateway.protocol import Position, RescueStopped
from cellblock_gateway.server.checkpoints import Checkpoint
from cellblock_gateway.server.forks import Fork, ForkRefused, ForkServerClient

# Long enough that calls sent back to back never wait for a fork.
RESCUE_AFTER_SECONDS = 0.05
# Under load every session seems idle while it waits its turn, and forks would add to the load. So
# a copy also waits for a lull in all the sessions' requests, though not for ever.
QUIET_SECONDS, RESCUE_BY_SECONDS = 0.02, 0.5
# A thread, a task or a child may end by itself. The wait doubles after each refusal.
RETRY_AFTER_SECONDS = 0.25


class Rescue:
    """The copy always holds the variables as they stood at its `position`: an attempt is given up
    if a request reaches the kernel first. When one is refused the older copy is kept, rescue has
    *stopped*, and `take_stoppage` says so once.
    """

    def __init__(self, server: ForkServerClient) -> None:
        self.obstacle = ""  # Why the copy is not newer, when an attempt was refused.
        self._server = server
        self._copy: Checkpoint | None = None
        self._has_stopped = self._is_untold = False
        self._is_planned = False  # The first attempt since the last request is yet to begin.
        self._timer: asyncio.TimerHandle | None = None  # Cheaper than a task, for each call.
        self._waiting: asyncio.Task[None] | None = None
        self._forking: asyncio.Task[None] | None = None  # Never cancelled: the kernel has begun.
        self._era = 0  # A copy that was begun before the last `drop` is not kept.

    @property
    def is_due(self) -> bool:
        """Whether a copy is planned or being taken. A retry after a refusal is not planned."""
        return self._is_planned or not (self._forking is None or self._forking.done())

    def plan(self, kernel: Fork, position: Position) -> None:
        """The kernel has fallen idle."""
        self.postpone()
        self._is_planned = True
        self._timer = asyncio.get_running_loop().call_later(
            RESCUE_AFTER_SECONDS, self._begin, kernel, position
        )

    def postpone(self) -> None:
        """Until the next `plan`."""
        for pending in (self._timer, self._waiting):
            if pending:
                pending.cancel()
        self._timer = self._waiting = None
        self._is_planned = False

    def note_request(self) -> None:
        """The kernel is about to be busy, so a copy that has not begun is put off."""
        self.postpone()
        if not self._has_stopped:
            self.obstacle = ""

    def note_restore(self, kernel: Fork) -> None:
        """This kernel was woken from the copy. `obstacle` stays for now, to be told with that."""
        self._has_stopped = self._is_untold = False
        self._pair(kernel)

    def take_stoppage(self) -> RescueStopped | None:
        """Why rescue has stopped, if that has yet to be told. Otherwise None."""
        if not self._is_untold:
            return None
        self._is_untold = False
        if self._copy is None or self._copy.fork.ended.done():
            return RescueStopped(self.obstacle)
        return RescueStopped(self.obstacle, self._copy.position)

    async def find(self) -> Checkpoint:
        """Raises `ForkRefused`, with why there is no copy."""
        if self._forking:
            await asyncio.wait([self._forking])
        if self._copy is None:
            raise ForkRefused(self.obstacle or "the session had not been idle since it started")
        self._copy.require_alive()
        return self._copy

    def drop(self) -> None:
        """End the copy and any plan for one, since the variables have been replaced."""
        self.postpone()
        self._era += 1
        self._replace_copy(None)

    def _begin(self, kernel: Fork, position: Position) -> None:
        self._waiting = asyncio.create_task(self._try_while_idle(kernel, position))

    async def _try_while_idle(self, kernel: Fork, position: Position) -> None:
        loop = asyncio.get_running_loop()
        latest = loop.time() + RESCUE_BY_SECONDS - RESCUE_AFTER_SECONDS
        while loop.time() < min(self._server.last_request + QUIET_SECONDS, latest):
            await asyncio.sleep(RESCUE_AFTER_SECONDS)
        pause = RETRY_AFTER_SECONDS
        while not kernel.ended.done():
            self._forking = asyncio.create_task(self._fork(kernel, position, self._waiting))
            self._is_planned = False
            await asyncio.shield(self._forking)
            if not self._has_stopped:
                break
            await asyncio.sleep(pause)
            pause *= 2
        self._is_planned = False

    async def _fork(self, kernel: Fork, position: Position, plan: object) -> None:
        tag = await self._server.ask(NewTag())
        if self._waiting is not plan:  # A request has come, and `position` would be untrue.
            self._server.ask(End(tag))
            return
        era = self._era
        try:
            fork = await self._server.fork(kernel.link, ForkCopy(tag))
        except ForkRefused as refusal:
            if era == self._era:
                self._is_untold = self._is_untold or not self._has_stopped
                self._has_stopped, self.obstacle = True, str(refusal)
            return
        if era == self._era:
            self._replace_copy(Checkpoint(fork, position))
            self._pair(kernel)
        else:
            self._server.dismiss(fork)

    def _replace_copy(self, copy: Checkpoint | None) -> None:
        if self._copy:
            self._server.dismiss(self._copy.fork)
        self._copy, self.obstacle = copy, ""
        self._has_stopped = self._is_untold = False

    def _pair(self, kernel: Fork) -> None:
        if self._copy:
            self._server.ask(PairRescueCopy(self._copy.fork.pid, self._copy.fork.tag, kernel.pid))

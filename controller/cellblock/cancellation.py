"""The wish to end a call early, and work that must finish all the same."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Literal, TypeVar

Reason = Literal["timeout", "cancelled", "overflow"]
T = TypeVar("T")


class Stopped(Exception):
    """A wait was given up, because its `Stop` was set."""


class Stop:
    """Set once. The first reason stands."""

    def __init__(self) -> None:
        self.reason: Reason | None = None
        self._watchers: list[Callable[[], object]] = []

    def set(self, reason: Reason = "cancelled") -> None:
        """Call every watcher, unless this has been set before."""
        if self.reason is None:
            self.reason = reason
            for watcher in list(self._watchers):
                watcher()

    def watch(self, watcher: Callable[[], object]) -> None:
        """Call `watcher` when this is set, or now if it has been."""
        self._watchers.append(watcher)
        if self.reason:
            watcher()

    def unwatch(self, watcher: Callable[[], object]) -> None:
        """Undo one `watch`. Raises `ValueError` if there was none."""
        self._watchers.remove(watcher)

    @contextmanager
    def watched(self, watcher: Callable[[], object]) -> Iterator[None]:
        """`watch` for the length of a block."""
        self.watch(watcher)
        try:
            yield
        finally:
            self.unwatch(watcher)

    @contextmanager
    def after(self, seconds: float) -> Iterator["Stop"]:
        """Set this, with the reason "timeout", if the block lasts that long."""
        timer = asyncio.get_running_loop().call_later(seconds, self.set, "timeout")
        try:
            yield self
        finally:
            timer.cancel()


async def to_the_end(work: Awaitable[T], stop: Stop | None = None) -> T:
    """If the caller is cancelled, set `stop`, let `work` finish, and then re-raise."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if stop:
            stop.set()
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Nobody is left to hear of it.
        raise


@asynccontextmanager
async def unless_stopped(*stops: Stop) -> AsyncIterator[None]:
    """Give up the block, which only waits, and raise `Stopped` as soon as any of these is set."""

    def give_up() -> None:
        if not wait.expired():
            wait.reschedule(0)

    try:
        async with asyncio.timeout(None) as wait:
            with ExitStack() as watching:
                for stop in stops:
                    watching.enter_context(stop.watched(give_up))
                yield
    except TimeoutError:
        if wait.expired():
            raise Stopped from None
        raise

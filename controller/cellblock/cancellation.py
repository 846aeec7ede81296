"""The wish to end a call early, and work that must finish all the same."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, TypeVar

Reason = Literal["timeout", "cancelled", "overflow"]
T = TypeVar("T")


class Stop:
    """Set once. The first reason stands."""

    def __init__(self) -> None:
        self.reason: Reason | None = None
        self._watchers: list[Callable[[], object]] = []

    def set(self, reason: Reason = "cancelled") -> None:
        if self.reason is None:
            self.reason = reason
            for watcher in list(self._watchers):
                watcher()

    @contextmanager
    def watched(self, watcher: Callable[[], object]) -> Iterator[None]:
        self._watchers.append(watcher)
        if self.reason:
            watcher()
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    @contextmanager
    def after(self, seconds: float) -> Iterator["Stop"]:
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

"""Hands a call's events to a caller who streams them, at that caller's pace."""

import asyncio
from collections import deque

from pydantic_core import to_json

from cellblock.models.calls import Chunk, Display, Progress

HELD_BYTES = 1 << 20
# More than all the buffers between a kernel and here hold.
HELD_BYTES_WHILE_STOPPING = 24 << 20


class EventBuffer:
    """A queue for one writer and one reader. The writer waits once `HELD_BYTES` are unread.

    After `relax` the writer never waits. If the reader then falls far behind, the remaining events
    are left out, and `has_dropped` says so.
    """

    def __init__(self) -> None:
        self.has_dropped = False
        self._events: deque[tuple[Progress, int]] = deque()
        self._held = 0
        self._is_closed = self._is_relaxed = False
        self._changed = asyncio.Event()

    async def put(self, event: Progress) -> None:
        """Add an event, and wait until the reader has caught up enough."""
        self.has_dropped |= self._is_relaxed and self._held > HELD_BYTES_WHILE_STOPPING
        if self._is_closed or self.has_dropped:
            return
        self._events.append((event, weight := _weight(event)))
        self._held += weight
        self._changed.set()
        while self._held > HELD_BYTES and not (self._is_closed or self._is_relaxed):
            await self._change()

    async def get(self) -> Progress | None:
        """The next event, or None once all have been read and no more will come."""
        while not self._events:
            if self._is_closed:
                return None
            await self._change()
        event, weight = self._events.popleft()
        self._held -= weight
        self._changed.set()
        return event

    def relax(self) -> None:
        """A kernel that is being stopped must be able to finish, or it would be killed."""
        self._is_relaxed = True
        self._changed.set()

    def close(self) -> None:
        """Take no more events. Either side may call this."""
        self._is_closed = True
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _weight(event: Progress) -> int:
    if isinstance(event, Display):
        return 256 + len(event.image.data if event.image else to_json(event))
    return 256 + (len(event.text) if isinstance(event, Chunk) else 0)

"""One user of a session at a time: first among this process's tasks, then among processes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cellblock.cancellation import Stop
from cellblock.errors import Busy
from cellblock.sessions.store import RecordFile

STOP_POLL_SECONDS = 0.02


class SessionLock:
    """Tasks get it in the order in which they asked. An unnamed session has no `file`.

    Its holder leaves a `Stop` with it, which `interrupt` sets, from this process or any other.
    """

    def __init__(self, file: RecordFile | None) -> None:
        self.users = 0  # The holder, and those who wait.
        self._file = file
        self._queue = asyncio.Lock()
        self._stop: Stop | None = None
        self._poll: asyncio.TimerHandle | None = None

    async def try_acquire(self) -> bool:
        """It never waits."""
        if self.users or (self._file and not self._file.try_lock()):
            return False
        self.users += 1
        await self._queue.acquire()
        return True

    async def acquire(self, timeout: float | None, *, only_here: bool = False) -> None:
        """Raises `Busy`. With `only_here`, other processes are not waited for or kept out."""
        self.users += 1
        try:
            async with at_most(timeout, "its session's earlier calls"):
                await self._queue.acquire()
        except BaseException:
            self.users -= 1
            raise
        try:
            if self._file and not only_here:
                async with at_most(timeout, "another process's call"):
                    await self._file.wait_for_lock()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Pass it to the next in the queue. Interrupts no longer reach this holder."""
        if self._poll:
            self._poll.cancel()
        if self._file:
            self._file.unlock()
        self._stop = self._poll = None
        self._queue.release()
        self.users -= 1

    def forward_interrupts(self, stop: Stop) -> None:
        """Until the lock is released."""
        self._stop = stop
        if self._file:
            self._file.take_stop_request()  # It was meant for an earlier call.
            self._poll_later(self._file, stop)

    def interrupt(self) -> bool:
        """False if no process has a call to interrupt."""
        if self._stop:
            self._stop.set()
            return True
        return bool(self._file and self._file.request_stop())

    def _poll_later(self, file: RecordFile, stop: Stop) -> None:
        def poll() -> None:
            if file.take_stop_request():
                stop.set()
            self._poll_later(file, stop)

        self._poll = asyncio.get_running_loop().call_later(STOP_POLL_SECONDS, poll)


@asynccontextmanager
async def at_most(seconds: float | None, awaited: str) -> AsyncIterator[None]:
    """Raises `Busy` if the block waits longer."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Busy(f"Nothing ran: the call waited {seconds:g} seconds for {awaited}.") from None

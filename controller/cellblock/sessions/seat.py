"""Whose turn it is in one session: first among this process's tasks, then among processes."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from cellblock.cancellation import Stop, to_the_end
from cellblock.errors import Busy
from cellblock.sessions import records
from cellblock.sessions.session import Session
from cellblock.storage import is_locked, try_lock, wait_for_lock

Chore = Callable[[Session], Awaitable[None]]

STOP_POLL_SECONDS = 0.02


class Seat:
    def __init__(
        self, session: Session, file: Path | None, patience: float, freed: Callable[["Seat"], None]
    ) -> None:
        self.session, self.file = session, file  # Only a named session has a file for its record.
        self.key = (session.record.name, session.record.cwd)
        self.waiting = 0  # Those who have the turn or wait for it.
        self.stop: Stop | None = None
        self._queue = asyncio.Lock()  # It wakes its waiters in the order in which they came.
        self._patience, self._freed = patience, freed
        self._flag = str(file.with_suffix(".stop")) if file else ""
        self._saved: bytes | None = None  # While the file holds this, the record here is current.

    @asynccontextmanager
    async def queued(self) -> AsyncIterator[None]:
        """Be alone in the session among this process's tasks."""
        self.waiting += 1
        try:
            if self.waiting == 1:
                await self._queue.acquire()  # It is free, and a deadline is not cheap to set.
            else:
                async with at_most(self._patience, "its session's earlier calls"):
                    await self._queue.acquire()
            try:
                yield
            finally:
                self.stop = None
                self._queue.release()
        finally:
            self.waiting -= 1
            self._freed(self)

    @asynccontextmanager
    async def turn(self, stop: Stop) -> AsyncIterator[None]:
        """Be alone in the session. An interrupt from any process sets `stop`."""
        async with self.queued():
            if not self.file:
                self.stop = stop
                yield
                return
            if (descriptor := try_lock(self.file)) is None:
                async with at_most(self._patience, "another process's call"):
                    descriptor = await wait_for_lock(self.file)
            with self._recorded(self.file, descriptor), _flagged(self._flag, stop):
                self.stop, self.session.record.turn = stop, secrets.token_hex(4)
                yield

    async def if_idle(self, chore: Chore) -> None:
        if not self.waiting:
            async with self.queued():
                await self.unless_locked(chore)

    async def unless_locked(self, chore: Chore) -> None:
        if not self.file:
            await to_the_end(chore(self.session))
        elif (descriptor := try_lock(self.file)) is None:
            self.session.disconnect()  # It is busy in another process, and no longer ours.
        else:
            with self._recorded(self.file, descriptor):
                await to_the_end(chore(self.session))

    def interrupt(self) -> bool:
        """False if no process has a call to interrupt."""
        if self.stop:
            self.stop.set()
            return True
        if is_elsewhere := bool(self.file and self.file.exists() and is_locked(self.file)):
            Path(self._flag).touch()
        return is_elsewhere

    @contextmanager
    def _recorded(self, file: Path, descriptor: int) -> Iterator[None]:
        """Read the locked record, and write it back at the end."""
        session = self.session

        def save() -> None:
            self._saved = None
            with suppress(OSError):  # A full disk must not cost a call its result.
                self._saved = records.write(descriptor, session.record)

        try:
            if (content := records.read(descriptor)) != self._saved:
                stored = records.parse(content, *self.key)
                if (stored.turn, stored.kernel) != (session.record.turn, session.record.kernel):
                    session.disconnect()  # Another process has used the kernel, or ended it.
                session.record = stored
            session.save = save
            try:
                yield
            finally:
                if session.record.is_blank:
                    file.unlink(missing_ok=True)
                else:
                    save()
        finally:
            os.close(descriptor)


@contextmanager
def _flagged(flag: str, stop: Stop) -> Iterator[None]:
    """Look out for the flag with which another process interrupts."""
    later = asyncio.get_running_loop().call_later
    timer: asyncio.TimerHandle

    def take_down() -> bool:
        if is_up := os.access(flag, os.F_OK):
            Path(flag).unlink(missing_ok=True)
        return is_up

    def look() -> None:
        nonlocal timer
        if take_down():
            stop.set()
        timer = later(STOP_POLL_SECONDS, look)

    take_down()
    timer = later(STOP_POLL_SECONDS, look)
    try:
        yield
    finally:
        timer.cancel()


@asynccontextmanager
async def at_most(seconds: float, awaited: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Busy(f"Nothing ran: the call waited {seconds:g} seconds for {awaited}.") from None

"""The pool: whose turn it is in each session, and which sessions have a kernel."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import TypeVar

from cellblock.errors import Busy, CellblockError
from cellblock.kernel.api import OutOfDescriptors
from cellblock.kernel.stop import Stop, to_the_end
from cellblock.sessions import records
from cellblock.sessions.launcher import Launcher
from cellblock.sessions.records import Record, Records
from cellblock.sessions.session import Session
from cellblock.storage import try_lock, wait_for_lock

T = TypeVar("T")
Work = Callable[[Session], Awaitable[T]]

STOP_POLL_SECONDS = 0.02
# A session without a kernel is remembered this long, so that its next call hears why.
REMEMBERED_SECONDS = 30 * 86400
MAX_REMEMBERED = 10_000


class Seat:
    """A session's place in the pool."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.key = (session.record.name, session.record.cwd)
        self.is_named = not session.record.name.startswith("~")
        self.queue = asyncio.Lock()  # It wakes its waiters in the order in which they came.
        self.waiting = 0  # Those who have the turn or wait for it.
        self.stop: Stop | None = None
        self.is_closed = False


class Pool:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self._settings = launcher, launcher.settings
        self._records = Records(self._settings)
        self._seats: dict[tuple[str, str], Seat] = {}
        self._counted: set[Seat] = set()  # Those that count towards `max_sessions`.
        self._entrance = asyncio.Lock()
        self._freed = asyncio.Event()
        self._last_used = time.time()

    async def serve(
        self, name: str | None, cwd: str, work: Work[T], stop: Stop, patience: float
    ) -> T:
        """Give `work` the session to itself. With no name, the session ends with the work.

        The waits can be cancelled. Once the work has begun, a cancellation sets `stop` instead.
        """
        seat = self._seat(name or f"~{secrets.token_hex(8)}", cwd)
        seat.session.is_one_off = name is None
        async with self._turn(seat), AsyncExitStack() as held:
            seat.stop = stop
            await self.launcher.backend.acquire()
            evicted = await self._admit(seat, patience, held)
            return await to_the_end(self._work(seat, work, stop, evicted, held), stop)

    async def prepare(self, session: Session, env: dict[str, str] | None, reset: bool) -> None:
        """`Session.prepare`, with what can be done about running out of descriptors."""
        record = session.record
        if not (record.calls or record.kernel or session.is_one_off):
            for other in self.records(record.name):
                record.tell(
                    f"This is a separate kernel from that of the same session in {other.cwd!r}: "
                    "a session has one kernel for each cwd."
                )
        for remedy in (self._release_idle, self._restart_gateway, None):
            try:
                await session.prepare(env, reset)
                return
            except OutOfDescriptors:
                if not remedy or not await remedy():
                    raise

    def records(self, name: str | None = None) -> list[Record]:
        """Of the sessions that have a kernel, in this process or, if they are named, in any."""
        found = [seat.session.record for seat in self._counted if not seat.is_named]
        if not (name or "").startswith("~"):
            found += self._records.all(name)
        return [record for record in found if record.kernel and name in (None, record.name)]

    def cwds(self, name: str) -> list[str]:
        """Each cwd in which the name is known, with or without a kernel."""
        here = {cwd for seat_name, cwd in self._seats if seat_name == name}
        return sorted(here.union(record.cwd for record in self._records.all(name)))

    def interrupt(self, name: str, cwd: str) -> bool:
        if (seat := self._seats.get((name, cwd))) and seat.stop:
            seat.stop.set()
            return True
        path = self._records.path(name, cwd)
        if not path.exists():
            return False
        if (descriptor := try_lock(path)) is not None:
            os.close(descriptor)
            return False
        path.with_suffix(".stop").touch()  # Another process has the turn, and looks for this.
        return True

    async def close_session(self, name: str, cwd: str) -> None:
        self.interrupt(name, cwd)
        async with self._turn(seat := self._seat(name, cwd)):
            await to_the_end(self._close(seat))

    async def end_idle(self, cause: str, among: list[Record]) -> None:
        await self.launcher.drop_spare()
        for record in among:
            if record.gateway == self.launcher.backend.key:
                await self._if_idle(
                    self._seat(record.name, record.cwd), lambda seat: seat.session.end(cause)
                )

    async def heartbeat(self) -> None:
        kernels = [seat.session.kernel for seat in self._counted]
        await asyncio.gather(*(kernel.check_pulse() for kernel in kernels if kernel))

    async def sweep(self) -> None:
        """End sessions that have been idle for too long, and see to those that have died."""
        keys = {seat.key for seat in self._counted}
        keys |= {
            (r.name, r.cwd)
            for r in self._records.all()
            if r.is_expired and (r.kernel or _is_forgotten(r))
        }
        for key in keys:
            with suppress(CellblockError):
                await self._if_idle(self._seat(*key), self._tend)
        if time.time() > self._last_used + self._settings.idle_timeout:
            await self.launcher.drop_spare()  # It would keep the gateway from ever ending.

    async def close(self) -> None:
        """End the unnamed sessions. Named ones outlive this process."""

        async def leave(seat: Seat) -> None:
            if seat.stop:
                seat.stop.set()
            async with self._queued(seat):
                if seat.is_named:
                    seat.session.disconnect()
                else:
                    await self._close(seat)

        await asyncio.gather(
            self.launcher.drop_spare(for_good=True), *map(leave, list(self._seats.values()))
        )

    def _seat(self, name: str, cwd: str) -> Seat:
        if (name, cwd) not in self._seats:
            self._seats[name, cwd] = Seat(Session(Record(name=name, cwd=cwd), self.launcher))
        return self._seats[name, cwd]

    @asynccontextmanager
    async def _queued(self, seat: Seat) -> AsyncIterator[None]:
        seat.waiting += 1
        try:
            async with self._at_most(self._settings.queue_timeout, "its session's earlier calls"):
                await seat.queue.acquire()
            try:
                yield
            finally:
                seat.stop = None
                seat.queue.release()
        finally:
            seat.waiting -= 1
            self._tidy(seat)

    @asynccontextmanager
    async def _turn(self, seat: Seat) -> AsyncIterator[None]:
        """Be alone in the session: first among this process's tasks, then among processes."""
        async with self._queued(seat):
            descriptor = None
            if seat.is_named:
                async with self._at_most(self._settings.queue_timeout, "another process's call"):
                    descriptor = await wait_for_lock(self._records.path(*seat.key))
            with self._recorded(seat, descriptor):
                yield

    @contextmanager
    def _recorded(self, seat: Seat, descriptor: int | None) -> Iterator[None]:
        """Read the locked record of a named session, and write it back at the end."""
        session, seat.is_closed = seat.session, False
        if descriptor is None:
            yield
            return

        def save() -> None:
            with suppress(OSError):  # A full disk must not cost a call its result.
                records.write(descriptor, session.record)

        try:
            stored = records.read(descriptor, *seat.key)
            if stored.turn != session.record.turn:
                session.disconnect()  # Another process has been here.
            session.record, session.save = stored, save
            try:
                yield
            finally:
                record = session.record
                if seat.is_closed or not (record.kernel or record.calls or record.notices):
                    self._records.path(*seat.key).unlink(missing_ok=True)
                else:
                    save()
        finally:
            os.close(descriptor)

    async def _if_idle(self, seat: Seat, action: Callable[[Seat], Awaitable[None]]) -> None:
        if not seat.waiting:
            async with self._queued(seat):
                await self._unless_locked(seat, action)

    async def _unless_locked(self, seat: Seat, action: Callable[[Seat], Awaitable[None]]) -> None:
        descriptor = try_lock(self._records.path(*seat.key)) if seat.is_named else None
        if seat.is_named and descriptor is None:
            seat.session.disconnect()  # It is busy in another process, and no longer ours.
            return
        with self._recorded(seat, descriptor):
            await to_the_end(action(seat))

    async def _admit(self, seat: Seat, patience: float, held: AsyncExitStack) -> Seat | None:
        """Count the session in. Returns one that has to make room, with its turn in `held`."""
        if seat in self._counted:
            return None
        limit = self._settings.max_sessions
        everyone = f"one of the {limit} busy sessions (the `max_sessions` setting)"
        async with self._at_most(patience, everyone), self._entrance:
            evicted = None
            while len(self._counted) >= limit and not evicted:
                idle = [other for other in self._counted if not other.waiting]
                if evicted := min(
                    idle, key=lambda other: other.session.record.last_used, default=None
                ):
                    await held.enter_async_context(self._queued(evicted))
                    self._counted.remove(evicted)
                else:
                    self._freed.clear()
                    await self._freed.wait()
            self._counted.add(seat)
            return evicted

    async def _work(
        self, seat: Seat, work: Work[T], stop: Stop, evicted: Seat | None, held: AsyncExitStack
    ) -> T:
        if evicted:
            limit = (
                f"the limit of {self._settings.max_sessions} sessions (the `max_sessions` setting)"
            )
            cause = f"the session was evicted to stay within {limit}"
            async with held:
                await self._unless_locked(evicted, lambda other: other.session.end(cause))
        session = seat.session
        session.record.turn = secrets.token_hex(4)
        try:
            with self._stoppable_from_outside(seat, stop):
                return await work(session)
        finally:
            session.record.last_used = self._last_used = time.time()
            # After a moment, so that the result is on its way first.
            asyncio.get_running_loop().call_later(0.001, self.launcher.prepare_spare)
            if session.is_one_off:
                await self._close(seat)

    @contextmanager
    def _stoppable_from_outside(self, seat: Seat, stop: Stop) -> Iterator[None]:
        if not seat.is_named:
            yield
            return
        flag, later = (
            self._records.path(*seat.key).with_suffix(".stop"),
            asyncio.get_running_loop().call_later,
        )
        flag.unlink(missing_ok=True)

        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if flag.exists():
                flag.unlink(missing_ok=True)
                stop.set()
            timer = later(STOP_POLL_SECONDS, look)

        timer = later(STOP_POLL_SECONDS, look)
        try:
            yield
        finally:
            timer.cancel()

    async def _tend(self, seat: Seat) -> None:
        session = seat.session
        if _is_forgotten(session.record):
            await self._close(seat)
        elif session.record.is_expired:
            await session.end(session.idle_cause())
        elif session.kernel and session.kernel.connection.death:
            await session.reconnect()

    async def _close(self, seat: Seat) -> None:
        await seat.session.end()
        seat.session.record = Record(name=seat.key[0], cwd=seat.key[1])
        seat.is_closed = True

    def _tidy(self, seat: Seat) -> None:
        self._freed.set()
        if seat.waiting or seat.session.kernel:
            return
        self._counted.discard(seat)
        del self._seats[seat.key]
        record = seat.session.record
        if not seat.is_named and (record.notices or record.calls):
            self._seats[seat.key] = seat  # Its record is nowhere else. Now it is the newest.
            if len(self._seats) > MAX_REMEMBERED + self._settings.max_sessions:
                unused = (s for s in self._seats.values() if not (s.waiting or s.session.kernel))
                del self._seats[next(unused).key]

    async def _release_idle(self) -> bool:
        cause = "the session was released when there were too many open files"
        await self.end_idle(cause, [seat.session.record for seat in self._counted])
        return True

    async def _restart_gateway(self) -> bool:
        backend = self.launcher.backend
        if self._settings.backend == "external" or any(r.running for r in self.records()):
            return False
        with suppress(OutOfDescriptors):
            if (gateway := await backend.health()) and gateway.about.get("is_busy"):
                return False  # With another process's unnamed session.
        await backend.shutdown()
        return True

    @asynccontextmanager
    async def _at_most(self, seconds: float, awaited: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise Busy(f"Nothing ran: the call waited {seconds:g} seconds for {awaited}.") from None


def _is_forgotten(record: Record) -> bool:
    return time.time() > record.last_used + REMEMBERED_SECONDS

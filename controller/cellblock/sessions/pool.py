"""The pool: which sessions have a kernel, and which must give theirs up."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TypeVar

from cellblock.cancellation import Stop, to_the_end
from cellblock.errors import CellblockError, InvalidRequest
from cellblock.gateway.api import OutOfDescriptors, Unreachable
from cellblock.kernel.kernel import Kernel
from cellblock.sessions.launcher import Launcher, require_descriptors
from cellblock.sessions.records import Record, Records
from cellblock.sessions.seat import Seat, at_most
from cellblock.sessions.session import GATEWAY_GONE, Session

T = TypeVar("T")
Work = Callable[[Session], Awaitable[T]]

MAX_REMEMBERED = 10_000  # Unnamed sessions that have lost their kernel, and have yet to hear why.
# `doctor`'s sessions have places beyond `max_sessions`, so that it costs nobody their variables.
PROBE, MAX_PROBES = "~doctor-", 4


class Pool:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self._backend, self._settings = launcher, launcher.backend, launcher.settings
        self._records = Records(self._settings)
        self._seats: dict[tuple[str, str], Seat] = {}
        self._admitted: dict[Seat, bool] = {}  # Whether each counts towards `max_sessions`.
        self._entrance, self._freed = asyncio.Lock(), asyncio.Event()
        self._waits: set[asyncio.Timeout] = set()
        self._is_closed = False
        self._last_used = time.time()

    async def serve(
        self,
        name: str | None,
        cwd: str,
        work: Work[T],
        stop: Stop,
        patience: float,
        *,
        tells_news: bool = False,
    ) -> T:
        """Give `work` the session to itself. With no name, the session ends with the work.

        The waits can be cancelled. Once the work has begun, a cancellation sets `stop` instead.
        If the outcome `tells_news` of the session, that is cleared, unless the caller has gone.
        """
        async with AsyncExitStack() as turn, AsyncExitStack() as evicted_turn:
            async with self._until_closed():
                seat = self._seat(name or f"~{secrets.token_hex(8)}", cwd)
                seat.session.is_one_off = name is None
                await turn.enter_async_context(seat.turn(stop))
                await self._backend.acquire()
                evicted = await self._admit(seat, patience, evicted_turn)
            outcome = await to_the_end(self._work(seat.session, work, evicted, evicted_turn), stop)
            if tells_news:
                seat.session.record.clear_news()
            return outcome

    async def prepare(self, session: Session, env: dict[str, str] | None, reset: bool) -> Kernel:
        """`Session.prepare`, with what takes a view of the other sessions."""
        record = session.record
        if not (record.calls or record.kernel or session.is_one_off):
            for other in self.records(record.name):
                record.tell(
                    f"This is a separate kernel from that of the same session in {other.cwd!r}: "
                    "a session has one kernel for each cwd."
                )
        with suppress(OutOfDescriptors):
            return await session.prepare(env, reset)
        cause = "the session was released when there were too many open files"
        await self.end_idle(cause, [seat.session.record for seat in self._admitted])
        try:
            return await session.prepare(env, reset)
        except OutOfDescriptors:
            if not await self._may_restart_gateway():
                raise
        await self._backend.shutdown()
        return await session.prepare(env, reset)

    def records(self, name: str | None = None) -> list[Record]:
        """Of the sessions that have a kernel, in this process or, if they are named, in any."""
        found = [seat.session.record for seat in self._admitted if not seat.file]
        if name is None:
            found += self._records.current()
        elif not name.startswith("~"):
            found += self._records.named(name)
        return [record for record in found if record.kernel and name in (None, record.name)]

    def cwds(self, name: str) -> list[str]:
        """Each cwd in which the name is known, with or without a kernel."""
        here = {cwd for seat_name, cwd in self._seats if seat_name == name}
        return sorted(here.union(record.cwd for record in self._records.named(name)))

    def interrupt(self, name: str, cwd: str) -> bool:
        return (self._seats.get((name, cwd)) or self._new_seat(name, cwd)).interrupt()

    async def close_session(self, name: str, cwd: str) -> None:
        self.interrupt(name, cwd)
        async with (seat := self._seat(name, cwd)).turn(Stop()):
            await to_the_end(seat.session.close())

    async def end_idle(self, cause: str, among: list[Record]) -> None:
        async def end(session: Session) -> None:
            if session.record.kernel in kernels:  # It may have been given another by now.
                await session.end(cause)

        kernels = {record.kernel for record in among if record.gateway == self._backend.key}
        await self.launcher.drop_spare()
        for record in among:
            await self._seat(record.name, record.cwd).if_idle(end)

    async def heartbeat(self) -> None:
        """Close the connection to each kernel that is gone, since its gateway may not."""
        kernels = [kernel for seat in self._admitted if (kernel := seat.session.kernel)]
        for gateway in {kernel.gateway for kernel in kernels}:
            watched = {each.id: each.connection for each in kernels if each.gateway is gateway}
            alive: dict[str, str] = {}
            # Any other error, such as a proxy's hiccup, is no reason to stop a cell.
            with suppress(Unreachable):
                alive = await gateway.states(watched)
            for kernel_id in watched.keys() - alive.keys():
                watched[kernel_id].close()

    async def sweep(self) -> None:
        """End sessions that have been idle for too long, and see to those that have died."""
        left_behind = [
            (record.name, record.cwd) for record in self._records.current() if record.is_expired
        ]
        for key in dict.fromkeys([*(seat.key for seat in self._admitted), *left_behind]):
            with suppress(CellblockError):
                await self._seat(*key).if_idle(self._tend)
        if time.time() > self._last_used + self._settings.idle_timeout:
            await self.launcher.drop_spare()  # It would keep the gateway from ever ending.

    async def close(self) -> None:
        """Turn away the calls that wait, and stop those that run. Named sessions live on."""

        async def leave(seat: Seat) -> None:
            async with seat.queued():
                if not seat.file:
                    await seat.session.close()
                seat.session.disconnect()

        self._is_closed = True
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)
        for seat in self._seats.values():
            if seat.stop:
                seat.stop.set()
        await asyncio.gather(
            self.launcher.drop_spare(for_good=True), *map(leave, self._seats.values())
        )

    def _seat(self, name: str, cwd: str) -> Seat:
        """The caller joins its queue before any `await`, since an empty seat is cleared away."""
        if (name, cwd) not in self._seats:
            self._seats[name, cwd] = self._new_seat(name, cwd)
        return self._seats[name, cwd]

    def _new_seat(self, name: str, cwd: str) -> Seat:
        file = None if name.startswith("~") else self._records.path(name, cwd)
        session = Session(Record(name=name, cwd=cwd), self.launcher)
        return Seat(session, file, self._settings.queue_timeout, self._tidy)

    @asynccontextmanager
    async def _until_closed(self) -> AsyncIterator[None]:
        wait = asyncio.timeout(0 if self._is_closed else None)
        self._waits.add(wait)
        try:
            async with wait:
                yield
        except TimeoutError:
            if not wait.expired():
                raise
        finally:
            self._waits.remove(wait)
        if self._is_closed:
            raise InvalidRequest("Nothing ran: the sandbox was closed while the call waited.")

    async def _admit(self, seat: Seat, patience: float, turn: AsyncExitStack) -> Seat | None:
        """Count the session in. Returns one that has to make room, with its turn in `turn`."""
        if seat in self._admitted:
            return None
        if seat.key[0].startswith(PROBE) and [*self._admitted.values()].count(False) < MAX_PROBES:
            self._admitted[seat] = False
            return None
        limit, evicted = self._settings.max_sessions, None
        everyone = f"one of the {limit} busy sessions (the `max_sessions` setting)"
        async with at_most(patience, everyone), self._entrance:
            while sum(self._admitted.values()) >= limit:
                if idle := [s for s, counts in self._admitted.items() if counts and not s.waiting]:
                    evicted = min(idle, key=lambda other: other.session.record.last_used)
                    await turn.enter_async_context(evicted.queued())
                    del self._admitted[evicted]
                else:
                    self._freed.clear()
                    await self._freed.wait()
            self._admitted[seat] = True
        return evicted

    async def _work(
        self, session: Session, work: Work[T], evicted: Seat | None, its_turn: AsyncExitStack
    ) -> T:
        if evicted:
            async with its_turn:
                await evicted.unless_locked(self._evict)
        try:
            return await work(session)
        finally:
            session.record.last_used = self._last_used = time.time()
            # After a moment, so that the result is on its way first.
            asyncio.get_running_loop().call_later(0.001, self.launcher.prepare_spare)
            if session.is_one_off:
                await session.close()

    async def _evict(self, session: Session) -> None:
        if session.kernel:  # Otherwise another process has taken it over, and counts it.
            await session.end(
                "the session was evicted to stay within the limit of "
                f"{self._settings.max_sessions} sessions (the `max_sessions` setting)"
            )

    async def _tend(self, session: Session) -> None:
        record, kernel = session.record, session.kernel
        if record.is_forgotten:
            await session.close()
        elif record.gateway != self._backend.key:
            return  # Only a process with that gateway's settings can end its kernel.
        elif record.is_expired:
            await session.end(session.idle_cause())
        elif kernel and kernel.connection.death:
            await session.tend_death()
        elif kernel and kernel.connection.is_closed:
            # A gateway that does not answer may be back, with this kernel, by the next call.
            gateway = await self._backend.health()
            if gateway and kernel.id not in await gateway.states([kernel.id]):
                await session.end(GATEWAY_GONE)

    def _tidy(self, seat: Seat) -> None:
        self._freed.set()
        if seat.waiting or seat.session.kernel:
            return
        self._admitted.pop(seat, None)
        if self._seats.pop(seat.key, None) and not (seat.file or seat.session.record.is_blank):
            self._seats[seat.key] = seat  # Its record is nowhere else. Now it is the newest.
            if len(self._seats) > MAX_REMEMBERED + self._settings.max_sessions:
                unused = (s for s in self._seats.values() if not (s.waiting or s.session.kernel))
                del self._seats[next(unused).key]

    async def _may_restart_gateway(self) -> bool:
        """Only one that we started, and only while no process has a cell running on it."""
        require_descriptors()  # If this process is the one that lacks them, it would not help.
        if self._settings.backend == "external":
            return False
        if any(r.running and r.gateway == self._backend.key for r in self.records()):
            return False
        gateway = await self._backend.health()
        return not (gateway and "busy" in (await gateway.all_states()).values())

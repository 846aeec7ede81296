"""The pool: it hands sessions out, and decides which of them may keep a kernel."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from cellblock.cancellation import Stop, Stopped, to_the_end, unless_stopped
from cellblock.errors import CellblockError, InvalidRequest
from cellblock.gateway.api import OutOfDescriptors, Unreachable, Unresponsive
from cellblock.kernel.kernel import Kernel
from cellblock.models.notices import Notice
from cellblock.sessions import losses
from cellblock.sessions.lock import at_most
from cellblock.sessions.record import Record, is_named
from cellblock.sessions.session import Session
from cellblock.sessions.setup import KernelSetup, require_descriptors
from cellblock.sessions.store import RecordFile, RecordStore

logger = logging.getLogger(__name__)

MAX_REMEMBERED = 10_000  # Unnamed sessions that have lost their kernel, and have yet to hear why.
# `doctor`'s sessions have places beyond `max_sessions`, so that it works on a full server.
DOCTOR_PREFIX, DOCTOR_PLACES = "~doctor-", 4


class Pool:
    """A user of a session goes through these steps, and may give up at any of them:

        async with pool.acquire(name, cwd, stop) as session:   # It has the session to itself.
            await pool.wait_for_place(session, stop, timeout)  # Few enough others are busy.
            kernel = await pool.prepare(session)               # It has a kernel.

    Only the last step evicts another session, and only once this one has its kernel. So a request
    that is refused costs nobody their variables. Nor does a one-off, whose kernel ends with it.
    """

    def __init__(self, setup: KernelSetup) -> None:
        self._setup, self._backend, self._settings = setup, setup.backend, setup.backend.settings
        self._store = RecordStore(self._settings)
        self._sessions: dict[tuple[str, str], Session] = {}  # The oldest first.
        self._kept: set[Session] = set()  # They keep a kernel between calls.
        self._visiting: set[Session] = set()  # They have a place until they are released.
        self._in_jobs: set[Session] = set()  # They need no place: `max_jobs` bounds them.
        self._entrance, self._released = asyncio.Lock(), asyncio.Event()
        self._closing = Stop()
        self._last_used = time.time()

    @asynccontextmanager
    async def acquire(
        self, name: str | None, cwd: str, stop: Stop, *, is_one_off: bool = False
    ) -> AsyncIterator[Session]:
        """Wait for the session's earlier users, and lock it. An interrupt then sets `stop`.

        With no name it is a new one-off session. Raises `Busy`.
        """
        self._require_open()
        session = self._session(name or f"~{secrets.token_hex(8)}", cwd)
        try:
            if not await session.lock.try_acquire():
                async with self.waiting():
                    await session.lock.acquire(self._settings.queue_timeout)
            try:
                session.load()
                session.lock.forward_interrupts(stop)
                session.is_one_off = name is None or is_one_off
                had_kernel, calls = session.record.kernel is not None, session.record.calls
                try:
                    self._require_open()
                    with self._closing.watched(stop.set):
                        yield session
                except CellblockError:
                    if had_kernel and session.record.calls == calls:
                        session.is_one_off = False  # What was refused changes nothing.
                    raise
                finally:
                    await self._put_back(session)
            finally:
                session.lock.release()
        finally:
            self._tidy(session)

    @asynccontextmanager
    async def waiting(self, *stops: Stop) -> AsyncIterator[None]:
        """For a block that only waits. Raises `Stopped`, or `InvalidRequest` on closing."""
        try:
            async with unless_stopped(self._closing, *stops):
                yield
        except Stopped:
            self._require_open()
            raise

    async def wait_for_place(self, session: Session, stop: Stop, timeout: float) -> None:
        """A session without a place waits while `max_sessions` are busy. Raises `Busy`."""
        if session in self._kept:
            return
        if _is_doctor_s(session) and sum(map(_is_doctor_s, self._with_places())) < DOCTOR_PLACES:
            self._visiting.add(session)
            return
        limit = self._settings.max_sessions
        everyone = f"one of the {limit} busy sessions (the `max_sessions` setting)"
        async with self.waiting(stop), at_most(timeout, everyone), self._entrance:
            while sum(1 for other in self._counted() if other.lock.users) >= limit:
                self._released.clear()
                await self._released.wait()
            self._visiting.add(session)

    async def prepare(
        self, session: Session, env: dict[str, str] | None = None, reset: bool = False
    ) -> Kernel:
        """`Session.prepare`, with all that takes a view of the other sessions."""
        record = session.record
        if not (record.calls or record.kernel or session.is_one_off):
            for other in self.records(record.name):
                session.add_notice(_separate_kernel(other.cwd))
        try:
            kernel = await session.prepare(env, reset)
        except OutOfDescriptors:
            kernel = await self._prepare_with_more_descriptors(session, env, reset)
        await self.keep(session)
        return kernel

    async def keep(self, session: Session) -> None:
        """Let a session that has a place keep its kernel, and evict another if that is needed."""
        if session not in self._kept and not session.is_one_off:
            self._kept.add(session)
            await self._evict_surplus(notebooks_first=session.record.is_a_notebook_s)

    def records(self, name: str | None = None) -> list[Record]:
        """Of the sessions that have a kernel, in this process or, if they are named, in any."""
        found = [each.record for each in self._looked_after() if not each.record.is_named]
        if name is None:
            found += self._store.current()
        elif is_named(name):
            found += self._store.named(name)
        return [record for record in found if record.kernel and name in (None, record.name)]

    def cwds(self, name: str) -> list[str]:
        """Each cwd in which the name is known, with or without a kernel."""
        here = {cwd for known, cwd in self._sessions if known == name}
        return sorted(here.union(record.cwd for record in self._store.named(name)))

    def peek(self, name: str, cwd: str) -> Record | None:
        """A session's record, with or without a kernel, and without waiting for its lock."""
        if is_named(name):
            return next((each for each in self._store.named(name) if each.cwd == cwd), None)
        session = self._sessions.get((name, cwd))
        return session.record if session else None

    def interrupt(self, name: str, cwd: str) -> bool:
        """False if the session has no call to interrupt."""
        session = self._sessions.get((name, cwd)) or self._new_session(name, cwd)
        return session.lock.interrupt()

    async def end_idle(self, cause: losses.Cause, among: list[Record]) -> None:
        """End those of these sessions that nobody is using."""
        kernels = {record.kernel for record in among if record.gateway == self._backend.key}
        await self._setup.drop_spare()
        for record in among:
            async with self._if_idle(record.name, record.cwd) as session:
                if session and session.record.kernel in kernels:  # It may have another by now.
                    await to_the_end(session.end(cause))

    async def heartbeat(self) -> None:
        """Close the connection to each kernel that is gone, since its gateway may not."""
        kernels = [each.kernel for each in self._with_places() if each.kernel]
        for gateway in {kernel.gateway for kernel in kernels}:
            watched = {each.id: each.connection for each in kernels if each.gateway is gateway}
            try:
                alive = set(await gateway.kernels(watched))
            except Unresponsive:
                continue  # A slow answer, or a proxy's hiccup, is no reason to stop a cell.
            except Unreachable:
                alive = set()
            for kernel_id in watched.keys() - alive:
                watched[kernel_id].close()

    async def sweep(self) -> None:
        """End sessions that have been idle for too long, and see to those that have died."""
        left_behind = [record for record in self._store.current() if record.is_expired]
        records = [*(session.record for session in self._kept | self._in_jobs), *left_behind]
        for name, cwd in sorted({(record.name, record.cwd) for record in records}):
            try:
                async with self._if_idle(name, cwd) as session:
                    if session:
                        await to_the_end(session.check_idle())
            except CellblockError as error:
                logger.debug("Session %r was not checked: %s", name, error)
        await self._evict_surplus()
        if time.time() > self._last_used + self._settings.idle_timeout:
            await self._setup.drop_spare()  # It would keep the gateway from ever ending.

    async def close(self) -> None:
        """Turn away the calls that wait, and stop those that run. Named sessions live on."""

        async def leave(session: Session) -> None:
            await session.lock.acquire(None, only_here=True)
            try:
                if not session.record.is_named:
                    await session.close()
                session.disconnect()
            finally:
                session.lock.release()

        self._closing.set()
        await asyncio.gather(
            self._setup.drop_spare(for_good=True), *map(leave, self._sessions.values())
        )

    def _require_open(self) -> None:
        if self._closing.reason:
            raise InvalidRequest("Nothing ran: the sandbox was closed while the call waited.")

    def _session(self, name: str, cwd: str) -> Session:
        """The caller asks for its lock before any `await`, since an unused one is cleared away."""
        if (name, cwd) not in self._sessions:
            self._sessions[name, cwd] = self._new_session(name, cwd)
        return self._sessions[name, cwd]

    def _new_session(self, name: str, cwd: str) -> Session:
        file = RecordFile(self._store.path(name, cwd), name, cwd) if is_named(name) else None
        return Session(name, cwd, file, self._setup)

    def _with_places(self) -> set[Session]:
        return self._kept | self._visiting

    def _looked_after(self) -> set[Session]:
        return self._kept | self._visiting | self._in_jobs

    def _counted(self) -> Iterable[Session]:
        return (session for session in self._with_places() if not _is_doctor_s(session))

    async def _put_back(self, session: Session) -> None:
        had_place = session in self._kept or session in self._visiting
        if had_place:
            session.mark_used()
            self._last_used = time.time()
            # After a moment, so that the result is on its way first.
            asyncio.get_running_loop().call_later(0.001, self._setup.prepare_spare)
        try:
            if session.is_one_off:
                await to_the_end(session.close())
        finally:
            self._visiting.discard(session)
            if session not in self._kept:
                session.disconnect()
            session.save()

    @asynccontextmanager
    async def _if_idle(self, name: str, cwd: str) -> AsyncIterator[Session | None]:
        """The session, locked; or None if someone is using it."""
        session = self._session(name, cwd)
        try:
            if not await session.lock.try_acquire():
                if not session.lock.users:
                    session.disconnect()  # It is busy in another process, and no longer ours.
                yield None
                return
            try:
                session.load()
                try:
                    yield session
                finally:
                    session.save()
            finally:
                session.lock.release()
        finally:
            self._tidy(session)

    async def _evict_surplus(self, *, notebooks_first: bool = False) -> None:
        """Nobody asks for a notebook's session by name, so a row of them must not evict all."""
        limit = self._settings.max_sessions
        while True:
            kept = [session for session in self._kept if not _is_doctor_s(session)]
            idle = [session for session in kept if not session.lock.users]
            if len(kept) <= limit or not idle:
                return
            if notebooks_first:
                idle = [session for session in idle if session.record.is_a_notebook_s] or idle
            oldest = min(idle, key=lambda session: (session.record.last_used, session.record.name))
            self._kept.remove(oldest)
            with suppress(CellblockError):  # Its record is a newer release's.
                async with self._if_idle(oldest.record.name, oldest.record.cwd) as session:
                    # Without a kernel, another process has taken it over, and counts it.
                    if session and session.kernel:
                        await to_the_end(session.end(losses.evicted(limit)))

    def _tidy(self, session: Session) -> None:
        """Forget a session that nobody is using, unless there is something to remember."""
        self._released.set()
        if session.record.job:
            self._in_jobs.add(session)
        elif session.kernel or not session.record.kernel or session.record.is_named:
            self._in_jobs.discard(session)
        if session.lock.users or session.kernel:
            return
        self._kept.discard(session)
        key = (session.record.name, session.record.cwd)
        if session in self._in_jobs:
            return
        self._sessions.pop(key, None)
        if not (session.record.is_named or session.record.is_blank):
            self._sessions[key] = session  # Its record is nowhere else. Now it is the newest.
            if len(self._sessions) > MAX_REMEMBERED + self._settings.max_sessions:
                unused = (k for k, s in self._sessions.items() if not (s.lock.users or s.kernel))
                del self._sessions[next(unused)]

    async def _prepare_with_more_descriptors(
        self, session: Session, env: dict[str, str] | None, reset: bool
    ) -> Kernel:
        """Release the idle sessions, and if that does not help, restart the gateway."""
        await self.end_idle(losses.OUT_OF_DESCRIPTORS, [each.record for each in self._kept])
        try:
            return await session.prepare(env, reset)
        except OutOfDescriptors:
            if not await self._may_restart_gateway():
                raise
        await self._backend.shutdown()
        return await session.prepare(env, reset)

    async def _may_restart_gateway(self) -> bool:
        """Only one that we started, and only while no process has a cell running on it."""
        require_descriptors()  # If this process is the one that lacks them, it would not help.
        if self._settings.backend == "external":
            return False
        if any(each.running and each.gateway == self._backend.key for each in self.records()):
            return False
        gateway = await self._backend.health()
        models = (await gateway.all_kernels()).values() if gateway else ()
        return all(model.execution_state != "busy" for model in models)


def _is_doctor_s(session: Session) -> bool:
    return session.record.name.startswith(DOCTOR_PREFIX)


def _separate_kernel(other_cwd: str) -> Notice:
    text = (
        f"This is a separate kernel from that of the same session in {other_cwd!r}: "
        "a session has one kernel for each cwd."
    )
    return Notice("separate_kernel", text, other_cwd=other_cwd)

"""Takes a run from its request to its result. Every way of running cells comes through here."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from cellblock.artifacts.store import Store
from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.cancellation import Stop, Stopped, to_the_end
from cellblock.errors import Conflict
from cellblock.gateway.protocol import Capability
from cellblock.models.calls import Result
from cellblock.models.notebooks import NotebookRan
from cellblock.models.notices import Notice
from cellblock.runs.hostshell import HostShell
from cellblock.runs.network import refusal_notices
from cellblock.runs.outbox import Outbox
from cellblock.runs.run import Circumstances, Run
from cellblock.runs.target import SessionTarget
from cellblock.sessions.pool import Pool
from cellblock.sessions.session import Session

ResultT = TypeVar("ResultT", bound=Result | NotebookRan)


@dataclass(frozen=True)
class Destination:
    """The session that a run is for. With no name, or without `keep`, it ends with the run."""

    name: str | None
    cwd: str
    env: dict[str, str] | None = None
    reset: bool = False
    keep: bool = True


class Runs:
    """Gives each run its session, its audit entries, its files and its notices."""

    def __init__(self, backend: Backend, pool: Pool, store: Store, audit: AuditLog) -> None:
        self._backend, self._settings = backend, backend.settings
        self._pool, self._store, self._audit = pool, store, audit
        # The runs that the pool does not know by name, with the name that each caller gave.
        self._without_session: dict[Stop, str | None] = {}

    async def run(self, run: Run[ResultT], to: Destination) -> ResultT:
        """The waits can be cancelled. After them, a cancellation stops the code, and is raised
        once it has stopped. What the result would have said of lost state is kept for the next."""
        async with self._acquire(run, to) as session:
            try:
                await self._wait_for_turn(run, session, to)
            except Stopped:
                outbox = Outbox(session, self._store, 0)
                await run.run_cells(SessionTarget(session, run, outbox))  # It skips them all.
                result = run.result(_circumstances(session, 0))
            else:
                result = await to_the_end(self._run_in(session, run, to), run.stop)
            session.clear_notices()
            return result

    @asynccontextmanager
    async def prepared(self, run: Run[Any], to: Destination) -> AsyncIterator[Session]:
        """The session as `run` would find it for its first cell, for a caller who sends them."""
        async with self._acquire(run, to) as session:
            try:
                await self._wait_for_turn(run, session, to)
            except Stopped:
                raise Conflict("Nothing was started: the session was interrupted.") from None
            self._audit_call_in(session, run, to)
            await self._backend.sync.now(only_for_host=True)
            await to_the_end(self._pool.prepare(session, to.env, to.reset))
            session.begin_call(run.summary)
            yield session

    async def run_on_host(self, run: Run[Result], to: Destination, why: str) -> Result:
        """The fall-back of the `local` backend, when it has no Python to run bash from."""
        env = self._backend.environment(to.cwd) | (to.env or {})
        shell = HostShell(self._backend.workspace.root / to.cwd, env)
        self._audit_call(run, to.name, to.cwd, to.env or {}, is_contained=False)
        with self._interruptible(run, to.name):
            await to_the_end(run.run_cells(shell), run.stop)
        notice = Notice("bash_only", f"Only bash is available: {why}")
        return self._audited(run.result(Circumstances(notices=[notice])), to.name, to.cwd)

    def interrupt_without_session(self, name: str | None = None) -> bool:
        """Stop the per-call runs and host commands of that name, or all. False if none runs."""
        stops = [stop for stop, given in self._without_session.items() if name in (None, given)]
        for stop in stops:
            stop.set()
        return bool(stops)

    def _acquire(self, run: Run[Any], to: Destination) -> AbstractAsyncContextManager[Session]:
        if self._settings.kernel_mode == "per-call":
            return self._acquire_per_call(run, to)
        return self._pool.acquire(to.name, to.cwd, run.stop, is_one_off=not to.keep)

    @asynccontextmanager
    async def _acquire_per_call(self, run: Run[Any], to: Destination) -> AsyncIterator[Session]:
        with self._interruptible(run, to.name):
            async with self._pool.acquire(None, to.cwd, run.stop) as session:
                yield session

    @contextmanager
    def _interruptible(self, run: Run[Any], name: str | None) -> Iterator[None]:
        self._without_session[run.stop] = name
        try:
            yield
        finally:
            del self._without_session[run.stop]

    async def _wait_for_turn(self, run: Run[ResultT], session: Session, to: Destination) -> None:
        """For the gateway, and for a place. Raises `Stopped` on an interrupt."""
        if not self._backend.is_ready:
            async with self._pool.waiting(run.stop):
                await self._backend.acquire()
        await session.check(to.env, to.reset)
        await self._pool.wait_for_place(session, run.stop, run.seconds)

    async def _run_in(self, session: Session, run: Run[ResultT], to: Destination) -> ResultT:
        name = session.record.name
        self._audit_call_in(session, run, to)
        async with self._backend.sync.running(name, run.summary, run.stop.set) as activity:
            await self._pool.prepare(session, to.env, to.reset)
            session.begin_call(run.summary)

            outbox = Outbox(session, self._store, self._settings.max_artifact_bytes)
            target = SessionTarget(session, run, outbox)
            await run.run_cells(target)
            if target.report:
                activity.mark = target.report.volume_mark
                await outbox.collect_if_changed(target.report.outbox_stamp)

        circumstances = _circumstances(session, session.record.calls)
        circumstances.notices += outbox.notices
        circumstances.notices += await refusal_notices(self._backend, self._audit, name)
        circumstances.notices += activity.notices
        circumstances.files = outbox.files
        result = run.result(circumstances)
        if isinstance(result, Result):
            result.changes = activity.changes
        return self._audited(result, name, to.cwd)

    def _audit_call_in(self, session: Session, run: Run[Any], to: Destination) -> None:
        gateway = self._backend.gateway
        is_contained = gateway is not None and gateway.can(Capability.CONTAINED)
        env = session.record.env if to.env is None else to.env
        self._audit_call(run, session.record.name, to.cwd, env, is_contained)

    def _audit_call(
        self,
        run: Run[ResultT],
        session: str | None,
        cwd: str,
        env: dict[str, str],
        is_contained: bool,
    ) -> None:
        code = list(run.code.values())
        self._audit.require(
            "call", session=session, cwd=cwd, contained=is_contained, code=code, env_names=list(env)
        )

    def _audited(self, result: ResultT, session: str | None, cwd: str) -> ResultT:
        self._audit.note(
            "result", session=session, cwd=cwd, status=result.status, state=result.state
        )
        return result


def _circumstances(session: Session, call: int) -> Circumstances:
    record = session.record
    return Circumstances(call, record.state, session.is_one_off, list(record.notices))

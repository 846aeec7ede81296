"""The operations on sessions. Every way of running code meets in `Sessions.call`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Protocol, TypeVar

from cellblock.artifacts.store import Store
from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.backends.findings import findings
from cellblock.cancellation import Stop, to_the_end
from cellblock.errors import CellblockError, InvalidRequest, NotFound
from cellblock.models.artifacts import Artifact
from cellblock.models.base import Done
from cellblock.models.calls import BashRequest, Result, State
from cellblock.models.notebooks import NotebookRan
from cellblock.models.sessions import CheckpointRequest, SessionInfo, SessionList, SessionRef
from cellblock.sanitiser import sanitise
from cellblock.sessions import checkpoints, outbox
from cellblock.sessions.call import Call
from cellblock.sessions.hostshell import run_on_host
from cellblock.sessions.launcher import Launcher, outbox_of
from cellblock.sessions.pool import Pool
from cellblock.sessions.session import GATEWAY_GONE, Session

Outcome_co = TypeVar("Outcome_co", covariant=True)
T = TypeVar("T", bound=Result | NotebookRan)
Change = Callable[[Pool, Session, str], Awaitable[None]]


class Job(Protocol[Outcome_co]):
    """A call's cells, or a notebook's."""

    stop: Stop
    seconds: float

    async def run(self, session: Session) -> None: ...
    def result(self, state: State, news: list[str], files: list[Artifact]) -> Outcome_co: ...


class Sessions:
    def __init__(
        self, backend: Backend, store: Store, audit: AuditLog, *, keeps_spare: bool
    ) -> None:
        self.backend, self._settings = backend, backend.settings
        self._store, self._audit = store, audit
        self._pool = Pool(Launcher(backend, keeps_spare=keeps_spare))
        self._on_host: dict[Stop, str | None] = {}  # With the name of each one's session.
        self._chores = [
            asyncio.create_task(_every(self._settings.heartbeat_interval, self._pool.heartbeat)),
            asyncio.create_task(_every(self._settings.sweep_interval, self._pool.sweep)),
        ]

    async def call(
        self,
        job: Job[T],
        code: list[str],
        name: str | None,
        cwd: str,
        env: dict[str, str] | None,
        reset: bool = False,
    ) -> T:
        if self._settings.kernel_mode == "per-call":
            name = None

        async def work(session: Session) -> T:
            kernel = await self._pool.prepare(session, env, reset)
            record, gateway = session.record, kernel.gateway
            folder = outbox_of(kernel, record)
            note_result = self._audit_call(record.name, cwd, code, record.env, gateway.is_ours)
            record.calls += 1
            files: list[Artifact] = []
            notices: list[str] = []

            async def collect() -> None:
                limit = self._settings.max_artifact_bytes
                found = await outbox.collect(gateway.outbox, folder, record, self._store, limit)
                files.extend(found[0])
                notices.extend(found[1])

            with self.backend.guard.open_call():
                # The folder goes with its kernel, so one that dies is asked for its files first.
                with session.before_ending(collect):
                    await job.run(session)
                if session.kernel:
                    await collect()
                notices += map(sanitise, findings(self.backend, self._audit, record.name))
            return note_result(job.result(record.state, [*record.notices, *notices], files))

        return await self._pool.serve(name, cwd, work, job.stop, job.seconds, tells_news=True)

    async def call_on_host(self, call: Call, request: BashRequest, why: str) -> Result:
        """The fall-back of the `local` backend, when it has no Python to run bash from."""
        folder = self.backend.workspace.folder(request.cwd)
        cwd = self.backend.workspace.root / folder
        env = self.backend.environment(folder) | (request.env or {})
        note_result = self._audit_call(request.session, folder, call.code, request.env or {}, False)
        self._on_host[call.stop] = request.session
        try:
            running = call.run_with(lambda _, *rest: run_on_host(request.command, cwd, env, *rest))
            await to_the_end(running, call.stop)
        finally:
            del self._on_host[call.stop]
        return note_result(call.result("kept", [f"Only bash is available: {why}"], []))

    async def live(self) -> SessionList:
        """The sessions whose kernels the gateway has. This starts nothing."""
        known = [r for r in self._pool.records() if r.gateway == self.backend.key]
        if not known or not (gateway := await self.backend.health()):
            return SessionList(sessions=[])
        states = await gateway.states([str(record.kernel) for record in known])
        # A controller that was killed has left its record saying that it runs.
        found = [(r, r.running and states[r.kernel] != "idle") for r in known if r.kernel in states]
        infos = [
            SessionInfo(
                name=record.name,
                cwd=record.cwd,
                busy=busy,
                calls=record.calls,
                started=datetime.fromtimestamp(record.started, UTC),
                last_used=datetime.fromtimestamp(record.last_used, UTC),
                checkpoints=record.checkpoints,
            )
            for record, busy in found
            if busy or not record.is_expired
        ]
        return SessionList(sessions=sorted(infos, key=lambda info: (info.name, info.cwd)))

    def interrupt(self, ref: SessionRef) -> Done:
        on_host = [stop for stop, name in self._on_host.items() if name == ref.session]
        for stop in on_host:
            stop.set()
        if on_host or sum(self._pool.interrupt(ref.session, cwd) for cwd in self._cwds(ref)):
            return Done(text=f"Interrupted session {ref.session}.")
        return Done(text=f"Session {ref.session} is idle.")

    async def close_session(self, ref: SessionRef) -> Done:
        for cwd in self._cwds(ref):
            await self._pool.close_session(ref.session, cwd)
        return Done(text=f"Closed session {ref.session}.")

    async def checkpoint(self, request: CheckpointRequest) -> Done:
        news = await self._change(request, "checkpoint", checkpoints.take)
        return Done(text=f"Took checkpoint {request.name}.{news}")

    async def restore(self, request: CheckpointRequest) -> Done:
        await self._change(request, "restore", checkpoints.restore)
        return Done(text=f"Restored checkpoint {request.name}. Files were not rolled back.")

    async def fork(self, request: CheckpointRequest) -> Done:
        news = await self._change(request, "fork", checkpoints.fork)
        return Done(text=f"Forked session {request.session} as {request.name}.{news}")

    async def warm_up(self) -> None:
        await self.backend.acquire()
        if spare := self._pool.launcher.prepare_spare():
            await asyncio.wait([spare])

    async def mourn_gateway(self) -> None:
        await self._pool.end_idle(GATEWAY_GONE, self._pool.records())

    async def close(self) -> None:
        for stop in self._on_host:
            stop.set()
        for chore in self._chores:
            chore.cancel()
        await asyncio.wait(self._chores)
        await self._pool.close()

    def _audit_call(
        self, session: str | None, cwd: str, code: list[str], env: dict[str, str], contained: bool
    ) -> Callable[[T], T]:
        """Returns what records the call's result, and passes it on."""
        where = {"session": session, "cwd": cwd}
        self._audit.require("call", **where, contained=contained, code=code, env_names=list(env))

        def note_result(result: T) -> T:
            self._audit.note("result", **where, status=result.status, state=result.state)
            return result

        return note_result

    async def _change(self, request: CheckpointRequest, event: str, change: Change) -> str:
        """Returns what the next result will say of lost state, since that bears on this too."""

        async def audited(session: Session) -> str:
            self._audit.require(event, session=request.session, name=request.name)
            if request.env and not session.record.kernel:
                session.record.env = request.env
            await change(self._pool, session, request.name)
            is_new = [] if session.record.calls else ["The session is new, and has run nothing."]
            return "".join(f"\n{notice}" for notice in (*is_new, *session.record.notices))

        if self._settings.kernel_mode == "per-call":
            raise InvalidRequest("There are no checkpoints when kernel_mode is per-call.")
        known = self._pool.cwds(request.session) if request.cwd is None else []
        if len(known) > 1:
            raise InvalidRequest(
                f"Session {request.session!r} has a kernel in each of {known}. Give cwd."
            )
        cwd = known[0] if known else self.backend.workspace.folder(request.cwd)
        return await self._pool.serve(request.session, cwd, audited, Stop(), self._settings.timeout)

    def _cwds(self, ref: SessionRef) -> list[str]:
        cwds = self._pool.cwds(ref.session)
        if ref.cwd is not None:
            cwds = [cwd for cwd in cwds if cwd == self.backend.workspace.folder(ref.cwd)]
        if not cwds:
            raise NotFound(f"There is no session {ref.session!r}.")
        return cwds


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        with suppress(CellblockError, OSError):  # It is tried again in the next round.
            await chore()

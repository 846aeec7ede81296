"""The operations on checkpoints: take, restore, delete, and fork a session."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.cancellation import Stop, Stopped, to_the_end
from cellblock.errors import CellblockError, Conflict, InvalidRequest, NotFound
from cellblock.gateway.protocol import Capability
from cellblock.kernel.kernel import Kernel
from cellblock.models.base import Done
from cellblock.models.files import UndoRequest
from cellblock.models.sessions import CheckpointRequest, RestoreRequest
from cellblock.sanitiser import sanitise
from cellblock.sessions.service import Sessions
from cellblock.sessions.session import Session
from cellblock.workspace.changes import Changes

# How long a fork waits for a place. Its origin is one of the busy sessions meanwhile.
FORK_PLACE_SECONDS = 1


class Checkpoints:
    """Taking one, or forking, starts the session if need be. The others never do."""

    def __init__(self, sessions: Sessions, backend: Backend, audit: AuditLog) -> None:
        self._sessions, self._pool = sessions, sessions.pool
        self._backend, self._settings, self._audit = backend, backend.settings, audit

    async def take(self, request: CheckpointRequest) -> Done:
        """Raises `Conflict` for a name that is taken, at the limit, or if no copy is safe."""
        name = request.name
        async with self._session(request, "checkpoint") as (session, stop):
            names = await session.refresh_checkpoints()
            if name in names:
                raise Conflict(
                    f"This session already has a checkpoint {name!r}. "
                    "Delete that one, or choose another name."
                )
            if len(names) >= self._settings.max_checkpoints:
                raise Conflict(
                    f"This session already has {len(names)} checkpoints, which is the limit (the "
                    "`max_checkpoints` setting). Delete one to take another."
                )
            await self._start(session, request, stop)
            entry = await self._newest_history_entry()
            with _refused("No checkpoint was taken"):
                await to_the_end(session.take_checkpoint(name, entry))
            return Done(text=f"Took checkpoint {name}.{_pending_notices(session)}")

    async def restore(self, request: RestoreRequest) -> Done:
        """Put the variables back, and the files first if that is asked. Raises `NotFound`."""
        async with self._session(request, "restore") as (session, _):
            await _require_checkpoint(session, request.name)
            files = "Files were not rolled back."
            if request.files:
                # Files first: an undo may well be refused, and can itself be undone.
                with _refused(f"Checkpoint {request.name!r} was not restored"):
                    files = await self._restore_files(session, request)
            with _refused(f"The variables of checkpoint {request.name!r} were not restored"):
                await to_the_end(session.change_checkpoints("restore", request.name))
            session.mark_used()
        return Done(text=f"Restored checkpoint {request.name}. {files}")

    async def delete(self, request: CheckpointRequest) -> Done:
        """End a checkpoint's process, which frees its name and its place. Raises `NotFound`."""
        async with self._session(request, "delete_checkpoint") as (session, _):
            await _require_checkpoint(session, request.name)
            await to_the_end(session.change_checkpoints("delete_checkpoint", request.name))
        return Done(text=f"Deleted checkpoint {request.name}.")

    async def fork(self, request: CheckpointRequest) -> Done:
        """Start the session `name` with a copy of the variables. Raises `Conflict` or `Busy`."""
        name, pool = request.name, self._pool
        taken = Conflict(f"There is already a session {name!r}. Close it, or use another name.")
        async with self._session(request, "fork") as (origin, stop):
            if name == request.session or any(not r.is_expired for r in pool.records(name)):
                raise taken
            parent = await self._start(origin, request, stop)
            async with pool.acquire(name, origin.record.cwd, stop) as twin:
                if twin.record.kernel and not twin.record.is_expired:
                    raise taken
                await pool.wait_for_place(twin, stop, FORK_PLACE_SECONDS)
                await to_the_end(_fork(parent, origin, twin))
                await pool.keep(twin)
            forked = f"Forked session {request.session} as {name}."
            return Done(text=forked + _pending_notices(origin))

    async def _newest_history_entry(self) -> int:
        history = self._backend.workspace.history
        await self._backend.sync.now()
        return await asyncio.to_thread(history.newest_id) if history.database.exists() else 0

    async def _restore_files(self, session: Session, request: RestoreRequest) -> str:
        entry = session.record.checkpoint_entries.get(request.name)
        if entry is None:
            raise Conflict("nothing is known of the files at that time")
        await self._backend.sync.now()
        undo = UndoRequest(to=entry, refuse_review=request.refuse_review)
        changes = Changes(self._backend.workspace)
        return (await to_the_end(asyncio.to_thread(changes.undo, undo))).text

    @asynccontextmanager
    async def _session(
        self, request: CheckpointRequest, event: str
    ) -> AsyncIterator[tuple[Session, Stop]]:
        """The session, idle or with no kernel, and what an interrupt of it sets."""
        if self._settings.kernel_mode == "per-call":
            raise InvalidRequest("There are no checkpoints when kernel_mode is per-call.")
        cwd, stop = self._sessions.cwd_of(request), Stop()
        try:
            async with self._pool.acquire(request.session, cwd, stop) as session:
                async with self._pool.waiting(stop):
                    gateway = await self._backend.acquire()
                if not gateway.can(Capability.CHECKPOINTS):
                    raise InvalidRequest(
                        "This gateway is a stock one, which has no checkpoints. "
                        "Use the docker backend."
                    )
                named = request.model_dump(include={"session", "name", "files"})
                self._audit.require(event, **named)
                await session.reconnect()
                yield session, stop
        except Stopped:
            raise Conflict("Nothing was done: the session was interrupted.") from None

    async def _start(self, session: Session, request: CheckpointRequest, stop: Stop) -> Kernel:
        env = None if session.record.kernel else request.env
        await session.check(env, reset=False)
        if session.kernel and session.record.is_named:
            # It needs no place here, and the copy may yet be refused: nobody is evicted for it.
            session.mark_used()
            return session.kernel
        await self._pool.wait_for_place(session, stop, self._settings.timeout)
        return await to_the_end(self._pool.prepare(session, env))


async def _fork(parent: Kernel, origin: Session, twin: Session) -> None:
    with _refused("The session was not forked"):
        kernel = await parent.fork()
    try:
        await twin.become_fork(kernel, origin.record)
    except CellblockError:
        await kernel.end()
        raise


async def _require_checkpoint(session: Session, name: str) -> None:
    names = await session.refresh_checkpoints()
    if name not in names:
        raise NotFound(
            f"This session has no checkpoint {name!r}. It has: {', '.join(names) or 'none'}."
        )


def _pending_notices(session: Session) -> str:
    """What the next result will say of lost state, since that bears on a copy too."""
    is_new = [] if session.record.calls else ["The session is new, and has run nothing."]
    return "".join(f"\n{notice}" for notice in (*is_new, *session.record.notices))


@contextmanager
def _refused(outcome: str) -> Iterator[None]:
    try:
        yield
    except Conflict as refusal:
        raise Conflict(sanitise(f"{outcome}: {str(refusal).removesuffix('.')}.")) from None

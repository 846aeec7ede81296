"""The operations on sessions that run no code: list, interrupt and close. And the pool's upkeep."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from cellblock.backends import Backend
from cellblock.cancellation import Stop, to_the_end
from cellblock.errors import CellblockError, InvalidRequest, NotFound
from cellblock.models.base import Done
from cellblock.models.sessions import SessionInfo, SessionList, SessionRef
from cellblock.sessions import losses
from cellblock.sessions.pool import Pool
from cellblock.sessions.setup import KernelSetup
from cellblock.sessions.transcript import Transcript
from cellblock.workspace import MOUNT_POINT

logger = logging.getLogger(__name__)


class Sessions:
    """It owns the pool, and keeps its heartbeat and its sweep going until `close`."""

    def __init__(self, backend: Backend, *, keeps_spare: bool) -> None:
        self._backend, settings = backend, backend.settings
        self._setup = KernelSetup(backend, keeps_spare=keeps_spare)
        self.pool = Pool(self._setup)
        self._periodic_tasks = [
            asyncio.create_task(_every(settings.heartbeat_interval, self.pool.heartbeat)),
            asyncio.create_task(_every(settings.sweep_interval, self.pool.sweep)),
        ]

    async def live(self) -> SessionList:
        """The sessions whose kernels the gateway has. This starts nothing."""
        records = [each for each in self.pool.records() if each.gateway == self._backend.key]
        gateway = await self._backend.health() if records else None
        if not gateway:
            return SessionList(sessions=[])
        kernels = await gateway.kernels([str(record.kernel) for record in records])
        infos = []
        for record in sorted(records, key=lambda record: (record.name, record.cwd)):
            kernel = kernels.get(str(record.kernel))
            # A controller that was killed has left its record saying that it runs.
            is_running = record.running or record.job is not None
            is_busy = is_running and kernel is not None and kernel.execution_state != "idle"
            if kernel and (is_busy or record.job or not record.is_expired):
                info = SessionInfo(
                    name=record.name,
                    cwd=record.cwd,
                    busy=is_busy,
                    calls=record.calls,
                    started=datetime.fromtimestamp(record.started, UTC),
                    last_used=datetime.fromtimestamp(record.last_used, UTC),
                    checkpoints=kernel.checkpoints,
                )
                infos.append(info)
        return SessionList(sessions=infos)

    def interrupt(self, ref: SessionRef) -> bool:
        """False if the session has no call to interrupt. Raises `NotFound`."""
        return any([self.pool.interrupt(ref.session, cwd) for cwd in self._existing_cwds(ref)])  # noqa: C419

    def jobs_of(self, ref: SessionRef) -> list[str]:
        """The ids of jobs that may be running cells in the session."""
        records = (self.pool.peek(ref.session, cwd) for cwd in self._cwds(ref))
        return [record.job for record in records if record and record.job]

    async def close_session(self, ref: SessionRef) -> Done:
        """Interrupt it, wait for its calls, and end it with its record. Raises `NotFound`."""
        for cwd in self._existing_cwds(ref):
            self.pool.interrupt(ref.session, cwd)
            async with self.pool.acquire(ref.session, cwd, Stop()) as session:
                await to_the_end(session.close())
        return Done(text=f"Closed session {ref.session}.")

    def transcript(self, ref: SessionRef) -> Transcript:
        """What a session has run. Raises `NotFound`."""
        record = self.pool.peek(ref.session, self.cwd_of(ref))
        if not record:
            raise NotFound(f"There is no session {ref.session!r}, or it has run nothing.")
        return Transcript(self._backend.settings.home, record.transcript)

    def cwd_of(self, ref: SessionRef) -> str:
        """The one kernel that `ref` means, which need not exist yet."""
        cwds = self._cwds(ref)
        if len(cwds) > 1:
            raise InvalidRequest(
                f"Session {ref.session!r} has a kernel in each of {cwds}. Give cwd."
            )
        return cwds[0] if cwds else self._backend.workspace.folder(ref.cwd)

    async def warm_up(self) -> None:
        """Start the gateway, and the spare kernel if one is kept, and wait for both."""
        await self._backend.acquire()
        spare = self._setup.prepare_spare()
        if spare:
            await asyncio.wait([spare])

    async def mark_sessions_lost(self) -> None:
        """Once the gateway has been stopped."""
        await self.pool.end_idle(losses.GATEWAY_GONE, self.pool.records())

    async def close(self) -> None:
        """Stop the periodic tasks and close the pool. Named sessions live on."""
        for task in self._periodic_tasks:
            task.cancel()
        await asyncio.wait(self._periodic_tasks)
        await self.pool.close()

    def _existing_cwds(self, ref: SessionRef) -> list[str]:
        cwds = self._cwds(ref)
        if not cwds:
            raise NotFound(f"There is no session {ref.session!r}.")
        return cwds

    def _cwds(self, ref: SessionRef) -> list[str]:
        """A session's folder may have been renamed or deleted since it started there."""
        known = self.pool.cwds(ref.session)
        if ref.cwd is None:
            return known
        roots = (self._backend.workspace.root, MOUNT_POINT)
        spelled = [os.path.relpath(os.path.join(root, ref.cwd), root) for root in roots]
        resolved = self._resolved(ref.cwd)
        for cwd in (resolved, *spelled):
            if cwd in known:
                return [cwd]
        if resolved is None:  # It may have been a symlink to one of those that are gone.
            return [cwd for cwd in known if self._resolved(cwd) is None]
        return []

    def _resolved(self, cwd: str) -> str | None:
        try:
            return self._backend.workspace.folder(cwd)
        except InvalidRequest:
            return None


async def _every(seconds: float, task: Callable[[], Awaitable[None]]) -> None:
    """Whatever goes wrong, it is tried again in the next round."""
    while True:
        await asyncio.sleep(seconds)
        try:
            await task()
        except (CellblockError, OSError) as error:
            logger.debug("The %s failed: %s", task.__name__, error)
        except Exception:
            logger.exception("The %s failed.", task.__name__)

"""Checkpoint, restore and fork, for a session whose turn the caller holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from cellblock.cancellation import Stop
from cellblock.errors import CellblockError, Conflict, InvalidRequest, NotFound
from cellblock.sanitiser import sanitise
from cellblock.sessions.pool import Pool
from cellblock.sessions.session import Session


async def take(pool: Pool, session: Session, name: str) -> None:
    await _require_capability(pool)
    kernel, record = await session.prepare(), session.record
    if name in record.checkpoints:
        raise Conflict(f"This session already has a checkpoint {name!r}. Choose another name.")
    if len(record.checkpoints) >= pool.launcher.settings.max_checkpoints:
        raise Conflict(
            f"This session already has {len(record.checkpoints)} checkpoints, which is "
            "the limit (the `max_checkpoints` setting)."
        )
    with _refused("No checkpoint was taken"):
        await kernel.act("checkpoint", name)
    record.checkpoints = [*record.checkpoints, name]


async def restore(pool: Pool, session: Session, name: str) -> None:
    await _require_capability(pool)
    await session.reconnect()
    if not session.kernel or name not in session.record.checkpoints:
        known = ", ".join(session.record.checkpoints) or "none"
        raise NotFound(f"This session has no checkpoint {name!r}. It has: {known}.")
    with _refused(f"Checkpoint {name!r} was not restored"):
        await session.kernel.replace_process("restore", name)
    session.record.deaths = 0
    session.record.clear_news()


async def fork(pool: Pool, origin: Session, name: str) -> None:
    taken = Conflict(f"There is already a session {name!r}. Close it, or use another name.")
    if name == origin.record.name or any(not r.is_expired for r in pool.records(name)):
        raise taken
    await _require_capability(pool)
    parent = await origin.prepare()
    with _refused("The session was not forked"):
        kernel = await parent.fork()

    async def settle(session: Session) -> None:
        if session.record.kernel and not session.record.is_expired:
            raise taken
        await session.end()
        session.record.env, session.record.calls = origin.record.env, origin.record.calls
        session.record.deaths = 0
        session.record.clear_news()
        await pool.launcher.enter_fork(session.adopt(kernel), session.record)

    try:
        await pool.serve(name, origin.record.cwd, settle, Stop(), patience=1)
    except CellblockError:
        await kernel.end()
        raise


async def _require_capability(pool: Pool) -> None:
    if "checkpoints" not in (await pool.launcher.backend.acquire()).about.get("capabilities", ()):
        raise InvalidRequest(
            "This gateway is a stock one, which has no checkpoints. Use the docker backend."
        )


@contextmanager
def _refused(outcome: str) -> Iterator[None]:
    try:
        yield
    except Conflict as refusal:
        raise Conflict(sanitise(f"{outcome}: {refusal}.")) from None

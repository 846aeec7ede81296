"""A command's way to the controller, and what a signal does on that way."""

import asyncio
import secrets
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

import uvloop

from cellblock import audit
from cellblock.client.transport import transport_for
from cellblock.errors import CellblockError
from cellblock.frontends.cli import streams
from cellblock.models.calls import Progress
from cellblock.models.operations import CLOSE_SESSION, INTERRUPT, Operation, RequestT, ResponseT
from cellblock.models.sessions import SessionRef
from cellblock.settings import Settings

T = TypeVar("T")

# Longer than the controller takes to stop any cell, and to restore its session.
SECONDS_TO_STOP = 8


class Client:
    """A signal interrupts the running cell, so that its result still comes. When no cell is
    running, or at a second signal, it cancels the work."""

    def __init__(self, settings: Settings, *, keeps_spare: bool = False) -> None:
        self.settings = settings
        self.is_told_to_end = False
        self._loop = uvloop.new_event_loop()
        self.transport = transport_for(settings, keeps_spare=keeps_spare)
        self._work: asyncio.Future[Any] | None = None
        self._running: SessionRef | None = None
        self._interrupting: asyncio.Task[None] | None = None

    def drive(self, work: Awaitable[T]) -> T:
        """Run a command's work with the signals handled, and close the transport after it."""

        async def then_close() -> T:
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    self._loop.add_signal_handler(number, self._on_signal, number)
            try:
                return await work
            finally:
                await self.transport.close()

        audit.front_door.set("cli")
        return self._loop.run_until_complete(then_close())

    async def cancellable(self, work: Awaitable[T], message: str = "Cancelled.") -> T:
        """Await `work`. If a signal cancels it, raise `Cancelled` with `message`."""
        task = asyncio.ensure_future(work)
        self._work = task
        try:
            return await task
        except asyncio.CancelledError:
            raise streams.Cancelled(message) from None
        finally:
            self._running = None
            if self._interrupting:
                self._interrupting.cancel()

    async def follow(
        self,
        operation: Operation[RequestT, ResponseT],
        request: RequestT,
        on_progress: Callable[[Progress], Awaitable[None]],
    ) -> ResponseT:
        """Carry out an operation that streams, passing on its progress. Returns the response."""

        async def events() -> ResponseT:
            session, cwd = getattr(request, "session", None), getattr(request, "cwd", None)
            running = SessionRef(session=session, cwd=cwd or ".") if session else None
            async with aclosing(self.transport.stream(operation, request)) as stream:
                async for event in stream:
                    if not isinstance(event, Progress):
                        return event
                    # Before its first event the call is queued, and the session is another's.
                    self._running, running = self._running or running, None
                    await on_progress(event)
            raise CellblockError("The controller ended the call without a response.")

        return await self.cancellable(events(), "The call was cancelled.")

    @asynccontextmanager
    async def session(self, name: str | None) -> AsyncIterator[str]:
        """The named session, or one that ends here."""
        own = own_session_name()
        try:
            yield own if name is None else name
        finally:
            if name is None and self.settings.url:  # Our own controller ends it as it closes.
                with suppress(CellblockError):
                    closing = self.transport.perform(CLOSE_SESSION, SessionRef(session=own))
                    await self.cancellable(closing)

    def _on_signal(self, number: int) -> None:
        self.is_told_to_end |= number != signal.SIGINT
        running, self._running = self._running, None
        if self._work and running:
            self._interrupting = self._loop.create_task(self._interrupt(running, self._work))
        elif self._work:
            self._work.cancel()

    async def _interrupt(self, running: SessionRef, work: "asyncio.Future[Any]") -> None:
        with suppress(CellblockError):  # In per-call mode the name means nothing.
            await self.transport.perform(INTERRUPT, running)
            await asyncio.wait([work], timeout=SECONDS_TO_STOP)
        work.cancel()


def own_session_name() -> str:
    return f"~cli-{secrets.token_hex(8)}"

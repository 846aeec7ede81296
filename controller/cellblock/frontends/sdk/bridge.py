"""Runs async code for a sync caller, on an event loop in a thread of its own."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, wait
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import uvloop

from cellblock.errors import InvalidRequest

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner", covariant=True)

CLOSED = "This sandbox has been closed, or belongs to another process. Open a new one."


class Bridge:
    """The loop and its thread, which start at once. Any other thread may wait on them."""

    def __init__(self) -> None:
        self._pid: int | None = os.getpid()
        self._closing = threading.RLock()
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._finished = asyncio.Event()
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=[started], name="cellblock", daemon=True
        )
        self._thread.start()
        self._loop = started.result()

    @property
    def is_open(self) -> bool:
        """A forked child has no copy of the thread, and would wait for it for ever."""
        return self._pid == os.getpid()

    def wait_for(self, begin: Callable[[], Awaitable[T]]) -> T:
        """On Ctrl-C the work is cancelled, and the interrupt goes on once it has stopped."""
        done: Future[asyncio.Future[T]] = Future()
        tasks: list[asyncio.Future[T]] = []

        async def work() -> T:
            return await begin()  # In the task, so that a failure to begin is its result too.

        def start() -> None:
            tasks.append(asyncio.create_task(work()))
            tasks[0].add_done_callback(done.set_result)

        with self._closing:
            if not self.is_open:
                raise InvalidRequest(CLOSED)
            self._loop.call_soon_threadsafe(start)
        try:
            return done.result().result()
        except asyncio.CancelledError:  # Another thread closed the sandbox.
            raise InvalidRequest(CLOSED) from None
        finally:
            if not done.done():
                self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                wait([done])

    def iterate(self, events: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        """Yield each event as it comes. Leaving the loop early closes `events`."""
        try:
            while (event := self.wait_for(lambda: anext(events, None))) is not None:
                yield event
        finally:
            # The garbage collector may bring us here on the loop's thread, which cannot wait.
            if self.is_open and threading.current_thread() is not self._thread:
                self.wait_for(events.aclose)

    def close(self) -> None:
        """End the loop, and wait for its thread. A second call does nothing."""
        with self._closing:
            if self.is_open:
                self._pid = None
                self._loop.call_soon_threadsafe(self._finished.set)
        self._thread.join()

    def _serve(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        with self._runner:
            started.set_result(self._runner.get_loop())
            self._runner.run(self._finished.wait())


class Blocking(Generic[Inner]):
    """The base of each sync class, which runs the methods of its async twin on a bridge."""

    def __init__(self, inner: Inner, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge


def blocking(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[Inner], P], T]:
    def call(self: Blocking[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = method(self._inner, *args, **kwargs)
        try:
            return self._bridge.wait_for(lambda: work)
        finally:
            if not self._bridge.is_open:
                work.close()

    functools.update_wrapper(call, method)
    return call

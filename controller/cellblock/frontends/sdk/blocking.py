"""The sync SDK: the async one, on an event loop in a thread of its own."""

import asyncio
import atexit
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, wait
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import uvloop

from cellblock.errors import InvalidRequest
from cellblock.frontends.sdk.sandbox import (
    AnyPath,
    AsyncArtifacts,
    AsyncFiles,
    AsyncNotebooks,
    AsyncSandbox,
    AsyncSession,
    Cells,
)
from cellblock.frontends.tools import AsyncTools
from cellblock.models.calls import Progress, Result

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")

CLOSED = "This sandbox has been closed, or belongs to another process. Open a new one."


class Bridge:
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

        def start() -> None:
            tasks.append(asyncio.ensure_future(begin()))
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
        try:
            while (event := self.wait_for(lambda: anext(events, None))) is not None:
                yield event
        finally:
            # The garbage collector may bring us here on the loop's thread, which cannot wait.
            if self.is_open and threading.current_thread() is not self._thread:
                self.wait_for(events.aclose)

    def close(self) -> None:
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


class Session(Blocking[AsyncSession]):
    run = blocking(AsyncSession.run)
    bash = blocking(AsyncSession.bash)
    interrupt = blocking(AsyncSession.interrupt)
    checkpoint = blocking(AsyncSession.checkpoint)
    restore = blocking(AsyncSession.restore)
    close = blocking(AsyncSession.close)

    @property
    def name(self) -> str:
        return self._inner.name

    def stream(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> Generator[Progress | Result, None, None]:
        return self._bridge.iterate(self._inner.stream(cells, timeout=timeout, reset=reset))

    def fork(self, name: str) -> "Session":
        return Session(blocking(AsyncSession.fork)(self, name), self._bridge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Artifacts(Blocking[AsyncArtifacts]):
    read = blocking(AsyncArtifacts.read)
    page = blocking(AsyncArtifacts.page)
    download = blocking(AsyncArtifacts.download)
    delete = blocking(AsyncArtifacts.delete)
    list = blocking(AsyncArtifacts.list)


class Files(Blocking[AsyncFiles]):
    put = blocking(AsyncFiles.put)
    get = blocking(AsyncFiles.get)
    download = blocking(AsyncFiles.download)
    list = blocking(AsyncFiles.list)


class Notebooks(Blocking[AsyncNotebooks]):
    edit = blocking(AsyncNotebooks.edit)
    read = blocking(AsyncNotebooks.read)
    create = blocking(AsyncNotebooks.create)
    run = blocking(AsyncNotebooks.run)


class Tools(Blocking[AsyncTools]):
    definitions = blocking(AsyncTools.definitions)
    call = blocking(AsyncTools.call)


class Sandbox(Blocking[AsyncSandbox]):
    """`AsyncSandbox` for sync code. Any thread may call it, even inside a running event loop."""

    sessions = blocking(AsyncSandbox.sessions)
    warm_up = blocking(AsyncSandbox.warm_up)
    gateway_status = blocking(AsyncSandbox.gateway_status)
    stop_gateway = blocking(AsyncSandbox.stop_gateway)

    def __init__(self, workspace: AnyPath | None = None, **settings: Any) -> None:
        super().__init__(AsyncSandbox(workspace, **settings), Bridge())
        self.artifacts = Artifacts(self._inner.artifacts, self._bridge)
        self.files = Files(self._inner.files, self._bridge)
        self.notebooks = Notebooks(self._inner.notebooks, self._bridge)
        self.tools = Tools(self._inner.tools, self._bridge)
        own = Session(self._inner._own, self._bridge)
        self.run, self.stream, self.bash = own.run, own.stream, own.bash
        self.interrupt, self.checkpoint = own.interrupt, own.checkpoint
        self.restore, self.fork = own.restore, own.fork
        atexit.register(self.close)

    @classmethod
    def connect(cls, url: str, token: str | None = None) -> Self:
        return cls(url=url or "", token=token)

    def session(
        self,
        name: str | None = None,
        *,
        cwd: AnyPath | None = None,
        env: dict[str, str] | None = None,
    ) -> Session:
        return Session(self._inner.session(name, cwd=cwd, env=env), self._bridge)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._bridge.is_open:
            try:
                self._bridge.wait_for(self._inner.close)
            finally:
                self._bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

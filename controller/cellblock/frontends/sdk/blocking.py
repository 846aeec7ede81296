"""The sync SDK: each class is its async twin, across a bridge."""

import atexit
import functools
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from cellblock.frontends.sdk.arguments import AnyPath, Cells
from cellblock.frontends.sdk.bridge import Blocking, Bridge, blocking
from cellblock.frontends.sdk.jobs import AsyncJob, AsyncJobs
from cellblock.frontends.sdk.sandbox import AsyncSandbox
from cellblock.frontends.sdk.session import AsyncSession, AsyncSessionMethods
from cellblock.frontends.sdk.stores import AsyncArtifacts, AsyncFiles, AsyncNotebooks
from cellblock.frontends.tools import AsyncTools
from cellblock.models.calls import Progress, Result
from cellblock.models.jobs import JobReport
from cellblock.settings import SettingKeywords

InnerT = TypeVar("InnerT", bound=AsyncSessionMethods, covariant=True)

AnyInnerT = TypeVar("AnyInnerT")
P = ParamSpec("P")


class Job(Blocking[AsyncJob]):
    """A handle on a job, which goes on whether or not anyone has one."""

    refresh = blocking(AsyncJob.refresh)
    read = blocking(AsyncJob.read)
    wait = blocking(AsyncJob.wait)
    write = blocking(AsyncJob.write)
    kill = blocking(AsyncJob.kill)

    @property
    def id(self) -> str:
        """By which any process can `get` it."""
        return self._inner.id

    @property
    def report(self) -> JobReport:
        """How the job stood at this handle's latest request."""
        return self._inner.report

    @property
    def running(self) -> bool:
        """This asks the gateway, unless the job is known to have ended."""
        return self.exit_code is None

    @property
    def exit_code(self) -> int | None:
        """None while it runs. For cells it is 0, or 1 if one failed."""
        if self._inner.running:
            self.refresh()
        return self._inner.exit_code


def giving_a_job(
    method: Callable[Concatenate[AnyInnerT, P], Coroutine[Any, Any, AsyncJob]],
) -> Callable[Concatenate[Blocking[AnyInnerT], P], Job]:
    """As `blocking`, for a method that returns a job."""
    wait = blocking(method)

    def call(self: Blocking[AnyInnerT], /, *args: P.args, **kwargs: P.kwargs) -> Job:
        return Job(wait(self, *args, **kwargs), self._bridge)

    functools.update_wrapper(call, method)
    return call


class Jobs(Blocking[AsyncJobs]):
    """`Sandbox.jobs`: the workspace's jobs, whichever process started them."""

    start = giving_a_job(AsyncJobs.start)
    get = giving_a_job(AsyncJobs.get)
    list = blocking(AsyncJobs.list)


class SessionMethods(Blocking[InnerT]):
    """`AsyncSessionMethods` for sync code."""

    run = blocking(AsyncSessionMethods.run)
    bash = blocking(AsyncSessionMethods.bash)
    start = giving_a_job(AsyncSessionMethods.start)
    interrupt = blocking(AsyncSessionMethods.interrupt)
    checkpoint = blocking(AsyncSessionMethods.checkpoint)
    restore = blocking(AsyncSessionMethods.restore)
    delete_checkpoint = blocking(AsyncSessionMethods.delete_checkpoint)
    export = blocking(AsyncSessionMethods.export)

    def stream(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> Generator[Progress | Result, None, None]:
        """As `run`, but yields chunks, displays and cell states as they come, and last the
        `Result`. Closing the generator stops the call."""
        return self._bridge.iterate(self._inner.stream(cells, timeout=timeout, reset=reset))

    def fork(self, name: str) -> "Session":
        """A second session, which starts with the variables of this one. Raises `Conflict`."""
        return Session(blocking(AsyncSessionMethods.fork)(self, name), self._bridge)


class Session(SessionMethods[AsyncSession]):
    """A name, a cwd and an env, from `Sandbox.session`. The first call starts its kernel."""

    close = blocking(AsyncSession.close)

    @property
    def name(self) -> str:
        """That of a session which was given none starts with `~`."""
        return self._inner.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Artifacts(Blocking[AsyncArtifacts]):
    """`Sandbox.artifacts`: stored output, and the files that code put in $ARTIFACTS."""

    read = blocking(AsyncArtifacts.read)
    page = blocking(AsyncArtifacts.page)
    download = blocking(AsyncArtifacts.download)
    delete = blocking(AsyncArtifacts.delete)
    list = blocking(AsyncArtifacts.list)


class Files(Blocking[AsyncFiles]):
    """`Sandbox.files`: the files of the workspace."""

    put = blocking(AsyncFiles.put)
    get = blocking(AsyncFiles.get)
    download = blocking(AsyncFiles.download)
    history = blocking(AsyncFiles.history)
    diff = blocking(AsyncFiles.diff)
    held = blocking(AsyncFiles.held)
    undo = blocking(AsyncFiles.undo)
    apply = blocking(AsyncFiles.apply)
    discard = blocking(AsyncFiles.discard)
    list = blocking(AsyncFiles.list)


class Notebooks(Blocking[AsyncNotebooks]):
    """`Sandbox.notebooks`: read, edit and run Jupyter notebooks."""

    edit = blocking(AsyncNotebooks.edit)
    read = blocking(AsyncNotebooks.read)
    create = blocking(AsyncNotebooks.create)
    run = blocking(AsyncNotebooks.run)
    start = giving_a_job(AsyncNotebooks.start)


class Tools(Blocking[AsyncTools]):
    """`Sandbox.tools`: the tools for a model, in plain function calling."""

    definitions = blocking(AsyncTools.definitions)
    call = blocking(AsyncTools.call)


class Sandbox(SessionMethods[AsyncSandbox]):
    """A place to run code, with `workspace` (by default the current folder) as its files.

        with Sandbox("project", memory="2g") as box:
            print(box.run("6 * 7").text)

    It is `AsyncSandbox` for sync code. Any thread may call it, even inside a running event loop.
    """

    exec = blocking(AsyncSandbox.exec)
    sessions = blocking(AsyncSandbox.sessions)
    warm_up = blocking(AsyncSandbox.warm_up)
    gateway_status = blocking(AsyncSandbox.gateway_status)
    stop_gateway = blocking(AsyncSandbox.stop_gateway)

    def __init__(
        self, workspace: AnyPath | None = None, **settings: Unpack[SettingKeywords]
    ) -> None:
        super().__init__(AsyncSandbox(workspace, **settings), Bridge())
        self.artifacts = Artifacts(self._inner.artifacts, self._bridge)
        self.files = Files(self._inner.files, self._bridge)
        self.jobs = Jobs(self._inner.jobs, self._bridge)
        self.notebooks = Notebooks(self._inner.notebooks, self._bridge)
        self.tools = Tools(self._inner.tools, self._bridge)
        atexit.register(self.close)

    @classmethod
    def connect(cls, url: str, token: str | None = None) -> Self:
        """The same interface, against the server at `url`. `token` defaults to the setting."""
        return cls(url=url or "", token=token)

    def session(
        self,
        name: str | None = None,
        *,
        cwd: AnyPath | None = None,
        env: dict[str, str] | None = None,
    ) -> Session:
        """A named session outlives this sandbox. One with no name is closed with it."""
        return Session(self._inner.session(name, cwd=cwd, env=env), self._bridge)

    def close(self) -> None:
        """Stop running calls and end the unnamed sessions. Named ones, and the gateway, go on."""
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

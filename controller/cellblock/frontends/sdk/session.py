"""`AsyncSession`: calls, checkpoints and forks."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any, Self

from cellblock.client.transport import Transport
from cellblock.errors import NotFound
from cellblock.frontends.sdk.arguments import AnyPath, Cells, as_text
from cellblock.frontends.sdk.jobs import AsyncJob
from cellblock.models import operations as ops
from cellblock.models.calls import BashRequest, ExecuteRequest, Progress, Result
from cellblock.models.jobs import CellsJob
from cellblock.models.notebooks import NotebookExported, SessionExport
from cellblock.models.sessions import CheckpointRequest, RestoreRequest, SessionRef


class AsyncSessionMethods:
    """What a session can do. A sandbox has these methods too, for a session of its own.

    Code that fails gives a `Result`. A `CellblockError` means that the request itself failed.
    """

    def __init__(
        self,
        transport: Transport,
        name: str | None,
        cwd: AnyPath | None,
        env: dict[str, str] | None,
        unnamed_in_use: set["AsyncSessionMethods"],
    ) -> None:
        self.transport = transport
        unnamed = f"~{secrets.token_hex(8)}"
        self._ref = SessionRef.of(session=unnamed if name is None else name, cwd=as_text(cwd))
        self._env, self._unnamed_in_use = env, unnamed_in_use if name is None else set()

    async def run(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> Result:
        """Run one cell, or several in order, and return what happened.

        `timeout` is the seconds for all of them, from 1 to 600. `reset` starts with a new kernel.
        Raises `Busy` if the call waited too long for its turn, and then nothing has run.
        """
        return await self.transport.perform(ops.EXECUTE, self._request(cells, timeout, reset))

    def stream(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> AsyncGenerator[Progress | Result, None]:
        """As `run`, but yields chunks, displays and cell states as they come, and last the
        `Result`. Closing the generator stops the call."""
        return self.transport.stream(ops.EXECUTE, self._request(cells, timeout, reset))

    async def bash(self, command: str, *, timeout: float | None = None) -> Result:
        """Run a shell command in the session's cwd and env. An exit code but 0 is an `error`."""
        request = BashRequest.of(command=command, timeout=timeout, **self._use())
        return await self.transport.perform(ops.BASH, request)

    async def start(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> AsyncJob:
        """Run cells in the background. The session is busy until they end, and keeps their work.

        `timeout` lowers `max_job_seconds`. Raises `Busy` if `max_jobs` are running.
        """
        request = CellsJob.of(cells=_listed(cells), timeout=timeout, reset=reset, **self._use())
        return AsyncJob(self.transport, await self.transport.perform(ops.START_CELLS, request))

    async def interrupt(self) -> None:
        """Stop the running call, which then returns as `cancelled`. With none, do nothing."""
        with suppress(NotFound):
            await self.transport.perform(ops.INTERRUPT, self._own_ref())

    async def checkpoint(self, name: str) -> None:
        """Keep the variables as they are now, for `restore`.

        Raises `Conflict` if the name is taken, if there are `max_checkpoints` already, or if the
        kernel holds something that cannot be copied, such as a running thread.
        """
        await self.transport.perform(ops.CHECKPOINT, self._naming(name))

    async def restore(self, name: str, *, files: bool = False) -> None:
        """Put the variables back as they were at a checkpoint, which stays. Raises `NotFound`.

        With `files`, also undo what any session has changed in the workspace since. That raises
        `Conflict`, and restores nothing, if the host has changed one of those files too.
        """
        request = RestoreRequest.of(files=files, **vars(self._naming(name)))
        await self.transport.perform(ops.RESTORE, request)

    async def delete_checkpoint(self, name: str) -> None:
        """Free a checkpoint's name and memory. Raises `NotFound`."""
        ref = CheckpointRequest.of(name=name, **vars(self._own_ref()))
        await self.transport.perform(ops.DELETE_CHECKPOINT, ref)

    async def fork(self, name: str) -> "AsyncSession":
        """A second session, which starts with the variables of this one.

        Raises `Conflict` if that name has a session, or as `checkpoint` does.
        """
        await self.transport.perform(ops.FORK, self._naming(name))
        return AsyncSession(self.transport, name, self._ref.cwd, self._env, set())

    async def export(self, path: AnyPath, *, overwrite: bool = False) -> NotebookExported:
        """Write the cells that the session has run as a notebook, with their outputs.

        `path` is relative to the workspace. Raises `NotFound` if nothing has run, and `Conflict`
        if the file exists and `overwrite` is not set.
        """
        request = SessionExport.of(path=as_text(path), overwrite=overwrite, **vars(self._own_ref()))
        return await self.transport.perform(ops.EXPORT_SESSION, request)

    async def _close_session(self) -> None:
        self._unnamed_in_use.discard(self)
        with suppress(NotFound):
            await self.transport.perform(ops.CLOSE_SESSION, self._own_ref())

    def _request(self, cells: Cells, timeout: float | None, reset: bool) -> ExecuteRequest:
        return ExecuteRequest.of(cells=_listed(cells), timeout=timeout, reset=reset, **self._use())

    def _use(self) -> dict[str, Any]:
        """The fields of a request that may start the kernel, which the sandbox must then end."""
        self._unnamed_in_use.add(self)
        return {"session": self._ref.session, "cwd": self._ref.cwd, "env": self._env}

    def _own_ref(self) -> SessionRef:
        return SessionRef(session=self._ref.session, cwd=self._ref.cwd or ".")

    def _naming(self, name: str) -> CheckpointRequest:
        return CheckpointRequest.of(name=name, **self._use() | vars(self._own_ref()))


class AsyncSession(AsyncSessionMethods):
    """A name, a cwd and an env, from `AsyncSandbox.session`. The first call starts its kernel."""

    @property
    def name(self) -> str:
        """That of a session which was given none starts with `~`."""
        return self._ref.session

    async def close(self) -> None:
        """Stop any running call, and end the kernel with its variables and checkpoints."""
        await self._close_session()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _listed(cells: Cells) -> list[object]:
    if isinstance(cells, str | bytes) or not isinstance(cells, Sequence):
        cells = [cells]
    return [{"code": cell} if isinstance(cell, str) else cell for cell in cells]

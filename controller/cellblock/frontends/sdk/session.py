"""`AsyncSession`: calls, checkpoints and forks."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any, Self

from cellblock.client.transport import Transport
from cellblock.errors import NotFound
from cellblock.frontends.sdk.arguments import AnyPath, Cells, as_text
from cellblock.models import operations as ops
from cellblock.models.calls import BashRequest, ExecuteRequest, Progress, Result
from cellblock.models.sessions import CheckpointRequest, SessionRef


class AsyncSession:
    """A name, a cwd and an env. The kernel starts with the first call."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        cwd: AnyPath | None,
        env: dict[str, str] | None,
        in_use: set["AsyncSession"],
    ) -> None:
        self.name, self.transport = name, transport
        self._ref = SessionRef.of(session=name, cwd=as_text(cwd))
        self._env, self._in_use = env, in_use

    async def run(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> Result:
        """Run one cell or several. Code that fails gives a result too."""
        return await self.transport.perform(ops.EXECUTE, self._request(cells, timeout, reset))

    def stream(
        self, cells: Cells, *, timeout: float | None = None, reset: bool = False
    ) -> AsyncGenerator[Progress | Result, None]:
        """Chunks, displays and cell states, and last the `Result`. Closing it stops the call."""
        return self.transport.stream(ops.EXECUTE, self._request(cells, timeout, reset))

    async def bash(self, command: str, *, timeout: float | None = None) -> Result:
        request = BashRequest.of(command=command, timeout=timeout, **self._use())
        return await self.transport.perform(ops.BASH, request)

    async def interrupt(self) -> None:
        """Stop the running call, which then returns as `cancelled`."""
        with suppress(NotFound):
            await self.transport.perform(ops.INTERRUPT, self._own_ref())

    async def checkpoint(self, name: str) -> None:
        await self.transport.perform(ops.CHECKPOINT, self._naming(name))

    async def restore(self, name: str) -> None:
        await self.transport.perform(ops.RESTORE, self._naming(name))

    async def fork(self, name: str) -> "AsyncSession":
        """A second session, which starts with the variables of this one."""
        await self.transport.perform(ops.FORK, self._naming(name))
        return AsyncSession(self.transport, name, self._ref.cwd, self._env, set())

    async def close(self) -> None:
        self._in_use.discard(self)
        with suppress(NotFound):
            await self.transport.perform(ops.CLOSE_SESSION, self._own_ref())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _request(self, cells: Cells, timeout: float | None, reset: bool) -> ExecuteRequest:
        several = (
            cells if isinstance(cells, Sequence) and not isinstance(cells, str | bytes) else [cells]
        )
        listed = [{"code": cell} if isinstance(cell, str) else cell for cell in several]
        return ExecuteRequest.of(cells=listed, timeout=timeout, reset=reset, **self._use())

    def _use(self) -> dict[str, Any]:
        self._in_use.add(self)
        return {"session": self.name, "cwd": self._ref.cwd, "env": self._env}

    def _own_ref(self) -> SessionRef:
        return SessionRef(session=self.name, cwd=self._ref.cwd or ".")

    def _naming(self, name: str) -> CheckpointRequest:
        return CheckpointRequest.of(name=name, **self._use() | vars(self._own_ref()))

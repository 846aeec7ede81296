"""What a kernel id stands for: a process that can be replaced, its checkpoints, and a lease."""

import asyncio
import signal
import time
from collections.abc import Awaitable
from datetime import UTC, datetime
from typing import Any, Protocol

import orjson
from traitlets.config import Configurable

from cellblock_gateway.server.checkpoints import Checkpoints
from cellblock_gateway.server.forks import ForkServer
from cellblock_gateway.server.link import Link
from cellblock_gateway.server.provisioner import ForkProvisioner
from cellblock_gateway.server.relay import Message

FIRST_LEASE_SECONDS = 10


class Client(Protocol):
    def write(self, messages: list[Message]) -> Awaitable[None]: ...
    def hang_up(self) -> None: ...


class Kernel(Configurable):
    """A request's metadata may hold `cellblock`, an object with these optional keys.

    lease   seconds that the kernel outlives its last client
    limit   seconds after which the request is killed, in case its client is no longer able to
    label   how to describe, in a later notice, the state that this request leaves
    rescue  whether to keep a rescue copy of that state
    """

    process: ForkProvisioner

    def __init__(self, kernel_id: str, family: str, server: ForkServer) -> None:
        super().__init__()
        self.kernel_id, self.family = kernel_id, family
        self.checkpoints = Checkpoints(server)
        self.changing = asyncio.Lock()
        self._server = server
        self._clients: list[Client] = []  # The last one made the latest request, and gets output.
        self._terms: dict[str, Any] = {"label": "the session's start"}
        self._last_seen = time.time()
        self._kill_at: float | None = None

    @property
    def is_busy(self) -> bool:
        return self.process.has_process and bool(self.process.relay.unanswered)

    @property
    def is_overdue(self) -> bool:
        return self.is_busy and self._kill_at is not None and time.monotonic() > self._kill_at

    @property
    def is_abandoned(self) -> bool:
        lease: float = self._terms.get("lease", FIRST_LEASE_SECONDS)
        return not self._clients and time.time() > self._last_seen + lease

    def model(self) -> dict[str, Any]:
        state = "busy" if self.is_busy else "idle" if self.process.has_process else "dead"
        return {
            "id": self.kernel_id,
            "name": "python3",
            "last_activity": datetime.fromtimestamp(self._last_seen, UTC).isoformat(),
            "execution_state": state,
            "connections": len(self._clients),
            "reason": self.process.cause,
            "family": self.family,
            "checkpoints": self.checkpoints.names(),
        }

    async def launch(self, template: Link, **request: Any) -> ForkProvisioner:
        process = ForkProvisioner(self._server, template, self._deliver, self._on_idle)
        await process.launch_kernel([], family=self.family, **request)
        return process

    def inherit_from(self, origin: "Kernel") -> None:
        """A fork has variables worth rescuing before it has run a cell of its own."""
        self._terms |= {"rescue": origin._terms.get("rescue"), "label": "the fork"}

    def admit(self, client: Client) -> None:
        self._clients.insert(0, client)

    def release(self, client: Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            self._last_seen = time.time()

    def submit(self, client: Client, request: list[bytes]) -> None:
        self.release(client)
        self._clients.append(client)
        if self.process.is_silent:
            asyncio.ensure_future(client.write([self.process.obituary()]))  # noqa: RUF006
            return
        terms = orjson.loads(request[2]).get("cellblock", {})
        self._terms |= terms
        self._kill_at = time.monotonic() + terms["limit"] if "limit" in terms else None
        self.checkpoints.postpone_rescue()
        self._server.last_request = asyncio.get_running_loop().time()
        self.process.submit(request)

    async def interrupt(self) -> None:
        if self.is_busy:
            await self.process.send_signal(signal.SIGINT)

    async def checkpoint(self, name: str) -> None:
        await self.checkpoints.take(name, self.process.fork.link, self._terms["label"])

    async def restore(self, name: str | None) -> str:
        """Replace the process with a fork of a checkpoint, and return that one's label."""
        checkpoint = await self.checkpoints.find(name)
        await self._replace(await self.launch(checkpoint.fork.link, is_new_session=False))
        self._terms["label"] = checkpoint.label
        if name is not None:
            self.checkpoints.drop_rescue()
            self._on_idle()
        return checkpoint.label

    async def restart(self) -> None:
        """Replace the process with an empty one. Checkpoints that have a name stay."""
        await self._replace(await self.launch(self._server.link, in_a_hurry=False))
        self._terms |= {"rescue": False, "label": "the session's start"}
        self.checkpoints.drop_rescue()

    async def end(self) -> None:
        self._hang_up()
        self._terms["rescue"] = False
        self.checkpoints.drop_all()
        await self.process.kill()
        await self.process.cleanup()

    async def _replace(self, process: ForkProvisioner) -> None:
        replaced, self.process = self.process, process
        self.checkpoints.postpone_rescue()
        self._hang_up()
        await replaced.cleanup()
        self._server.ask("end", tag=replaced.fork.tag)

    def _hang_up(self) -> None:
        for client in list(self._clients):
            self.release(client)
            client.hang_up()

    async def _deliver(self, messages: list[Message]) -> None:
        if self._clients and messages:
            await self._clients[-1].write(messages)

    def _on_idle(self) -> None:
        self._last_seen = time.time()
        if self._terms.get("rescue") and not self.is_busy:
            self.checkpoints.plan_rescue(self.process.fork.link, self._terms["label"])

"""What a kernel id stands for: a process that can be replaced, its checkpoints, and a lease."""

import asyncio
import signal
import time
from collections.abc import Awaitable
from typing import Protocol

import orjson
from traitlets.config import Configurable

from cellblock_gateway import protocol, volume
from cellblock_gateway.fork_requests import End, ForkCopy, ForkKernel
from cellblock_gateway.protocol import CellReport, ExecutionOptions, KernelModel, Position
from cellblock_gateway.server import outbox
from cellblock_gateway.server.checkpoints import Checkpoint, Checkpoints
from cellblock_gateway.server.forks import ForkServerClient
from cellblock_gateway.server.link import Link
from cellblock_gateway.server.process import ForkedProcess
from cellblock_gateway.server.relay import Message
from cellblock_gateway.server.rescue import Rescue

FIRST_LEASE_SECONDS = 10


class Client(Protocol):
    """Whoever hears a kernel: a `Connection`, or a job of cells."""

    def write(self, messages: list[Message]) -> Awaitable[None]:
        """Send messages in order. It is slow to return if the client is slow to read."""

    def hang_up(self) -> None:
        """Close the connection from this end."""


class KernelHandle(Configurable):
    """One kernel id. A restore or a restart gives it a new process, and hangs up on its clients.

    The `ExecutionOptions` of its latest cell say how long it outlives its clients, and whether it
    keeps a rescue copy. `changing` is held while its process or its checkpoints are changed.
    """

    process: ForkedProcess

    def __init__(self, kernel_id: str, scratch_id: str, server: ForkServerClient) -> None:
        super().__init__()
        self.kernel_id, self.scratch_id = kernel_id, scratch_id
        self.checkpoints = Checkpoints(server)
        self._rescue = Rescue(server)
        self.changing = asyncio.Lock()
        self.job: str | None = None
        self._server = server
        self._clients: list[Client] = []  # The last one made the latest request, and gets output.
        self._options = ExecutionOptions()
        self._is_given_up = False
        self._last_seen = time.time()
        self._kill_at: float | None = None

    @property
    def _is_busy(self) -> bool:
        """Whether the process is alive, and has a request that it has not finished."""
        return self.process.is_alive and bool(self.process.relay.unanswered)

    @property
    def is_overdue(self) -> bool:
        """Whether a cell has outrun its `kill_after`, as when its controller has gone."""
        return self._is_busy and self._kill_at is not None and time.monotonic() > self._kill_at

    @property
    def is_abandoned(self) -> bool:
        """Whether it has had no client for longer than its lease, busy or not."""
        lease = 0 if self._is_given_up else self._options.lease or FIRST_LEASE_SECONDS
        return not self._clients and time.time() > self._last_seen + lease

    def model(self) -> KernelModel:
        """How it stands now, for the REST API."""
        state = "busy" if self._is_busy else "idle"
        return KernelModel(
            id=self.kernel_id,
            execution_state=state if self.process.is_alive else "dead",
            cause_of_death=self.process.cause,
            scratch_id=self.scratch_id,
            checkpoints=self.checkpoints.names(),
            position=self._options.position,
            job=self.job,
            is_rescue_due=self._rescue.is_due,
            rescue_obstacle=self._rescue.obstacle,
        )

    async def launch(self, template: Link, request: ForkKernel) -> ForkedProcess:
        """Fork a process from `template` for this id. It does not yet replace `process`."""
        process = ForkedProcess(self._server, self._deliver, self._on_cell_end)
        await process.start(template, request)
        return process

    def give_up_lease(self) -> None:
        """End soon after the job that is running does. Its later cells renew nothing."""
        self._is_given_up = True

    def admit(self, client: Client) -> None:
        """Count a new client in. It does not take the output from one that is already there."""
        self._clients.insert(0, client)

    def release(self, client: Client) -> None:
        """Count a client out. The lease runs from when the last one goes."""
        if client in self._clients:
            self._clients.remove(client)
            self._last_seen = time.time()

    def submit(self, client: Client, request: list[bytes]) -> None:
        """Pass a shell request on, and take in its options. Its client now gets the output."""
        self.release(client)
        self._clients.append(client)
        if self.process.is_silent:
            asyncio.ensure_future(client.write([self.process.death_message()]))  # noqa: RUF006
            return
        self._kill_at = None
        if options := orjson.loads(request[2]).get(protocol.METADATA_KEY):
            options["position"] = Position(**options["position"])
            self._options = ExecutionOptions(**options)
            if self._options.kill_after:
                self._kill_at = time.monotonic() + self._options.kill_after
        self._rescue.note_request()
        self._server.last_request = asyncio.get_running_loop().time()
        self.process.submit(request)

    async def interrupt(self) -> None:
        """Send SIGINT, but only to a kernel that is busy, so that none waits for the next cell."""
        if self._is_busy:
            await self.process.send_signal(signal.SIGINT)

    async def checkpoint(self, name: str, *, is_for_new_session: bool = False) -> None:
        """Keep a dormant fork of the process under `name`. Raises `ForkRefused`."""
        async with self.changing:
            request = ForkCopy(is_for_new_session=is_for_new_session)
            copy = await self._server.fork(self.process.fork.link, request)
            self.checkpoints.keep(name, Checkpoint(copy, self._options.position))

    async def restore(self, name: str | None) -> None:
        """Replace the process with a fork of a checkpoint, or for None of the rescue copy."""
        async with self.changing:
            checkpoint = await self._rescue.find() if name is None else self.checkpoints.find(name)
            await self._replace(
                await self.launch(checkpoint.fork.link, ForkKernel(self.scratch_id))
            )
            self._options.position = checkpoint.position
            if name is None:
                self._rescue.note_restore(self.process.fork)
            else:
                self._rescue.drop()
                self._plan_rescue()

    async def restart(self) -> None:
        """Replace the process with an empty one. Checkpoints that have a name stay."""
        async with self.changing:
            await self._replace(await self.launch(self._server.link, ForkKernel(self.scratch_id)))
            self._options.rescue, self._options.position = False, Position()
            self._rescue.drop()

    async def end(self) -> None:
        """Hang up, and kill the process, the checkpoints and the rescue copy."""
        async with self.changing:
            self._hang_up()
            self._options.rescue = False
            self.checkpoints.drop_all()
            self._rescue.drop()
            await self.process.kill()
            await self.process.close()

    async def _replace(self, process: ForkedProcess) -> None:
        replaced, self.process = self.process, process
        self._rescue.postpone()
        self._hang_up()
        await replaced.close()
        self._server.ask(End(replaced.fork.tag))

    def _hang_up(self) -> None:
        for client in list(self._clients):
            self.release(client)
            client.hang_up()

    async def _deliver(self, messages: list[Message]) -> None:
        if self._clients and messages:
            await self._clients[-1].write(messages)

    def _on_cell_end(self) -> CellReport:
        self._last_seen = time.time()
        self._plan_rescue()
        report = CellReport(rescue_stopped=self._rescue.take_stoppage(), volume_mark=volume.mark())
        if self._options.outbox:
            folder = outbox.path_of(self.scratch_id, self._options.outbox)
            report.outbox_stamp = outbox.stamp(folder)
        return report

    def _plan_rescue(self) -> None:
        if self._options.rescue and not self._is_busy:
            self._rescue.plan(self.process.fork, self._options.position)

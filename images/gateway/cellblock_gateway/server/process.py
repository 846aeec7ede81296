"""The life of one kernel process, as the gateway sees it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cellblock_gateway.fork_requests import End, ForkKernel, Signal
from cellblock_gateway.protocol import CellReport
from cellblock_gateway.server.forks import Fork, ForkServerClient
from cellblock_gateway.server.link import Link
from cellblock_gateway.server.relay import Message, Relay, publication

KILL_SECONDS = 5


class ForkedProcess:
    """A kernel's process, and the task that relays all that it says to `deliver`."""

    fork: Fork

    def __init__(
        self,
        server: ForkServerClient,
        deliver: Callable[[list[Message]], Awaitable[None]],
        on_cell_end: Callable[[], CellReport],
    ) -> None:
        self.relay = Relay()
        self.is_silent = False  # True once its death has been announced.
        self._server = server
        self._deliver, self._on_cell_end = deliver, on_cell_end

    @property
    def is_alive(self) -> bool:
        """True until the fork server has told of its end."""
        return not self.fork.ended.done()

    @property
    def cause(self) -> str | None:
        """Why it ended, in the fork server's words, or None while it lives."""
        return None if self.is_alive else self.fork.ended.result()

    def death_message(self) -> Message:
        """The `status` that tells a client of its death, with the cause in its metadata."""
        return publication("status", {"execution_state": "dead"}, metadata={"cause": self.cause})

    async def start(self, template: Link, request: ForkKernel) -> None:
        """Have `template`, which is the fork server or a checkpoint, fork this process."""
        pipes = [pipe.write_end for pipe in self.relay.pipes]
        try:
            request.marker = self.relay.marker.hex()
            self.fork = await self._server.fork(template, request, pipes)
        except BaseException:
            self.relay.close()
            raise
        self._relaying = asyncio.create_task(self._relay())

    def submit(self, request: list[bytes]) -> None:
        """Queue a request for the kernel, and have the relay expect its answer."""
        self.relay.expect(request)
        self.fork.link.send(request)

    async def send_signal(self, number: int) -> None:
        """Have the fork server send it: this process is another user's, and may not."""
        await self._server.ask(Signal(self.fork.pid, self.fork.tag, number))

    async def kill(self) -> None:
        """Kill the kernel and everything that it started."""
        if self.is_alive:
            await self._server.ask(End(self.fork.tag))
            await asyncio.wait([self.fork.ended], timeout=KILL_SECONDS)

    async def close(self) -> None:
        """Stop relaying, and close the pipes and the socket. This kills nothing."""
        self._relaying.cancel()
        with suppress(asyncio.CancelledError):
            await self._relaying
        self.relay.close()
        self.fork.link.close()

    async def _relay(self) -> None:
        await self.relay.run(self.fork, self._deliver, self._on_cell_end)
        await asyncio.wait([self.fork.ended], timeout=0.5)
        await self.kill()  # It may be alive, and have closed its socket or written rubbish to it.
        await self._deliver([*self.relay.remaining_output(), self.death_message()])
        self.is_silent = True

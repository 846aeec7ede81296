"""The lifecycle of one kernel process."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase

from cellblock_gateway.server.forks import Fork, ForkServer
from cellblock_gateway.server.link import Link
from cellblock_gateway.server.relay import Message, Relay, publication

KILL_SECONDS = 5


class ForkProvisioner(KernelProvisionerBase):
    """Launches a kernel by asking `template`, the fork server or a checkpoint, to fork."""

    fork: Fork

    def __init__(
        self,
        server: ForkServer,
        template: Link,
        deliver: Callable[[list[Message]], Awaitable[None]],
        on_idle: Callable[[], None],
    ) -> None:
        super().__init__()
        self.relay = Relay()
        self.is_silent = False  # True once its death has been announced.
        self._server, self._template = server, template
        self._deliver, self._on_idle = deliver, on_idle

    @property
    def has_process(self) -> bool:
        return not self.fork.ended.done()

    @property
    def cause(self) -> str | None:
        return None if self.has_process else self.fork.ended.result()

    def obituary(self) -> Message:
        return publication("status", {"execution_state": "dead"}, metadata={"cause": self.cause})

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        pipes = [pipe.write_end for pipe in self.relay.pipes]
        try:
            marker = self.relay.marker.hex()
            self.fork = await self._server.fork(self._template, pipes, marker=marker, **kwargs)
        except BaseException:
            self.relay.close()
            raise
        self._relaying = asyncio.create_task(self._relay())
        return {}  # There is nothing to connect to: the relay holds the only way in.

    def submit(self, request: list[bytes]) -> None:
        self.relay.expect(request)
        self.fork.link.send(request)

    async def poll(self) -> int | None:
        return None if self.has_process else 1

    async def wait(self) -> int | None:
        await asyncio.wait([self.fork.ended], timeout=KILL_SECONDS)
        return await self.poll()

    async def send_signal(self, signum: int) -> None:
        await self._server.ask("signal", pid=self.fork.pid, tag=self.fork.tag, number=signum)

    async def terminate(self, restart: bool = False) -> None:
        await self.send_signal(signal.SIGTERM)

    async def kill(self, restart: bool = False) -> None:
        """Kill the kernel and everything that it started."""
        if self.has_process:
            await self._server.ask("end", tag=self.fork.tag)
            await self.wait()

    async def cleanup(self, restart: bool = False) -> None:
        self._relaying.cancel()
        with suppress(asyncio.CancelledError):
            await self._relaying
        self.relay.close()
        self.fork.link.close()

    async def _relay(self) -> None:
        await self.relay.run(self.fork, self._deliver, self._on_idle)
        await asyncio.wait([self.fork.ended], timeout=0.5)
        await self.kill()  # It may be alive, and have closed its socket or written rubbish to it.
        await self._deliver([*self.relay.last_words(), self.obituary()])
        self.is_silent = True

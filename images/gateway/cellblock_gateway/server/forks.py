"""The gateway's view of the fork server and of the processes that descend from it."""

import asyncio
import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from cellblock_gateway.fork_requests import (
    End,
    ForkCopy,
    ForkKernel,
    NewTag,
    RemoveFolders,
    Request,
    Wait,
    encode,
)
from cellblock_gateway.protocol import OUTBOX
from cellblock_gateway.server.link import Link

FORK_SECONDS = 30


class ForkRefused(Exception):
    """The message says why."""


@dataclass
class Fork:
    """A kernel's process, or a checkpoint's."""

    pid: int
    tag: int
    link: Link
    ended: asyncio.Future[str]  # With the cause, once all that it started has been killed too.


class ForkServerClient:
    """Sends the fork server requests, and matches its answers to them by number."""

    def __init__(self, sock: socket.socket) -> None:
        self.link = Link(sock)
        self.last_request = 0.0  # When any kernel was last asked to do something.
        self._requests = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._listener = asyncio.get_event_loop().create_task(self._listen())
        # The outbox is a volume, and so may hold the folders of a container that was killed.
        for scratch_id in os.listdir(OUTBOX):
            self.ask(RemoveFolders(scratch_id))

    def ask(self, request: Request) -> asyncio.Future[Any]:
        """Requests are carried out in order, whether or not the answer is awaited."""
        number = next(self._requests)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.link.send([encode(request, number)])
        return answer

    async def fork(
        self, parent: Link, request: ForkKernel | ForkCopy, pipes: Sequence[int] = ()
    ) -> Fork:
        """Have the process behind `parent` fork, under a new tag unless the request has one.

        The child is given `pipes`. Raises `ForkRefused`.
        """
        tag = request.tag = request.tag or await self.ask(NewTag())
        ours, theirs = socket.socketpair()
        link = Link(ours)
        parent.send([encode(request)], [theirs.detach(), *pipes])
        try:
            pid = await _greeting(link)
        except BaseException:
            link.close()
            self.ask(End(tag))
            raise
        return Fork(pid, tag, link, self.ask(Wait(pid, tag)))

    def dismiss(self, fork: Fork) -> None:
        """End a checkpoint."""
        self.ask(End(fork.tag))
        fork.link.close()

    async def _listen(self) -> None:
        while True:
            reply = orjson.loads((await self.link.arrival())[0])
            if not (answer := self._answers.pop(reply["request"])).done():
                answer.set_result(reply["answer"])


async def _greeting(link: Link) -> int:
    """The child's pid. Sandboxed code may have had a hand in what comes."""
    try:
        async with asyncio.timeout(FORK_SECONDS):
            greeting = orjson.loads((await link.arrival())[0])
        if "refused" in greeting:
            raise ForkRefused(str(greeting["refused"])[:2000])
        if not 1 < (pid := int(greeting["pid"])) < 1 << 30:
            raise ValueError
    except (EOFError, TimeoutError, ValueError, TypeError, LookupError):
        raise ForkRefused("the forked process did not answer") from None
    return pid

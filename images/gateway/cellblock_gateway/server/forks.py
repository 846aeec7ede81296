"""The gateway's view of the fork server and of the processes that descend from it."""

import asyncio
import itertools
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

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
    def __init__(self, sock: socket.socket) -> None:
        self.link = Link(sock)
        self.last_request = 0.0  # When any kernel was last asked to do something.
        self._requests = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._listener = asyncio.get_event_loop().create_task(self._listen())

    def ask(self, op: str, **arguments: Any) -> asyncio.Future[Any]:
        request = next(self._requests)
        answer = self._answers[request] = asyncio.get_running_loop().create_future()
        self.link.tell(op=op, request=request, **arguments)
        return answer

    async def fork(
        self,
        parent: Link,
        pipes: Sequence[int] = (),
        *,
        tag: int = 0,
        is_rescue: bool = False,
        **request: Any,
    ) -> Fork:
        """Have the process behind `parent` fork. The child is given `pipes`."""
        tag = tag or await self.ask("enrol")
        ours, theirs = socket.socketpair()
        link = Link(ours)
        parent.send(
            [orjson.dumps({"op": "fork", "tag": tag, **request})], [theirs.detach(), *pipes]
        )
        try:
            pid = await _greeting(link)
        except BaseException:
            link.close()
            self.ask("end", tag=tag)
            raise
        return Fork(pid, tag, link, self.ask("wait", pid=pid, tag=tag, is_rescue=is_rescue))

    def dismiss(self, fork: Fork) -> None:
        """End a checkpoint."""
        self.ask("end", tag=fork.tag)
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

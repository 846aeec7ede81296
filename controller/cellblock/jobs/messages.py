"""Reads the log of a job of cells, which holds the kernel's messages."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from cellblock.artifacts.store import Store
from cellblock.cancellation import Stop
from cellblock.errors import GatewayError
from cellblock.gateway.api import MAX_MESSAGE_BYTES
from cellblock.gateway.protocol import FRAME_HEAD_BYTES, Cause, Ending
from cellblock.kernel import wire
from cellblock.kernel.execution import Execution, Output, Printed, Raised, Shown, Trouble
from cellblock.output.media import Media, Origin
from cellblock.output.mime import display_text
from cellblock.output.sink import traceback_text


def request_id(job_id: str, number: int) -> str:
    """Of the job's cell with this number, from 0."""
    return f"{job_id}-{number}"


async def messages_in(log: AsyncGenerator[bytes, None]) -> AsyncGenerator[wire.Message, None]:
    received = bytearray()
    async with aclosing(log):
        async for block in log:
            received += block
            while len(received) >= FRAME_HEAD_BYTES:
                end = FRAME_HEAD_BYTES + int.from_bytes(received[:FRAME_HEAD_BYTES], "little")
                if end > MAX_MESSAGE_BYTES:
                    raise GatewayError("The gateway sent a message that is too long.")
                if len(received) < end:
                    break
                yield wire.decode(bytes(received[FRAME_HEAD_BYTES:end]))
                del received[:end]


class TextOfMessages:
    """Turns messages into a job's output. That only grows, so nothing is cleared or updated, and
    each image becomes an artifact."""

    def __init__(self, store: Store, max_bytes: int) -> None:
        self.media = Media(store, 0, max_bytes)
        self._execution = Execution()

    def __call__(self, message: wire.Message) -> bytes:
        """What this message adds to the output, as UTF-8. Most add nothing."""
        texts = map(self._text, self._execution.receive(message))
        return "".join(texts).encode(errors="replace")

    def _text(self, output: Output) -> str:
        match output:
            case Printed(_, text):
                return text
            case Shown(data=data):
                places = self.media.add(Origin(0, None), data)
                lines = [display_text(data), *(line for line in places if isinstance(line, str))]
                return "".join(line.rstrip("\n") + "\n" for line in lines if line)
            case Raised():
                return traceback_text(output).rstrip("\n") + "\n"
            case Trouble(notice):
                return f"{notice}\n"
        return ""


class Replay:
    """A `Target` that runs nothing. It gives a run the cells of a job that has ended, as they went,
    so that their outputs are kept by the same loop as if a controller had been there."""

    def __init__(self, job_id: str, messages: AsyncIterator[wire.Message], ending: Ending) -> None:
        self.execution = Execution()
        self._job_id, self._messages, self._ending = job_id, messages, ending
        self._sent = 0
        self._next: wire.Message | None = None
        self._stop = Stop()

    async def send(self, code: str, stop: Stop, is_first: bool) -> "Replay":
        """Go on to the next cell in the log. `code` is not used, since it has already run."""
        self.execution, self._stop = Execution(request_id(self._job_id, self._sent)), stop
        self._sent += 1
        if is_first:
            self._next = await anext(self._messages, None)
        return self

    async def __aiter__(self) -> AsyncIterator[Output]:
        while self._next and not self.execution.done:
            outputs = self.execution.receive(self._next)
            self._next = await anext(self._messages, None)
            for output in outputs:
                yield output

    async def finish(self) -> None:
        """If the log ends in this cell, make it end as the job did: by a death or by a stop."""
        cause = self._ending.cause
        if self._next or cause is Cause.EXIT:
            return
        if cause in (Cause.DIED, Cause.GATEWAY_ENDED):
            self.execution.disconnected = not self.execution.done
        else:
            self._stop.set("timeout" if cause is Cause.TIMEOUT else "cancelled")
            self.execution.was_stopped = True

    def observe(self, output: Output) -> None:
        """Nothing is kept: the session's transcript was written when the job started."""

    async def settle(self, cell: "Replay") -> bool:
        """Always False: a job's cell is never sent again."""
        return False

"""Server-sent events. `send` waits for a slow reader, and so in the end does the cell."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.types import Send

from cellblock import audit
from cellblock.client import wire
from cellblock.frontends.http.gate import public_error

KEEP_ALIVE_SECONDS = 10.0
HEADERS = [
    (b"content-type", wire.EVENTS.encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    """The head goes with the first line, so that an early error still gets its own status."""

    def __init__(self, send: Send) -> None:
        self._send, self.has_begun = send, False

    async def relay(self, events: AsyncGenerator[Any, None]) -> None:
        """Send each event, and then end the response."""
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async with aclosing(events):
                async for event in events:
                    await self._write(f"event: {event.kind}\ndata: {event.model_dump_json()}\n\n")
        finally:
            keeping_alive.cancel()
        await self._write("", is_last=True)

    async def fail(self, error: Exception) -> None:
        """End a stream that has begun, with an `error` event."""
        failure = wire.Failure.of(public_error(error), audit.request_id.get())
        await self._write(f"event: error\ndata: {failure.model_dump_json()}\n\n", is_last=True)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await self._write(": keep-alive\n\n")

    async def _write(self, text: str, is_last: bool = False) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await self._send(
            {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        )

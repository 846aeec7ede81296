"""One client, on standard input and output."""

import asyncio
import os
import secrets
import signal
import stat
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from mcp.server.stdio import stdio_server

from cellblock import audit
from cellblock.client.transport import transport_for
from cellblock.frontends.mcp.results import MAX_OUTPUT_BYTES
from cellblock.frontends.mcp.server import WarmUp, server_for
from cellblock.frontends.tools import AsyncTools
from cellblock.settings import Settings


async def serve(settings: Settings, session: str | None) -> None:
    """Without a `session`, the client gets an unnamed one, which ends when it leaves."""
    audit.front_door.set("mcp")
    async with AsyncExitStack() as held:
        transport = transport_for(settings)
        tools = AsyncTools(transport, session or f"~{secrets.token_hex(8)}", MAX_OUTPUT_BYTES)
        warm_up = WarmUp(transport, settings)
        for part in (transport, tools, warm_up):
            held.push_async_callback(part.close)
        pipes = await held.enter_async_context(_pipes())
        if not settings.skip_check:
            warm_up.begin()
        server = server_for(transport, lambda _: tools, warm_up)
        async with stdio_server(pipes, pipes) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())


class Pipes:
    """The two files that the SDK asks for, on the event loop.

    Its own take three trips to a thread for each call, which makes a quick call a fifth slower, and
    a thread that waits for input cannot be stopped on SIGTERM.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.WriteTransport) -> None:
        self._reader, self._writer = reader, writer

    async def __aiter__(self) -> AsyncIterator[str]:
        async for line in self._reader:
            yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        """Queue a message, unless the client has gone."""
        if not self._writer.is_closing():
            self._writer.write(text.encode())

    async def flush(self) -> None:
        """The event loop sends what is written as soon as it can."""


@asynccontextmanager
async def _pipes() -> AsyncIterator[Any]:
    """None for a file, a terminal or one two-way socket, which leaves those to the SDK."""
    modes = [os.fstat(descriptor).st_mode for descriptor in (0, 1)]
    if os.path.sameopenfile(0, 1) or not all(stat.S_ISFIFO(m) or stat.S_ISSOCK(m) for m in modes):
        yield None
        return
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=sys.maxsize // 2)
    source, _ = await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(os.dup(0), "rb", 0)
    )
    writer, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(os.dup(1), "wb", 0))
    os.dup2(2, 1)  # A stray print must not land among the messages.
    # A client sends SIGTERM if we take 2 seconds to go, and code may be being stopped just then.
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, source.close)
    try:
        yield Pipes(reader, writer)
    finally:
        source.close()
        writer.close()

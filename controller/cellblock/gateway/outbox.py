"""Reads the files in a session's $ARTIFACTS, from whichever kind of gateway has them."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import closing
from dataclasses import asdict

from pydantic_core import from_json

from cellblock.errors import GatewayError
from cellblock.gateway.gateway import Gateway, parse
from cellblock.gateway.protocol import Capability, OutboxEntry, OutboxRequest
from cellblock.workspace import regular_files

BLOCK = 1 << 20
MAX_LINE_BYTES = 64 << 10

# Each file comes once with no content, and then, if it is sent, once with each block of it.
Entries = AsyncGenerator[tuple[OutboxEntry, bytes], None]


def read_outbox(gateway: Gateway, scratch_id: str, request: OutboxRequest) -> Entries:
    """Raises `GatewayError` or `OSError` if it is cut short."""
    if gateway.can(Capability.ARTIFACTS):
        return _from_the_gateway(gateway, scratch_id, request)
    return _from_this_host(gateway, request)


async def _from_the_gateway(gateway: Gateway, scratch_id: str, request: OutboxRequest) -> Entries:
    path = f"/api/cellblock/outbox/{scratch_id}"
    async with gateway.api.streaming("POST", path, asdict(request)) as blocks:
        received = bytearray()
        while line := await _take_line(received, blocks):
            try:
                entry = parse(OutboxEntry, from_json(line))
            except ValueError:
                raise gateway.api.misfit() from None
            if not 0 <= entry.follows <= BLOCK or len(entry.name) > 8192:
                raise gateway.api.misfit()
            while len(received) < entry.follows:
                await _receive(received, blocks)
            yield entry, bytes(received[: entry.follows])
            del received[: entry.follows]


async def _take_line(received: bytearray, blocks: AsyncIterator[bytes]) -> bytes:
    while (end := received.find(b"\n")) < 0:
        if len(received) > MAX_LINE_BYTES:
            raise GatewayError("The gateway sent a line that is too long.")
        await _receive(received, blocks)
    line = bytes(received[:end])
    del received[: end + 1]
    return line


async def _receive(received: bytearray, blocks: AsyncIterator[bytes]) -> None:
    block = await anext(blocks, None)
    if block is None:
        raise GatewayError("The gateway's answer was cut short.")
    received += block


async def _from_this_host(gateway: Gateway, request: OutboxRequest) -> Entries:
    room = request.max_bytes
    with closing(regular_files(gateway.outbox, request.outbox)) as files:  # type: ignore[type-var]
        for path, file in files:
            status, name = os.fstat(file.fileno()), os.fsencode(path)
            entry = OutboxEntry(
                name.decode(errors="backslashreplace"), status.st_size, status.st_ctime_ns
            )
            is_known = request.known.get(entry.name) == (entry.size, entry.changed)
            entry.is_sent = not is_known and entry.size <= room
            yield entry, b""
            left = entry.size if entry.is_sent else 0
            room -= left
            while left and (block := await asyncio.to_thread(file.read, min(left, BLOCK))):
                left -= len(block)
                yield entry, block

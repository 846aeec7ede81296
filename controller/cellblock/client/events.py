"""Reads server-sent events."""

from collections.abc import AsyncIterable, AsyncIterator


async def read_events(blocks: AsyncIterable[bytes]) -> AsyncIterator[tuple[str, bytes]]:
    """Each event's name and data. Comments and other fields are passed over.

    Lines end in LF or CRLF. httpx's own `aiter_lines` also ends one at U+2028, which JSON may hold.
    """
    unfinished, name = bytearray(), "message"
    data: list[bytearray] = []
    async for block in blocks:
        unfinished += block
        if b"\n" not in block:
            continue
        *lines, unfinished = unfinished.split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"event":
                name = value.strip().decode(errors="replace")
            elif field == b"data":
                data.append(value)  # The spaces and CR around it mean nothing in JSON.
            elif not line.strip():
                if data:
                    yield name, b"\n".join(data)
                name, data = "message", []

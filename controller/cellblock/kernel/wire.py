"""Jupyter messages in the binary WebSocket protocol. No I/O."""

import secrets
import struct
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

SUBPROTOCOL = "v1.kernel.websocket.jupyter.org"
MALFORMED = "malformed"
DISPLAYS = ("execute_result", "display_data", "update_display_data")
# The type of a display's whole message, if that is not valid JSON or is past the parser's 200
# levels. As text it can still be stored.
UNPARSED = "application/x-unparsed-json"


class Message(NamedTuple):
    """One from a kernel. Only its outline has been checked: `content` may hold anything."""

    kind: str
    content: dict[str, Any]
    parent: str | None = None  # The id of the request that this answers.
    metadata: dict[str, Any] = {}
    sender: str | None = None  # A kernel's process picks a new one each time that it starts.


class Request(NamedTuple):
    """One for a kernel, without the header that `encode` adds."""

    kind: str
    content: dict[str, Any]
    channel: str = "shell"
    metadata: dict[str, Any] = {}


def new_id() -> str:
    return secrets.token_hex(16)


def parts(request: Request, request_id: str, client: str) -> list[bytes]:
    """The header, the parent, the metadata and the content."""
    header = {
        "msg_id": request_id,
        "msg_type": request.kind,
        "session": client,
        "username": "cellblock",
        "date": datetime.now(UTC),
        "version": "5.3",
    }
    return [to_json(part) for part in (header, {}, request.metadata, request.content)]


def encode(request: Request, request_id: str, client: str) -> bytes:
    pieces = [request.channel.encode(), *parts(request, request_id, client)]
    offsets = list(accumulate(map(len, pieces), initial=8 * (len(pieces) + 2)))
    return b"".join([struct.pack(f"<{len(offsets) + 1}Q", len(offsets), *offsets), *pieces])


def decode(frame: bytes) -> Message:
    """Never raises: whatever makes no sense becomes a message of the kind `MALFORMED`."""
    try:
        a, b, c, d, end = struct.unpack_from("<5Q", frame, 16)
    except struct.error:
        return Message(MALFORMED, {})
    header, parent, metadata, content = map(
        _object, (frame[a:b], frame[b:c], frame[c:d], frame[d:end])
    )
    if not header or not isinstance(kind := header.get("msg_type"), str):
        return Message(MALFORMED, {})
    if content is None and kind in DISPLAYS:
        content = {"data": {UNPARSED: frame[d:end].decode(errors="replace")}}
    if content is None and kind != "execute_reply":  # An unreadable reply still ends its cell.
        return Message(MALFORMED, {})
    parent_id = (parent or {}).get("msg_id")
    return Message(kind, content or {}, parent_id, metadata or {}, str(header.get("session")))


def _object(part: bytes) -> dict[str, Any] | None:
    try:
        value = from_json(part, cache_strings="keys")
    except ValueError:
        return None
    return value if isinstance(value, dict) else None

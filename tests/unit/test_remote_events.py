"""The client's reading of server-sent events, as a proxy or a newer server may send them."""

import json

import httpx
import pytest

from cellblock.client.remote import Remote
from cellblock.models.calls import BashRequest
from cellblock.models.operations import BASH
from cellblock.settings import Settings

pytestmark = pytest.mark.anyio

CHUNK = json.dumps({"cell": 0, "stream": "stdout", "text": "a\u2028b"}, ensure_ascii=False)
EVENTS = (
    ": keep-alive\n\n"
    "event: from_the_future\ndata: [1]\n\n"
    f"id: 7\nevent:chunk\ndata:{CHUNK}\n\n"
    'event: result\ndata: {"ok": true, "status": "ok",\ndata: "text": "end"}\n\n'
    "data: no name\n\n"
)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("size", [1, 1000])
async def test_unknown_events_are_skipped_however_the_stream_is_laid_out(newline, size):
    data = EVENTS.replace("\n", newline).encode()

    async def blocks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    remote = Remote(Settings(url="http://127.0.0.1:1", token="t"))
    remote._pool = httpx.MockTransport(lambda _: httpx.Response(200, content=blocks()))
    events = [event async for event in remote.stream(BASH, BashRequest(command="true"))]
    assert [(event.kind, event.text) for event in events] == [
        ("chunk", "a\u2028b"),
        ("result", "end"),
    ]

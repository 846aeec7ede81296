"""Many clients, over streamable HTTP."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mcp import types
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from sse_starlette.sse import AppStatus
from starlette.datastructures import Headers, QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from cellblock import audit
from cellblock.client.transport import Transport
from cellblock.errors import CellblockError
from cellblock.frontends.mcp import checked_session
from cellblock.frontends.mcp.results import MAX_OUTPUT_BYTES
from cellblock.frontends.mcp.server import HUNG_UP, Context, WarmUp, server_for
from cellblock.frontends.tools import AsyncTools
from cellblock.models import operations as ops
from cellblock.models.sessions import SessionRef
from cellblock.settings import Settings

MAX_REQUEST_BYTES = 16 << 20
# A client that is forgotten has to connect again, so it is remembered well beyond its kernel.
REMEMBERED_SECONDS = 86400


@asynccontextmanager
async def serving(transport: Transport, settings: Settings) -> AsyncIterator[ASGIApp]:
    """The app for /mcp. A client's own session is the one in its URL, or else an unnamed one."""

    def tools_of(context: Context) -> AsyncTools:
        assert context.request
        session = _named_session(context.request.scope)
        if not session and context.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
            session = _session_of(context.request.headers)
        return AsyncTools(transport, session, MAX_OUTPUT_BYTES)

    async def discover(_: Context, __: object) -> types.DiscoverResult:
        """Later versions cannot tell clients apart, so one that can shake hands is asked to."""
        return types.DiscoverResult(
            supported_versions=list(HANDSHAKE_PROTOCOL_VERSIONS),
            capabilities=server.get_capabilities(),
        )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        _named_session(scope)  # A bad name is refused when the client connects.
        hung_up = scope[HUNG_UP] = asyncio.get_running_loop().create_future()
        try:
            await clients.handle_request(scope, receive, send)
        finally:
            hung_up.set_result(None)
        if scope["method"] == "DELETE" and (session := _session_of(Headers(scope=scope))):
            audit.front_door.set("mcp")
            with suppress(CellblockError):  # This client may never have run anything.
                await transport.perform(ops.CLOSE_SESSION, SessionRef(session=session))

    # The SDK's event streams would end at SIGTERM, and lose the answers of calls that still run.
    AppStatus.enable_automatic_graceful_drain = False
    warm_up = WarmUp(transport, settings)
    server = server_for(transport, tools_of, warm_up)
    server.add_request_handler("server/discover", types.RequestParams, discover)
    clients = StreamableHTTPSessionManager(
        server,
        session_idle_timeout=max(REMEMBERED_SECONDS, settings.idle_timeout),
        max_request_body_size=MAX_REQUEST_BYTES,
    )
    try:
        async with clients.run():
            yield app
    finally:
        await warm_up.close()


def _named_session(scope: Scope) -> str | None:
    return checked_session(QueryParams(scope["query_string"]).get("session"))


def _session_of(headers: Headers) -> str | None:
    """A hash, because session names are listed and logged, and the id lets one act as a client."""
    client = headers.get(MCP_SESSION_ID_HEADER)
    return f"~mcp-{hashlib.sha256(client.encode()).hexdigest()[:16]}" if client else None

"""`Remote`: a controller in another process, reached over HTTP."""

import asyncio
import json
import re
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, get_args
from urllib.parse import quote, urlsplit

import httpx
from pydantic import ValidationError

from cellblock import audit
from cellblock.cancellation import to_the_end
from cellblock.client import token, wire
from cellblock.client.events import read_events
from cellblock.errors import CellblockError, GatewayError, InvalidRequest, Unauthorized
from cellblock.models.artifacts import ArtifactRef
from cellblock.models.base import Request, Response
from cellblock.models.calls import Progress
from cellblock.models.files import MAX_FILE_BYTES, FileInfo, FileRef, check_size
from cellblock.models.operations import Operation, RequestT, ResponseT
from cellblock.settings import Settings

CONNECT_SECONDS = 10
CANCEL_SECONDS = 15


def _kind_of(model: type[Response]) -> str:
    """The name of the event that carries this model."""
    return str(model.model_fields["kind"].default)


PROGRESS: dict[str, type[Progress]] = {_kind_of(model): model for model in get_args(Progress)}


class Remote:
    """It does what `Controller` does, and raises the same errors."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._url = settings, str(settings.url)
        self._authorization: str | None = None
        self._unanswered: set[str] = set()
        self._is_closed = False
        # The bare transport has no proxies from the environment, no redirects and no cookies.
        self._pool = httpx.AsyncHTTPTransport(
            verify=ssl.create_default_context() if self._url.startswith("https:") else False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)],
        )

    async def perform(
        self, operation: Operation[RequestT, ResponseT], request: RequestT
    ) -> ResponseT:
        """One HTTP request. If it is cancelled, the server is told, and stops the code."""
        async with self._exchange(operation, request) as response:
            return operation.response.model_validate(json.loads(await response.aread()))

    async def stream(
        self, operation: Operation[RequestT, ResponseT], request: RequestT
    ) -> AsyncGenerator[Progress | ResponseT, None]:
        """Progress from server-sent events, skipping unknown kinds, and last the response."""
        answer = None
        async with self._exchange(operation, request, {"accept": wire.EVENTS}) as response:
            async for kind, data in read_events(response.aiter_raw()):
                if kind == "error":
                    raise wire.Failure.model_validate_json(data).as_error()
                if kind in PROGRESS:
                    yield PROGRESS[kind].model_validate(json.loads(data))
                elif kind == _kind_of(operation.response):
                    answer = operation.response.model_validate(json.loads(data))
                # Any other kind is from a newer server.
            if answer is None:
                raise httpx.ReadError("the events ended early")
        yield answer

    async def download(self, source: ArtifactRef | FileRef) -> AsyncGenerator[bytes, None]:
        """The bytes as the server sends them, so that none are held here."""
        operation = wire.GET_FILE if isinstance(source, FileRef) else wire.GET_ARTIFACT
        async with self._exchange(operation, source) as response:
            async for block in response.aiter_raw():
                yield block

    async def upload(
        self, target: FileRef, blocks: AsyncIterable[bytes], size: int = 0
    ) -> FileInfo:
        """Stream the blocks to the server. A `size` past the limit is refused at once."""
        check_size(target.path, size, MAX_FILE_BYTES)  # httpx hears no refusal until all is sent.
        async with self._exchange(wire.PUT_FILE, target, content=blocks) as response:
            return FileInfo.model_validate_json(await response.aread())

    async def close(self) -> None:
        """Cancel the requests that are under way, and close the connections."""
        self._is_closed = True
        await asyncio.gather(*map(self._cancel, list(self._unanswered)))
        await self._pool.aclose()

    @asynccontextmanager
    async def _exchange(
        self,
        operation: Operation[Any, Any],
        request: Request,
        headers: dict[str, str] | None = None,
        content: AsyncIterable[bytes] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        if self._is_closed:
            raise InvalidRequest("This sandbox has been closed. Open a new one.")
        request_id = audit.new_request_id()
        headers = {"x-request-id": request_id, **(headers or {})}
        outgoing = self._request(operation, request, headers, content)
        if operation.streams:
            self._unanswered.add(request_id)
        try:
            response = await self._pool.handle_async_request(outgoing)
            try:
                if response.status_code != 200:
                    raise await self._error(response)
                yield response
            finally:
                await response.aclose()
        except (asyncio.CancelledError, GeneratorExit):
            # Hanging up stops the code too, but does not tell when it has stopped.
            if operation.streams and not self._is_closed:
                await to_the_end(self._cancel(request_id))
            raise
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise GatewayError(
                f"No controller answers at {self._url} ({str(error) or 'timed out'}). "
                "Start one with `cellblock serve` or scripts/up, or correct the url."
            ) from None
        except httpx.TransportError as error:
            raise GatewayError(
                f"The connection to the controller at {self._url} broke "
                f"({str(error) or 'reset'}). The request may have been carried out."
            ) from None
        except (ValidationError, json.JSONDecodeError):
            raise GatewayError(
                f"What answers at {self._url} is not a cellblock controller of this version."
            ) from None
        finally:
            self._unanswered.discard(request_id)

    def _request(
        self,
        operation: Operation[Any, Any],
        request: Request,
        headers: dict[str, str],
        content: AsyncIterable[bytes] | bytes | None = None,
    ) -> httpx.Request:
        method, path = operation.route.split()
        fields = request.model_dump(exclude_none=True)
        # A dot is quoted too, or `..` would be read as part of the route.
        path = re.sub(r"{(\w+)}", lambda m: quote(fields.pop(m[1]), "").replace(".", "%2E"), path)
        if method == "POST":
            content, fields = request.model_dump_json(include=set(fields)).encode(), {}
            headers["content-type"] = "application/json"
        self._authorization = self._authorization or f"Bearer {self._token()}"
        try:
            return httpx.Request(
                method,
                self._url + path,
                params=fields or None,
                headers=headers | {"authorization": self._authorization},
                content=content,
                extensions={"timeout": {"connect": CONNECT_SECONDS}},
            )
        except httpx.InvalidURL as error:
            raise InvalidRequest(f"The request cannot be sent to {self._url}: {error}.") from None

    def _token(self) -> str:
        """The token that a server made here is sent only to a server here."""
        is_here = urlsplit(self._url).hostname in wire.LOOPBACK
        if self._settings.token or (is_here and (self._settings.home / token.FILE).is_file()):
            return token.server_token(self._settings)
        raise Unauthorized(
            f"The controller at {self._url} needs its token. Set CELLBLOCK_TOKEN, or pass "
            "`token`; `cellblock token` prints it on the server."
        )

    async def _error(self, response: httpx.Response) -> CellblockError:
        try:
            return wire.Failure.model_validate_json(await response.aread()).as_error()
        except ValidationError:
            return GatewayError(
                f"{self._url} answered with status {response.status_code}, and not as a cellblock "
                "controller does. Check the url, and any proxy in between."
            )

    async def _cancel(self, request_id: str) -> None:
        outgoing = self._request(wire.CANCEL, wire.RequestRef(request=request_id), {})
        with suppress(httpx.TransportError, TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS):
                await (await self._pool.handle_async_request(outgoing)).aread()

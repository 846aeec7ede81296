"""What every request passes through: its id, the checks, the size limit and the error shape."""

import hmac
import logging
import re
import time
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cellblock import audit
from cellblock.client import wire
from cellblock.errors import CellblockError, Refused, TooLarge, Unauthorized
from cellblock.frontends.http.connection import ON_AUTHORISED
from cellblock.frontends.http.metrics import Metrics

# Else a client with no token could push the record of what ran out of the rotated log.
STRANGERS_LOGGED_A_MINUTE = 600


class Gate:
    """Wraps the routes. Only /healthz is served without the token and a known Host and Origin."""

    def __init__(
        self, app: ASGIApp, token: str, hosts: list[str], log: audit.AuditLog, metrics: Metrics
    ) -> None:
        self._app, self._token, self._log, self._metrics = app, token.encode(), log, metrics
        self._hosts = {*wire.LOOPBACK, *(_hostname(host) or host for host in hosts)}
        self._minute = self._strangers = self._unlogged = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request. An error is answered with a `Failure` that has the request's id."""
        began, headers = time.perf_counter(), dict(scope["headers"])
        asked_id = headers.get(b"x-request-id", b"").decode("latin-1")
        request_id = asked_id if re.fullmatch(wire.REQUEST_ID, asked_id) else audit.new_request_id()
        audit.request_id.set(request_id)
        audit.front_door.set("mcp" if scope["path"] == "/mcp" else "http")
        status, is_stranger = 0, True

        async def labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", request_id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            if scope["path"] != "/healthz":
                self._admit(headers)
                is_stranger = False
                scope[ON_AUTHORISED]()
            if f"{scope['method']} {scope['path']}" != wire.PUT_FILE.route:  # It has its own limit.
                receive = _limited(receive, int(headers.get(b"content-length", 0)))
            await self._app(scope, receive, labelled)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status:
                raise  # Half a response has gone. uvicorn drops the connection, which says so.
            if isinstance(error, CellblockError) and not scope.get("reached_controller"):
                self._note_refusal(scope, error, is_stranger)
            await _failure(scope, public_error(error))(scope, receive, labelled)
        finally:
            self._metrics.count_request(scope.get("operation"), status, time.perf_counter() - began)

    def _admit(self, headers: dict[bytes, bytes]) -> None:
        host = headers.get(b"host", b"").decode("latin-1")
        if _hostname(host) not in self._hosts:
            raise Refused(
                f"This server does not answer to the Host {host[:100]!r}. "
                "Add the name to its server_hosts setting."
            )
        origin = headers.get(b"origin", b"").decode("latin-1")
        if origin and _hostname(origin) not in self._hosts:
            raise Refused(
                f"This server takes no requests from web pages at {origin[:100]!r}. "
                "Add the name to its server_hosts setting."
            )
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if not hmac.compare_digest(token.strip(), self._token) or scheme.lower() != b"bearer":
            raise Unauthorized(
                "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, or set "
                "CELLBLOCK_TOKEN; `cellblock token` prints it on the server."
            )

    def _note_refusal(self, scope: Scope, error: CellblockError, is_stranger: bool) -> None:
        if is_stranger:
            minute = int(time.monotonic() // 60)
            self._strangers = self._strangers + 1 if minute == self._minute else 1
            self._minute = minute
            if self._strangers > STRANGERS_LOGGED_A_MINUTE:
                self._unlogged += 1
                return
        self._log.note(
            "refusal",
            operation=f"{scope['method']} {scope['path'][:200]}",
            code=error.code,
            reason=str(error)[:2000],
            client=(scope.get("client") or [None])[0],
            **({"unlogged_before": self._unlogged} if self._unlogged else {}),
        )
        self._unlogged = 0


def public_error(error: Exception) -> CellblockError:
    """The error as a client may see it. A bug's details go to the server's log alone."""
    if isinstance(error, CellblockError):
        return error
    logging.getLogger("uvicorn.error").error("Request %s", audit.request_id.get(), exc_info=error)
    return CellblockError("cellblock itself failed. The server's log has the details.")


def _failure(scope: Scope, error: CellblockError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 405: {"allow": scope.get("methods", "")}}
    body = wire.Failure.of(error, audit.request_id.get()).model_dump_json()
    return Response(body, error.http_status, headers.get(error.http_status), "application/json")


def _hostname(place: str) -> str | None:
    try:
        return urlsplit(place if "://" in place else f"//{place}").hostname
    except ValueError:
        return None


def _limited(receive: Receive, declared: int) -> Receive:
    received = 0

    def check(size: int) -> None:
        if size > wire.MAX_BODY_BYTES:
            raise TooLarge(
                f"The request's body is over the limit of {wire.MAX_BODY_BYTES >> 20} MiB. "
                f"Send data as a file, with {wire.PUT_FILE.route}."
            )

    async def counted() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        check(received)
        return message

    check(declared)
    return counted

"""Each operation as a route: parse the request, call the controller, render the answer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cellblock import audit
from cellblock.cancellation import to_the_end
from cellblock.client import wire
from cellblock.controller import Controller
from cellblock.errors import Conflict, NotFound
from cellblock.frontends.http import openapi
from cellblock.frontends.http.events import EventStream
from cellblock.frontends.http.metrics import Metrics
from cellblock.frontends.http.parsing import json_body, parse
from cellblock.models.base import Done, Nothing
from cellblock.models.operations import LIST_SESSIONS, OPERATIONS, WAIT_FOR_JOB, Operation

AnyOperation = Operation[Any, Any]
Handler = Callable[[Request, Send], Awaitable[None]]


class Endpoint:
    """The ASGI app for one path. `methods` has each one's name and handler."""

    def __init__(self) -> None:
        self.methods: dict[str, tuple[str, Handler]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the handler for the request's method. Raises `WrongMethod` if there is none."""
        if scope["method"] not in self.methods:
            scope["methods"] = allowed = ", ".join(self.methods)
            raise wire.WrongMethod(f"This path takes {allowed}, not {scope['method']}.")
        scope["operation"], handle = self.methods[scope["method"]]
        await handle(Request(scope, receive), send)


async def _no_such_route(scope: Scope, _receive: Receive, _send: Send) -> None:
    raise NotFound(f"There is no route {scope['path'][:200]!r}. /openapi.json lists them.")


class Routes:
    """Every route of one controller. `router` is their ASGI app, and leaves errors to the gate."""

    def __init__(self, controller: Controller, metrics: Metrics, mcp: ASGIApp) -> None:
        self._controller, self._metrics, self._mcp = controller, metrics, mcp
        self._running: dict[asyncio.Task[None], str | None] = {}
        self._endpoints: dict[str, Endpoint] = {}
        # In the order of matching: the hot path, and then /content before the id that would eat it.
        self._handlers: dict[AnyOperation, Callable[..., Awaitable[None]]] = {
            **{operation: self._call for operation in OPERATIONS if operation.streams},
            wire.GET_ARTIFACT: self._download,
            wire.GET_FILE: self._download,
            wire.PUT_FILE: self._upload,
            wire.CANCEL: self._cancel,
            **{operation: self._perform for operation in OPERATIONS if not operation.streams},
            WAIT_FOR_JOB: self._wait,
        }
        for operation in self._handlers:
            self._add(operation.route, operation.name, partial(self._handle, operation))
        self._add("GET /healthz", "health", self._health)
        self._add("GET /metrics", "metrics", self._scrape)
        self._add("GET /openapi.json", "openapi", self._describe)
        for method in ("GET", "POST", "DELETE"):
            self._add(f"{method} /mcp", "mcp", self._pass_to_mcp)
        routes = [Route(path, endpoint) for path, endpoint in self._endpoints.items()]
        self.router = Router(routes, redirect_slashes=False, default=_no_such_route)

    def _add(self, route: str, name: str, handler: Handler) -> None:
        # An artifact's id may start with artifact://.
        method, path = route.replace("artifacts/{id}", "artifacts/{id:path}").split()
        self._endpoints.setdefault(path, Endpoint()).methods[method] = name, handler

    async def _handle(self, operation: AnyOperation, http: Request, send: Send) -> None:
        request = await parse(operation, http)
        http.scope["reached_controller"] = True  # From here on, it logs its own refusals.
        await self._handlers[operation](operation, request, http, send)

    async def _call(self, operation: AnyOperation, request: Any, http: Request, send: Send) -> None:
        events = EventStream(send)

        async def call() -> None:
            if wire.EVENTS in http.headers.get("accept", ""):
                await events.relay(self._controller.stream(operation, request))
            else:
                await self._perform(operation, request, http, send)

        try:
            await self._while_wanted(call(), http)
        except Exception as error:
            if not events.has_begun or isinstance(error, ClientDisconnect):
                raise
            await events.fail(error)

    async def _perform(
        self, operation: AnyOperation, request: Any, http: Request, send: Send
    ) -> None:
        await _answer(await self._controller.perform(operation, request), http, send)

    async def _wait(self, operation: AnyOperation, request: Any, http: Request, send: Send) -> None:
        """A wait that outlasted its client would take output that nobody is left to hear."""
        await self._while_wanted(self._perform(operation, request, http, send), http)

    async def _download(self, _: AnyOperation, source: Any, http: Request, send: Send) -> None:
        async def copy() -> None:
            async with aclosing(self._controller.download(source)) as blocks:
                block = await anext(blocks, b"")  # A missing file is an error, before any 200.
                headers = [(b"content-type", b"application/octet-stream")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                while block:
                    await send({"type": "http.response.body", "body": block, "more_body": True})
                    block = await anext(blocks, b"")
            await send({"type": "http.response.body"})

        await self._while_wanted(copy(), http)

    async def _upload(self, _: AnyOperation, target: Any, http: Request, send: Send) -> None:
        blocks: AsyncIterator[bytes] = http.stream()
        size = int(http.headers.get("content-length", 0))
        await _answer(await self._controller.upload(target, blocks, size), http, send)

    async def _cancel(self, _: AnyOperation, ref: Any, http: Request, send: Send) -> None:
        if tasks := [task for task, its_id in self._running.items() if its_id == ref.request]:
            await asyncio.gather(*map(_stop, tasks))
        text = f"Request {ref.request} {'has stopped' if tasks else 'is not running'}."
        await _answer(Done(text=text), http, send)

    async def _while_wanted(self, work: Coroutine[Any, Any, None], http: Request) -> None:
        """Do `work`, unless the client hangs up or cancels the request."""
        task, gone = asyncio.create_task(work), asyncio.create_task(_hang_up(http.receive))
        self._running[task] = audit.request_id.get()
        try:
            done, _ = await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            try:
                if not task.done():
                    await to_the_end(_stop(task))
            finally:
                del self._running[task]
        if gone in done:
            gone.result()
        if task.cancelled():
            raise ClientDisconnect if gone in done else Conflict("The request was cancelled.")
        task.result()

    async def _pass_to_mcp(self, http: Request, send: Send) -> None:
        unread = [{"type": "http.request", "body": await json_body(http)}]

        async def receive() -> Message:
            return unread.pop() if unread else await http.receive()

        await self._mcp(http.scope, receive, send)

    async def _health(self, http: Request, send: Send) -> None:
        await _answer(Done(text="ok"), http, send)

    async def _scrape(self, http: Request, send: Send) -> None:
        sessions = (await self._controller.perform(LIST_SESSIONS, Nothing())).sessions
        busy = sum(session.busy for session in sessions)
        self._metrics.sessions.labels("busy").set(busy)
        self._metrics.sessions.labels("idle").set(len(sessions) - busy)
        response = Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
        await response(http.scope, http.receive, send)

    async def _describe(self, http: Request, send: Send) -> None:
        body = orjson.dumps(openapi.document(list(self._handlers)))
        await Response(body, media_type="application/json")(http.scope, http.receive, send)


async def _answer(answer: BaseModel, http: Request, send: Send) -> None:
    response = Response(answer.model_dump_json(), media_type="application/json")
    await response(http.scope, http.receive, send)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _stop(task: asyncio.Task[None]) -> None:
    if not task.cancelling():
        task.cancel()
    await asyncio.wait([task])

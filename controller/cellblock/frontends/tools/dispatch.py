"""Runs a model's tool calls."""

import json
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from cellblock.client.transport import Transport, downloaded
from cellblock.errors import CellblockError, InvalidRequest
from cellblock.frontends.tools.descriptions import descriptions
from cellblock.frontends.tools.results import ToolResult, result_of
from cellblock.frontends.tools.table import TOOLS, Operation
from cellblock.models import operations as ops
from cellblock.models.artifacts import ArtifactPage, ArtifactRef
from cellblock.models.base import Nothing, Request
from cellblock.models.calls import Image, Progress
from cellblock.models.sessions import SessionRef

# In base64, and with a result's text beside it, this stays under the 1 MiB that clients accept.
MAX_MEDIA_BYTES = 500_000


class AsyncTools:
    """One client's tools.

    `session` is the client's own, and serves the calls that name none; with None they keep nothing.
    `max_output_bytes` lowers that setting, for a client that refuses long results.
    """

    def __init__(
        self, transport: Transport, session: str | None, max_output_bytes: int | None = None
    ) -> None:
        self._transport = transport
        self._own = session
        self._max_output_bytes = max_output_bytes
        self._has_used_own = False

    async def definitions(self) -> list[dict[str, Any]]:
        """The `name`, `description` and `input_schema` of each tool that is offered."""
        sandbox = await self._transport.perform(ops.DESCRIBE, Nothing())
        if self._max_output_bytes:
            sandbox.max_output_bytes = min(sandbox.max_output_bytes, self._max_output_bytes)
        return [
            {"name": name, "description": text, "input_schema": TOOLS[name].schema()}
            for name, text in descriptions(sandbox, has_own=self._own is not None).items()
        ]

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> ToolResult:
        """`arguments` may be JSON text. A model's mistake is a result, for the model to read."""
        try:
            if name not in TOOLS:
                raise InvalidRequest(f"There is no tool {name!r:.100}. Use: {', '.join(TOOLS)}.")
            operation, given = TOOLS[name].parse(_as_object(arguments))
            request = TOOLS[name].request(operation, self._completed(operation, given))
            response = await self._perform(operation, request, on_progress)
            if isinstance(request, ArtifactRef) and isinstance(response, ArtifactPage):
                return await self._with_image(request, response)
        except CellblockError as error:
            return ToolResult(f"Error: {error}", is_error=True)
        return result_of(request, response, self._own)

    async def close(self) -> None:
        """End the client's own session, unless it has a name."""
        if self._own and _is_unnamed(self._own) and self._has_used_own:
            self._has_used_own = False
            with suppress(CellblockError):  # It is gone already, or ends at its idle timeout.
                await self._transport.perform(ops.CLOSE_SESSION, SessionRef(session=self._own))

    def _completed(self, operation: Operation, given: dict[str, Any]) -> dict[str, Any]:
        """The model's fields, with this client's session and bounds where the request has them."""
        if operation in (ops.LIST_SESSIONS, ops.LIST_JOBS):
            return {}
        if operation is ops.UNDO_FILES and "path" in given:  # One argument serves diff and undo.
            given["paths"] = [given.pop("path")]
        session = given.get("session")
        if session != self._own and _is_unnamed(str(session)):
            raise InvalidRequest("session: a name that starts with ~ is another client's own.")
        known = operation.request.model_fields
        ours: dict[str, Any] = {
            "max_media_bytes": MAX_MEDIA_BYTES,
            "max_output_bytes": self._max_output_bytes,
            "refuse_review": True,
            "keep": True,
        }
        # A notebook that is run without a session gets its own, which `keep` asks for.
        if "session" in known and operation not in (ops.RUN_NOTEBOOK, ops.START_NOTEBOOK):
            ours["session"] = self._own
            self._has_used_own |= session in (None, self._own)
        return {name: value for name, value in ours.items() if value and name in known} | given

    async def _perform(
        self,
        operation: Operation,
        request: Request,
        on_progress: Callable[[Progress], object] | None,
    ) -> Any:
        if not (on_progress and operation.streams):
            return await self._transport.perform(operation, request)
        async with aclosing(self._transport.stream(operation, request)) as events:
            async for event in events:
                if isinstance(event, Progress):
                    on_progress(event)
        return event

    async def _with_image(self, request: ArtifactRef, page: ArtifactPage) -> ToolResult:
        """A page of an artifact, or the picture that the artifact is."""
        if not page.image_mime:
            return result_of(request, page, self._own)
        data = await downloaded(self._transport, ArtifactRef(id=request.id), MAX_MEDIA_BYTES)
        if data is None:
            advice = f"An image over {MAX_MEDIA_BYTES} bytes is not shown. Display a smaller copy."
            return ToolResult(page.text + advice, response=page)
        image = Image(mime=page.image_mime, data=data)
        return ToolResult(f"[{image.mime}, {len(data)} bytes]", images=[image], response=page)


def _is_unnamed(session: str) -> bool:
    return session.startswith("~")


def _as_object(arguments: object) -> Mapping[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"The arguments are not valid JSON: {error}.") from None
    if not isinstance(arguments, Mapping):
        raise InvalidRequest("The arguments should be a JSON object.")
    return arguments

"""Runs a model's tool calls, and words their results."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from cellblock.client.transport import Transport
from cellblock.errors import CellblockError, InvalidRequest
from cellblock.frontends.tools.descriptions import descriptions
from cellblock.frontends.tools.table import OWN, TOOLS, Operation
from cellblock.models import operations as ops
from cellblock.models.artifacts import ArtifactPage
from cellblock.models.base import Nothing, Response
from cellblock.models.calls import Image, Progress
from cellblock.models.sessions import SessionList, SessionRef

# In base64, and with a result's text beside it, this stays under the 1 MiB that clients accept.
MAX_MEDIA_BYTES = 500_000
NOTHING_KEPT = "No variables were kept. To keep them, pass the same `session` name in each call."


@dataclass(frozen=True)
class ToolResult:
    """`text` and `images` are for the model. `response` is absent if the call was refused."""

    text: str
    is_error: bool = False
    images: list[Image] = field(default_factory=list)
    response: Response | None = None


class AsyncTools:
    """One client's tools. `session` serves the calls that name none; None keeps nothing."""

    def __init__(self, transport: Transport, session: str | None) -> None:
        self._transport, self._own, self._has_used_own = transport, session, False

    async def definitions(self) -> list[dict[str, Any]]:
        """The `name`, `description` and `input_schema` of each tool that is offered."""
        sandbox = await self._transport.perform(ops.DESCRIBE, Nothing())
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
            operation, fields = TOOLS[name].parse(_as_object(arguments))
            response = await self._perform(
                operation, self._completed(operation, fields), on_progress
            )
        except CellblockError as error:
            cause = re.sub(r"^path: ", "notebook_path: ", str(error))
            return ToolResult(self._unnamed(f"Error: {cause}"), is_error=True)
        if isinstance(response, SessionList):
            response.sessions = [
                info for info in response.sessions if info.name[0] != "~" or info.name == self._own
            ]
        text = self._unnamed(_text(response)) if name == "session" else _text(response)
        if name == "python" and not (self._own or "session" in fields):
            text = f"{text.rstrip()}\n\n{NOTHING_KEPT}\n"
        is_ok, images = getattr(response, "ok", True), getattr(response, "images", [])
        return ToolResult(text, not is_ok, images, response)

    async def close(self) -> None:
        if self._own and self._own.startswith("~") and self._has_used_own:
            self._has_used_own = False
            with suppress(CellblockError):  # It is gone already, or ends at its idle timeout.
                await self._transport.perform(ops.CLOSE_SESSION, SessionRef(session=self._own))

    def _unnamed(self, text: str) -> str:
        return text.replace(self._own, OWN) if self._own else text

    def _completed(self, operation: Operation, fields: dict[str, Any]) -> dict[str, Any]:
        known = operation.request.model_fields
        if operation is ops.LIST_SESSIONS:
            return {}
        if "max_media_bytes" in known:
            fields = fields | {"max_media_bytes": MAX_MEDIA_BYTES}
        is_open = "session" in known and "session" not in fields
        if self._own and is_open and operation is not ops.RUN_NOTEBOOK:
            self._has_used_own = True
            return fields | {"session": self._own}
        return fields

    async def _perform(
        self,
        operation: Operation,
        fields: dict[str, Any],
        on_progress: Callable[[Progress], object] | None,
    ) -> Any:
        request = operation.request.of(**fields)
        if not (on_progress and operation.streams):
            return await self._transport.perform(operation, request)
        async with aclosing(self._transport.stream(operation, request)) as events:
            async for event in events:
                if isinstance(event, Progress):
                    on_progress(event)
        return event


def _text(response: Any) -> str:
    if isinstance(response, SessionList):
        lines = [
            f"{info.name}: {'busy' if info.busy else 'idle'}, cwd {info.cwd}, {info.calls} calls, "
            f"checkpoints: {', '.join(info.checkpoints) or 'none'}"
            for info in response.sessions
        ]
        return "\n".join(lines) or "No session is running."
    if isinstance(response, ArtifactPage):
        column = f", column={response.next_column}" if response.next_column > 1 else ""
        rest = f"Read on with offset={response.next_offset}{column}"
        page = response.text.removesuffix("\n") if response.text else "(nothing found)"
        return f"{page}\n[{response.total_lines} lines. {rest if response.next_offset else 'End'}.]"
    return response.text or "(no output)"


def _as_object(arguments: object) -> Mapping[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"The arguments are not valid JSON: {error}.") from None
    if not isinstance(arguments, Mapping):
        raise InvalidRequest("The arguments should be a JSON object.")
    return arguments

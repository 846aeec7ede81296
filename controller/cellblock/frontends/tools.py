"""The tools that a model is given, as JSON Schema, and the dispatcher that runs them."""

import json
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from cellblock.errors import CellblockError, InvalidRequest
from cellblock.frontends.transport import Transport
from cellblock.models import operations as ops
from cellblock.models.artifacts import ArtifactPage
from cellblock.models.base import Nothing, Response
from cellblock.models.calls import Image, Progress
from cellblock.models.gateways import Description
from cellblock.models.sessions import SessionList, SessionRef

Operation = ops.Operation[Any, Any]

# In base64, and with a result's text beside it, this stays under the 1 MiB that clients accept.
MAX_MEDIA_BYTES = 500_000
OWN = "(your own)"
NOTHING_KEPT = "No variables were kept. To keep them, pass the same `session` name in each call."


@dataclass(frozen=True)
class Tool:
    """Its arguments are fields of its operations' requests. `action` picks among several."""

    name: str
    operations: dict[str, Operation]
    required: tuple[str, ...]
    optional: tuple[str, ...]
    is_read_only: bool = False

    def schema(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for operation in reversed(self.operations.values()):
            whole = operation.request.model_json_schema()
            fields |= _plain(whole, whole.get("$defs", {}))["properties"]
        fields["action"] = {"type": "string", "enum": list(self.operations)}
        if "session" in fields and self.name != "notebook_run":
            fields["session"] = {"type": "string", "description": "Letters, digits, _ . and -."}
        return {
            "type": "object",
            "properties": {name: fields[_field(name)] for name in self.required + self.optional},
            "required": list(self.required),
            "additionalProperties": False,
        }

    def parse(self, arguments: Mapping[str, Any]) -> tuple[Operation, dict[str, Any]]:
        # Under strict function calling, a model sends null for what it means to leave out.
        given = {name: value for name, value in arguments.items() if value is not None}
        if given.get("session") in ("", OWN):
            del given["session"]
        known = self.required + self.optional
        if unknown := [name for name in given if name not in known]:
            raise InvalidRequest(
                f"{self.name} has no argument {unknown[0]!r:.100}. It takes: {', '.join(known)}."
            )
        if missing := [name for name in self.required if name not in given]:
            raise InvalidRequest(f"{self.name} needs {' and '.join(missing)}.")
        if not (operation := self.operations.get(str(given.get("action", "")))):
            raise InvalidRequest(f"action should be one of: {', '.join(self.operations)}.")
        if str(given.get("session")).startswith("~"):
            raise InvalidRequest("session: a name that starts with ~ is another client's own.")
        if "action" not in operation.request.model_fields:
            given.pop("action", None)
        return operation, {_field(name): value for name, value in given.items()}


_NOTEBOOK_ACTIONS: dict[str, Operation] = {
    **dict.fromkeys(("edit", "insert", "delete"), ops.EDIT_NOTEBOOK),
    "create": ops.CREATE_NOTEBOOK,
}
_SESSION_ACTIONS: dict[str, Operation] = {
    "list": ops.LIST_SESSIONS,
    "interrupt": ops.INTERRUPT,
    "checkpoint": ops.CHECKPOINT,
    "restore": ops.RESTORE,
    "fork": ops.FORK,
    "close": ops.CLOSE_SESSION,
}
TOOLS = {
    tool.name: tool
    for tool in (
        Tool("python", {"": ops.EXECUTE}, ("cells",), ("timeout", "cwd", "reset", "session")),
        Tool("bash", {"": ops.BASH}, ("command",), ("timeout", "cwd", "session")),
        Tool(
            "notebook",
            _NOTEBOOK_ACTIONS,
            ("action", "notebook_path"),
            ("cell_index", "cell_id", "content", "cell_type", "if_revision", "cwd"),
        ),
        Tool(
            "notebook_read",
            {"": ops.READ_NOTEBOOK},
            ("notebook_path",),
            ("cell_index", "cell_id", "count", "outline", "cwd"),
            is_read_only=True,
        ),
        Tool(
            "notebook_run",
            {"": ops.RUN_NOTEBOOK},
            ("notebook_path",),
            ("output", "timeout", "session", "cwd"),
        ),
        Tool(
            "artifact_read",
            {"": ops.READ_ARTIFACT},
            ("id",),
            ("offset", "limit", "column", "search"),
            is_read_only=True,
        ),
        Tool("session", _SESSION_ACTIONS, ("action",), ("session", "name", "cwd")),
    )
}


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
            for name, text in _descriptions(sandbox, has_own=self._own is not None).items()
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
            return ToolResult(self._unnamed(f"Error: {error}"), is_error=True)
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
        if self._own and self._has_used_own:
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


def _descriptions(sandbox: Description, *, has_own: bool) -> dict[str, str]:
    if sandbox.kernel_mode == "per-call":
        state = "Each call has a new kernel: its cells share variables, and nothing is kept."
    elif has_own:
        state = "Variables are kept between calls; `session` names a separate kernel."
    else:
        state = "Variables are kept only between calls that give the same `session` name."
    limits = (
        f"{_surroundings(sandbox)}\nA call stops after `timeout` ({sandbox.timeout:g} s by "
        f"default). There is no stdin. Past {sandbox.max_output_bytes} bytes you get the output's "
        "tail, and an artifact:// id for artifact_read. Files written to $ARTIFACTS are stored."
    )
    python = (
        f"Run Python cells, in order, in IPython. {state} You get printed text, each cell's last "
        "value, and plots as images (one too large to show is stored: draw it smaller).\n"
        f"{limits}\nIf a cell fails, earlier cells keep their effect and later ones are skipped: "
        "fix it and go on from there. Run set-up again only if a result says that variables were "
        f"lost.\nThese need no import:\n{sandbox.helpers}"
    )
    bash = "Run a bash command. `cd` and variables do not last beyond the call."
    if sandbox.tool_mode == "both":
        bash += " It runs where the python tool does, with the same files and limits."
    else:
        bash += f"\n{limits}"
    if sandbox.fallback:
        bash += f"\nPython is not offered: {sandbox.fallback}"
    texts = {
        "python": python,
        "bash": bash,
        "notebook": "Change a Jupyter notebook, without running it. `edit` replaces a cell's "
        "source with `content`, `insert` adds a cell, `delete` removes one, and `create` makes an "
        "empty notebook. Name the cell by `cell_index` or `cell_id`.",
        "notebook_read": "Show a notebook's outline, one line a cell, or with `cell_index` or "
        "`cell_id`, whole cells and their outputs.",
        "notebook_run": "Run a notebook's code cells and save their outputs in it. It stops at a "
        "cell that fails, and keeps the outputs so far. See them with notebook_read.",
        "artifact_read": "Read stored text (artifact://...) by lines, or search it. Use this "
        "when output was cut, and do not run the code again.",
        "session": "`list` sessions, `interrupt` a running call, or `close` a session. Before a "
        "risky step, `checkpoint` the variables under `name`, and `restore` them later; files "
        "are not rolled back. `fork` copies them into a new session, `name`."
        + (" Without `session`, this acts on your own." if has_own else ""),
    }
    withheld = {"ipy-only": ["bash"], "bash-only": ["python", "notebook_run"]}.get(
        sandbox.tool_mode, []
    ) + (["session"] if sandbox.kernel_mode == "per-call" else [])
    return {name: text for name, text in texts.items() if name not in withheld}


def _surroundings(sandbox: Description) -> str:
    if sandbox.contained is None:
        return "The gateway has not answered, so this may be no sandbox: take care with files."
    if not sandbox.contained:
        return "This is NOT a sandbox: code has its host's files and network, so take care."
    hosts = ", ".join(sandbox.allow_hosts)
    return (
        "This is a sandbox. The user's files are in /workspace. /tmp is not writable: use "
        "tempfile or $TMPDIR. "
        + (f"The network reaches only {hosts}." if hosts else "There is no network, and no pip.")
        + (f" These files read as empty: {json.dumps(sandbox.hidden)}." if sandbox.hidden else "")
    )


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


def _field(argument: str) -> str:
    return "path" if argument == "notebook_path" else argument


def _plain(schema: dict[str, Any], models: dict[str, Any]) -> dict[str, Any]:
    """Several providers refuse references and unions, and the rest only costs tokens."""
    if "anyOf" in schema:  # Of a type and null.
        schema = schema["anyOf"][0] | schema
    if "$ref" in schema:
        schema = models[schema["$ref"].rpartition("/")[2]]
    kept = ("type", "description", "enum", "minimum", "required", "additionalProperties")
    plain = {key: schema[key] for key in kept if key in schema}
    if schema.get("default"):
        plain["default"] = schema["default"]
    if "items" in schema:
        plain["items"] = _plain(schema["items"], models)
    if "properties" in schema:
        plain["properties"] = {k: _plain(v, models) for k, v in schema["properties"].items()}
    return plain

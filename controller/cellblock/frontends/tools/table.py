"""Each tool's arguments: as JSON Schema, and as the fields of an operation's request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from cellblock.errors import InvalidRequest, explain
from cellblock.frontends.tools.spellings import respelled
from cellblock.models import operations as ops

Operation = ops.Operation[Any, Any]

# The arguments that are not called what their request calls them.
FIELDS = {"notebook_path": "path"}
# A model guesses these from their names, or has read of them in a tool's description.
UNDESCRIBED = (
    "files",
    "cwd",
    "notebook_path",
    "content",
    "id",
    "limit",
    "reset",
    "from_index",
    "to_index",
    "input",
    "cursor",
    "cell_type",
    "count",
    "name",
    "outline",
    "parameters",
)


@dataclass(frozen=True)
class Tool:
    """Its arguments are fields of its operations' requests. `action` picks among several."""

    name: str
    operations: dict[str, Operation]
    required: tuple[str, ...]
    optional: tuple[str, ...]
    is_read_only: bool = False
    in_background: Operation | None = None  # What the argument `background` asks for instead.

    def schema(self) -> dict[str, Any]:
        """The arguments as JSON Schema."""
        fields: dict[str, Any] = {}
        for operation in reversed(self.operations.values()):
            whole = operation.request.model_json_schema()
            fields |= _plain(whole, whole.get("$defs", {}))["properties"]
        fields["action"] = {"type": "string", "enum": list(self.operations)}
        fields["background"] = {"type": "boolean"}
        if "session" in fields:
            fields["session"] = {"type": "string"}
        arguments = {name: fields[_field(name)] for name in self.required + self.optional}
        for name in arguments.keys() & UNDESCRIBED:
            arguments[name].pop("description", None)
        return {
            "type": "object",
            "properties": arguments,
            "required": list(self.required),
        }

    def parse(self, arguments: Mapping[str, Any]) -> tuple[Operation, dict[str, Any]]:
        """The operation that a call means, and its fields. Raises `InvalidRequest`."""
        known = self.required + self.optional
        given = respelled(arguments, known)
        if given.get("session") == "":
            del given["session"]
        if unknown := [name for name in given if name not in known]:
            raise InvalidRequest(
                f"{self.name} has no argument {unknown[0]!r:.100}. It takes: {', '.join(known)}."
            )
        if missing := [name for name in self.required if name not in given]:
            raise InvalidRequest(f"{self.name} needs {' and '.join(missing)}.")
        if not (operation := self.operations.get(str(given.get("action", "")))):
            raise InvalidRequest(f"action should be one of: {', '.join(self.operations)}.")
        background = given.pop("background", False)
        if not isinstance(background, bool):
            raise InvalidRequest("background should be true or false.")
        if background and self.in_background:
            operation = self.in_background
        if operation is ops.START_COMMAND:
            given.pop("session", None)  # A command's job belongs to none.
        if "action" not in operation.request.model_fields:
            given.pop("action", None)
        return operation, {_field(name): value for name, value in given.items()}

    def request(self, operation: Operation, fields: dict[str, Any]) -> Any:
        """The operation's request. An error calls each field what the model does."""
        try:
            return operation.request.model_validate(fields)
        except ValidationError as error:
            names = {_field(name): name for name in self.required + self.optional}
            raise InvalidRequest(explain(error, names)) from None


_NOTEBOOK_ACTIONS: dict[str, Operation] = {
    **dict.fromkeys(("edit", "insert", "delete", "move", "clear_outputs"), ops.EDIT_NOTEBOOK),
    "create": ops.CREATE_NOTEBOOK,
}
_SESSION_ACTIONS: dict[str, Operation] = {
    "list": ops.LIST_SESSIONS,
    "interrupt": ops.INTERRUPT,
    "checkpoint": ops.CHECKPOINT,
    "restore": ops.RESTORE,
    "delete_checkpoint": ops.DELETE_CHECKPOINT,
    "fork": ops.FORK,
    "export": ops.EXPORT_SESSION,
    "close": ops.CLOSE_SESSION,
}
# There is no apply or discard here, and there must never be: review is the owner's.
_FILES_ACTIONS: dict[str, Operation] = {
    "history": ops.FILE_HISTORY,
    "diff": ops.DIFF_FILES,
    "undo": ops.UNDO_FILES,
}
_JOB_ACTIONS: dict[str, Operation] = {
    "read": ops.READ_JOB,
    "wait": ops.WAIT_FOR_JOB,
    "write": ops.WRITE_TO_JOB,
    "kill": ops.KILL_JOB,
    "list": ops.LIST_JOBS,
}
TOOLS = {
    tool.name: tool
    for tool in (
        Tool(
            "python",
            {"": ops.EXECUTE},
            ("cells",),
            ("timeout", "cwd", "reset", "session", "background"),
            in_background=ops.START_CELLS,
        ),
        Tool(
            "bash",
            {"": ops.BASH},
            ("command",),
            ("timeout", "cwd", "session", "background"),
            in_background=ops.START_COMMAND,
        ),
        Tool("job", _JOB_ACTIONS, ("action",), ("id", "timeout", "input", "cursor")),
        Tool(
            "notebook",
            _NOTEBOOK_ACTIONS,
            ("action", "notebook_path"),
            ("cell_index", "cell_id", "content", "cell_type", "to_index", "if_revision", "cwd"),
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
            (
                "cell_index",
                "cell_id",
                "from_index",
                "to_index",
                "parameters",
                "output",
                "timeout",
                "session",
                "cwd",
                "background",
            ),
            in_background=ops.START_NOTEBOOK,
        ),
        Tool(
            "artifact_read",
            {"": ops.READ_ARTIFACT},
            ("id",),
            ("offset", "limit", "column", "search"),
            is_read_only=True,
        ),
        Tool("files", _FILES_ACTIONS, ("action",), ("since", "path", "to", "skip_changed")),
        Tool(
            "session",
            _SESSION_ACTIONS,
            ("action",),
            ("session", "name", "files", "notebook_path", "cwd"),
        ),
    )
}


def _field(argument: str) -> str:
    return FIELDS.get(argument, argument)


def _plain(schema: dict[str, Any], models: dict[str, Any]) -> dict[str, Any]:
    """Several providers refuse references and unions, and the rest only costs tokens."""
    if "anyOf" in schema:  # Of a type and null.
        schema = schema["anyOf"][0] | schema
    if "$ref" in schema:
        schema = models[schema["$ref"].rpartition("/")[2]]
    kept = ("type", "description", "enum", "required")
    plain = {key: schema[key] for key in kept if key in schema}
    if "items" in schema:
        plain["items"] = _plain(schema["items"], models)
        plain["items"].pop("description", None)  # A class's docstring, which is for programmers.
    if "properties" in schema:
        plain["properties"] = {k: _plain(v, models) for k, v in schema["properties"].items()}
    return plain

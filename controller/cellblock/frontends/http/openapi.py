"""The OpenAPI document, from the same operations and models that the routes use."""

import re
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from cellblock.client import wire
from cellblock.models.base import Done
from cellblock.models.calls import Progress
from cellblock.models.operations import Operation

Schema = dict[str, Any]

BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
FAILURES = {
    "400": "An argument is wrong.",
    "401": "The token is missing or wrong.",
    "403": "The policy forbids it, or the Host or Origin is not allowed.",
    "404": "No such file, artifact, session or checkpoint.",
    "409": "It does not fit the present state, or it was cancelled.",
    "413": "An input is past its limit.",
    "429": "No session came free in time. Nothing ran.",
    "503": "Docker, the gateway or a kernel could not be started or reached.",
    "507": "A file of cellblock's own could not be written or read.",
}


def document(operations: list[Operation[Any, Any]]) -> Schema:
    """What /openapi.json gives."""
    answers = [*(each.response for each in operations), *get_args(Progress), wire.Failure]
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [
        *((each.request, "validation") for each in operations),
        *((model, "serialization") for model in answers if model is not wire.Bytes),
    ]
    schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")[1]["$defs"]
    text = {"text/plain": {"schema": {"type": "string"}}}
    paths: dict[str, Schema] = {
        "/healthz": {"get": _described("health", _json(_ref(Done))) | {"security": []}},
        "/metrics": {"get": _described("metrics", text)},
    }
    for operation in operations:
        method, path = operation.route.split()
        paths.setdefault(path, {})[method.lower()] = _operation(operation, schemas)
    failures = {
        status: {"description": meaning, "content": _json(_ref(wire.Failure))}
        for status, meaning in FAILURES.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "cellblock", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": failures,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(operation: Operation[Any, Any], schemas: Schema) -> Schema:
    content = BINARY if operation.response is wire.Bytes else _json(_ref(operation.response))
    if operation.streams:
        kinds = ", ".join(model.__name__ for model in (*get_args(Progress), operation.response))
        about = f"Each event is named by the `kind` in its data: {kinds}. `error` has a Failure."
        content = content | {wire.EVENTS: {"schema": {"description": about}}}
    described = _described(operation.name, content)

    request = schemas[operation.request.__name__]
    fields, required = dict(request["properties"]), list(request.get("required", []))
    parameters = []
    for name in re.findall(r"{(\w+)}", operation.route):
        required.remove(name)
        parameters.append(_parameter(name, "path", fields.pop(name), True))
    if operation.route.startswith("POST "):
        rest = request | {"properties": fields, "required": required}
        body = _json(rest if parameters else _ref(operation.request))
        described["requestBody"] = {"required": bool(required), "content": body}
    else:
        parameters += [_parameter(name, "query", fields[name], name in required) for name in fields]
    if operation is wire.PUT_FILE:
        described["requestBody"] = {"content": BINARY}
    return described | {"parameters": parameters}


def _described(name: str, content: Schema) -> Schema:
    failures = {status: {"$ref": f"#/components/responses/{status}"} for status in FAILURES}
    return {
        "operationId": name,
        "summary": name.replace("_", " ").capitalize(),
        "responses": {"200": {"description": "The answer.", "content": content}, **failures},
    }


def _parameter(name: str, place: str, schema: Schema, is_required: bool) -> Schema:
    """A URL has no null. A field is left out instead."""
    plain = {key: value for key, value in schema.items() if key != "anyOf" and value is not None}
    plain |= schema.get("anyOf", [{}])[0]
    return {"name": name, "in": place, "required": is_required, "schema": plain}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _ref(model: type[BaseModel]) -> Schema:
    return {"$ref": f"#/components/schemas/{model.__name__}"}

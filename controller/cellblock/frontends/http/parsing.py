"""From an HTTP request to an operation's request."""

import re
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl

import orjson
from pydantic import ValidationError
from starlette.requests import Request

from cellblock.errors import InvalidRequest, TooLarge, explain
from cellblock.models.operations import Operation

# The largest real request, 1,000 cells with titles, has about 8,000.
MAX_JSON_PARTS = 20_000
# A string, or a mark that comes before a value. A string that never ends is matched too, or each
# quote in it would start another search.
_JSON_PART = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[,\[{]', re.DOTALL)


async def parse(operation: Operation[Any, Any], http: Request) -> Any:
    """A POST has its fields in a JSON object, and the other methods in the query."""
    fields = _query(http)
    is_json = http.method == "POST"
    if is_json:
        if fields:
            raise InvalidRequest("A POST takes its fields as a JSON body, not in the query.")
        fields = _object(await json_body(http))
    if twice := fields.keys() & http.path_params.keys():
        raise InvalidRequest(f"{twice.pop()}: is given by the path, and must not be repeated")
    try:
        return operation.request.model_validate(fields | http.path_params, strict=is_json)
    except ValidationError as error:
        raise InvalidRequest(explain(error)[:2000]) from None


async def json_body(http: Request) -> bytes:
    """The body, if it has few enough values. Parsing and checking one takes a hundred times the
    bytes that it was sent in."""
    body = await http.body()
    if len(body) > MAX_JSON_PARTS and any(islice(_JSON_PART.finditer(body), MAX_JSON_PARTS, None)):
        raise TooLarge(
            f"The body's JSON has over {MAX_JSON_PARTS} strings, commas and brackets, which is "
            "more than any request needs."
        )
    return body


def _query(http: Request) -> dict[str, Any]:
    try:
        pairs = parse_qsl(http.scope["query_string"].decode(), True, errors="strict")
    except ValueError:
        raise InvalidRequest("The query is not UTF-8.") from None
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise InvalidRequest("The query gives a field more than once.")
    return fields


def _object(body: bytes) -> dict[str, Any]:
    try:
        fields = orjson.loads(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("The body should be a JSON object.")
    return fields

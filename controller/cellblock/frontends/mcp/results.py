"""A tool's result as MCP content, within the size that clients accept."""

import base64
import json
import struct
from typing import Any

from mcp import types

from cellblock.frontends.tools import MAX_MEDIA_BYTES, ToolResult
from cellblock.models.calls import Image

# The official client drops an event over 1 MiB, and others refuse a result over 1 MB.
MAX_RESULT_BYTES = 990_000
# A model's provider refuses the whole conversation for one image with a longer side.
MAX_PIXELS = 8000

# These are in the content already.
REPEATED: Any = {"images": {"__all__": {"data"}}, "cells": {"__all__": {"text"}}}


def render(result: ToolResult) -> types.CallToolResult:
    text, images, room = result.text, [], MAX_MEDIA_BYTES
    for number, image in enumerate(result.images, 1):
        if len(image.data) <= room and _longer_side(image) <= MAX_PIXELS:
            room -= len(image.data)
            data = base64.b64encode(image.data).decode()
            images.append(types.ImageContent(data=data, mime_type=image.mime))
        else:
            text += (
                f"\n[Image {number} is too large to show, and was not stored. Draw it smaller, "
                "or save it in $ARTIFACTS.]"
            )
    room = MAX_RESULT_BYTES - _size(text) - sum(len(image.data) for image in images)
    return types.CallToolResult(
        content=[types.TextContent(text=text), *images],
        is_error=result.is_error,
        **({"structured_content": _structured(result, text, room)} if result.response else {}),
    )


def _structured(result: ToolResult, text: str, room: int) -> dict[str, Any]:
    """It has the text too, since some clients show a model nothing else."""
    assert result.response
    is_call = hasattr(result.response, "images")
    fields = result.response.model_dump(mode="json", exclude=REPEATED if is_call else None)
    fields["text"] = text
    while _size(fields) > room and (names := fields.keys() - {"text", "omitted"}):
        largest = max(names, key=lambda name: _size(fields[name]))
        del fields[largest]
        fields.setdefault("omitted", []).append(largest)
    return fields


def _size(value: Any) -> int:
    return len(json.dumps(value))


def _longer_side(image: Image) -> int:
    """Of a PNG, which is what plots are. Its header has the width and the height."""
    has_header = image.mime == "image/png" and len(image.data) >= 24
    return max(struct.unpack_from(">II", image.data, 16)) if has_header else 0

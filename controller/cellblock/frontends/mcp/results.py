"""A tool's result as MCP content, within the size that clients accept.

There is no `structuredContent`. Given that, some clients show a model nothing else, so no images,
and others show it the output twice.
"""

import base64
import struct

from mcp import types

from cellblock.artifacts.formats import image_mime
from cellblock.frontends.tools import MAX_MEDIA_BYTES, ToolResult
from cellblock.output.excerpt import bounded

# Gemini CLI takes a result of over 40,000 characters out of the conversation.
MAX_TEXT_BYTES = 39_000
# What the controller is asked for. The rest is room for notices.
MAX_OUTPUT_BYTES = 32_000
# A model's provider refuses the whole conversation for one image with a longer side.
MAX_PIXELS = 8000


def render(result: ToolResult) -> types.CallToolResult:
    """The text, and each image that a model's provider would take. The text names the others."""
    text, images, room = result.text, [], MAX_MEDIA_BYTES
    for number, image in enumerate(result.images, 1):
        mime = image_mime(image.data)
        if mime is None:
            text += f"\n[Image {number} is not shown: its data is neither PNG nor JPEG.]"
        elif len(image.data) > room or (mime == "image/png" and _is_too_long(image.data)):
            text += f"\n[Image {number} is too large to show. Draw it smaller.]"
        else:
            room -= len(image.data)
            encoded = base64.b64encode(image.data).decode()
            images.append(types.ImageContent(data=encoded, mime_type=mime))
    if len(text) > MAX_TEXT_BYTES:
        text = bounded(text, MAX_TEXT_BYTES)
    return types.CallToolResult(
        content=[types.TextContent(text=text), *images], is_error=result.is_error
    )


def _is_too_long(png: bytes) -> bool:
    """A PNG's header has its width and height."""
    return len(png) >= 24 and max(struct.unpack_from(">II", png, 16)) > MAX_PIXELS

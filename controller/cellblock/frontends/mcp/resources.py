"""Artifacts as MCP resources, for a person to attach to a conversation or to save."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mcp import MCPError, types

from cellblock import audit
from cellblock.client.transport import Transport, downloaded
from cellblock.errors import CellblockError, InvalidRequest, TooLarge
from cellblock.frontends.tools import MAX_MEDIA_BYTES
from cellblock.models import operations as ops
from cellblock.models.artifacts import ArtifactRead, ArtifactRef
from cellblock.models.base import Nothing

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


@contextmanager
def answering() -> Iterator[None]:
    """Around a handler that has no result in which to tell of an error."""
    audit.front_door.set("mcp")
    try:
        yield
    except InvalidRequest as error:
        raise MCPError(types.INVALID_PARAMS, str(error)) from None
    except CellblockError as error:
        raise MCPError(types.INTERNAL_ERROR, str(error)) from None


class Resources:
    """The handlers of the `resources/` requests."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(self, _context: object, _params: object) -> types.ListResourcesResult:
        """The workspace's artifacts, newest first."""
        with answering():
            listing = await self._transport.perform(ops.LIST_ARTIFACTS, Nothing())
        resources = [
            types.Resource(
                uri=f"artifact://{each.id}",
                name=each.name[:200],
                mime_type=each.mime,
                size=each.size,
            )
            for each in listing.artifacts
        ]
        return types.ListResourcesResult(resources=resources)

    async def templates(
        self, _context: object, _params: object
    ) -> types.ListResourceTemplatesResult:
        """Any artifact can be read by its id, whether it is listed or not."""
        template = types.ResourceTemplate(uri_template="artifact://{id}", name="artifact")
        return types.ListResourceTemplatesResult(resource_templates=[template])

    async def read(
        self, _context: object, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        """All of an artifact: as text if it is plain UTF-8, else as a blob."""
        uri = params.uri
        with answering():
            page = await self._transport.perform(
                ops.READ_ARTIFACT, ArtifactRead.of(id=uri, limit=1)
            )
            data = await downloaded(self._transport, ArtifactRef(id=uri), MAX_MEDIA_BYTES)
            if data is None:
                raise TooLarge(
                    f"{uri} is over the {MAX_MEDIA_BYTES} bytes that one message can hold. Read "
                    "it with the artifact_read tool, or run `cellblock artifact download`."
                )
        text = data.decode(errors="replace")
        # A control character takes six bytes in JSON, and could drive the client's terminal.
        if text.encode() == data and not _CONTROL.search(text):
            as_text = types.TextResourceContents(uri=uri, mime_type=page.mime, text=text)
            return types.ReadResourceResult(contents=[as_text])
        blob = base64.b64encode(data).decode()
        as_blob = types.BlobResourceContents(uri=uri, mime_type=page.mime, blob=blob)
        return types.ReadResourceResult(contents=[as_blob])

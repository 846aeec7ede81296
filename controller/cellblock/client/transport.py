"""How a front door reaches a controller: in this process, or over HTTP."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from typing import Protocol

from cellblock.models.artifacts import ArtifactRef
from cellblock.models.calls import Progress
from cellblock.models.files import FileInfo, FileRef
from cellblock.models.operations import Operation, RequestT, ResponseT
from cellblock.settings import Settings


class Transport(Protocol):
    """`Controller` is one, and `Remote` the other."""

    async def perform(
        self, operation: Operation[RequestT, ResponseT], request: RequestT
    ) -> ResponseT:
        """Carry an operation out. Cancelling it stops its code. Raises a `CellblockError`."""

    def stream(
        self, operation: Operation[RequestT, ResponseT], request: RequestT
    ) -> AsyncGenerator[Progress | ResponseT, None]:
        """As `perform`, but yield progress and last the response. Closing it is a cancellation."""

    def download(self, source: ArtifactRef | FileRef) -> AsyncGenerator[bytes, None]:
        """The bytes of an artifact or a file, in blocks. Raises `NotFound`."""

    async def upload(
        self, target: FileRef, blocks: AsyncIterable[bytes], size: int = 0
    ) -> FileInfo:
        """Write a file whole or not at all. With its `size`, one too large is refused at once."""

    async def close(self) -> None:
        """Stop what is running, and let go of the controller. Named sessions live on."""


async def downloaded(transport: Transport, source: ArtifactRef, limit: int) -> bytes | None:
    """An artifact's bytes, or None if there are more than `limit`."""
    data = b""
    async with aclosing(transport.download(source)) as blocks:
        async for block in blocks:
            data += block
            if len(data) > limit:
                return None
    return data


def transport_for(settings: Settings, *, keeps_spare: bool = True) -> Transport:
    """The controller at the `url` setting, or else one in this process."""
    if settings.url:
        from cellblock.client.remote import Remote

        return Remote(settings)
    from cellblock.controller import Controller

    return Controller(settings, keeps_spare=keeps_spare)

"""How a front door reaches a controller: in this process, or over HTTP."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from typing import Protocol

from cellblock.models.artifacts import ArtifactRef
from cellblock.models.calls import Progress
from cellblock.models.files import FileInfo, FileRef
from cellblock.models.operations import Answer, Asked, Operation
from cellblock.settings import Settings


class Transport(Protocol):
    """`Controller` is one, and says what each method does."""

    async def perform(self, operation: Operation[Asked, Answer], request: Asked) -> Answer: ...
    def stream(
        self, operation: Operation[Asked, Answer], request: Asked
    ) -> AsyncGenerator[Progress | Answer, None]: ...
    def download(self, source: ArtifactRef | FileRef) -> AsyncGenerator[bytes, None]: ...
    async def upload(
        self, target: FileRef, blocks: AsyncIterable[bytes], size: int = 0
    ) -> FileInfo: ...
    async def close(self) -> None: ...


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

"""Copying an artifact or a workspace's file to a file or a pipe."""

import os
from contextlib import aclosing
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.invocation import Invocation

if TYPE_CHECKING:
    from cellblock.models.artifacts import ArtifactRef
    from cellblock.models.files import FileRef

Destination = Annotated[str, Argument(metavar="FILE", help="A new file; - is standard output.")]


def save(cli: Invocation, source: "ArtifactRef | FileRef", file: str) -> None:
    import asyncio

    from cellblock.frontends.cli.client import Client

    if file == "-" and os.isatty(streams.STDOUT):
        raise InvalidRequest("It may hold any bytes. Name a FILE, or pipe the output.")
    client = Client(cli.settings())

    async def copy(descriptor: int) -> None:
        async with aclosing(client.transport.download(source)) as blocks:
            async for block in blocks:
                await asyncio.to_thread(streams.write, descriptor, block)

    if file == "-":
        return client.drive(client.cancellable(copy(streams.STDOUT)))
    try:
        # Only a new file: a name in the workspace may be a symlink that sandboxed code made.
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except OSError as error:
        raise InvalidRequest(f"Cannot create {file}: {error.strerror}.") from None
    try:
        return client.drive(client.cancellable(copy(descriptor)))
    except BaseException:
        os.unlink(file)
        raise

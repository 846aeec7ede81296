"""`cellblock artifact`."""

import os
from contextlib import aclosing
from typing import Annotated

from typer import Argument, Option

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.options import command, given, group, perform

app = group("artifact", "Read long output, and the files that code saved in $ARTIFACTS.")

Id = Annotated[str, Argument(metavar="ID", help="With or without artifact://.")]


@command(app, "list")
def list_() -> None:
    """List the artifacts."""
    from cellblock.frontends.cli.client import ask, show
    from cellblock.models.operations import LIST_ARTIFACTS

    listing = ask(LIST_ARTIFACTS)
    rows = [
        (each.id, each.size, each.lines, f"{each.created.astimezone():%F %H:%M}", each.name)
        for each in listing.artifacts
    ]
    show(listing, streams.table(("ID", "BYTES", "LINES", "CREATED", "NAME"), *rows))


@command(app)
def read(
    id: Id,
    offset: Annotated[int, Option(metavar="LINE", help="The first line, from 1.")] = 1,
    limit: Annotated[int, Option(metavar="LINES", help="The most lines to print.")] = 200,
    column: Annotated[int, Option(metavar="BYTE", help="Where to start in a long line.")] = 1,
    search: Annotated[
        str | None, Option(metavar="TEXT", help="Only the lines that hold this text, numbered.")
    ] = None,
) -> None:
    """Print a page of an artifact, or search it."""
    from cellblock.frontends.cli.client import ask, show
    from cellblock.models.operations import READ_ARTIFACT

    page = ask(READ_ARTIFACT, id=id, offset=offset, limit=limit, column=column, search=search)
    show(page)
    if page.next_offset and not given.as_json:
        also = f" --column {page.next_column}" * (page.next_column > 1)
        streams.note(
            f"There is more ({page.total_lines} lines in all). "
            f"Go on with --offset {page.next_offset}{also}, or use `cellblock artifact download`."
        )


@command(app, has_json=False)
def download(
    id: Id,
    file: Annotated[str, Argument(metavar="FILE", help="A new file; - is standard output.")] = "-",
) -> None:
    """Copy a whole artifact, byte for byte."""
    import asyncio

    from cellblock.frontends.cli.client import Client
    from cellblock.models.artifacts import ArtifactRef

    if file == "-" and os.isatty(streams.STDOUT):
        raise InvalidRequest("An artifact may hold any bytes. Name a FILE, or pipe the output.")
    source, client = ArtifactRef.of(id=id), Client(given.settings())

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


@command(app)
def delete(id: Id) -> None:
    """Delete an artifact."""
    perform("DELETE_ARTIFACT", id=id)

"""`cellblock artifact`."""

from typing import Annotated

from typer import Argument, Option

from cellblock.frontends.cli import streams
from cellblock.frontends.cli.downloads import Destination, save
from cellblock.frontends.cli.invocation import Invocation, command, group

app = group("artifact", "Read long output, and the files that code saved in $ARTIFACTS.")

Id = Annotated[str, Argument(metavar="ID", help="With or without artifact://.")]


@command(app, "list")
def list_(cli: Invocation) -> None:
    """List the artifacts."""
    from cellblock.models.operations import LIST_ARTIFACTS

    listing = cli.ask(LIST_ARTIFACTS)
    rows = [
        (each.id, each.size, each.lines, f"{each.created.astimezone():%F %H:%M}", each.name)
        for each in listing.artifacts
    ]
    cli.show(listing, streams.table(("ID", "BYTES", "LINES", "CREATED", "NAME"), *rows))


@command(app)
def read(
    cli: Invocation,
    id: Id,
    offset: Annotated[int, Option(metavar="LINE", help="The first line, from 1.")] = 1,
    limit: Annotated[int, Option(metavar="LINES", help="The most lines to print.")] = 200,
    column: Annotated[int, Option(metavar="BYTE", help="Where to start in a long line.")] = 1,
    search: Annotated[
        str | None, Option(metavar="TEXT", help="Only the lines that hold this text, numbered.")
    ] = None,
) -> None:
    """Print a page of an artifact, or search it."""
    from cellblock.models.operations import READ_ARTIFACT

    page = cli.ask(READ_ARTIFACT, id=id, offset=offset, limit=limit, column=column, search=search)
    cli.show(page)
    if page.next_offset and not cli.as_json:
        also = f" --column {page.next_column}" * (page.next_column > 1)
        streams.note(
            f"There is more ({page.total_lines} lines in all). "
            f"Go on with --offset {page.next_offset}{also}, or use `cellblock artifact download`."
        )


@command(app, has_json=False)
def download(cli: Invocation, id: Id, file: Destination = "-") -> None:
    """Copy a whole artifact, byte for byte."""
    from cellblock.models.artifacts import ArtifactRef

    save(cli, ArtifactRef.of(id=id), file)


@command(app)
def delete(cli: Invocation, id: Id) -> None:
    """Delete an artifact."""
    cli.perform("DELETE_ARTIFACT", id=id)

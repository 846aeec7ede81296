"""`cellblock files`."""

import os
from collections.abc import AsyncIterator
from typing import Annotated

from typer import Argument, Option

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.downloads import Destination, save
from cellblock.frontends.cli.invocation import Invocation, command, group

app = group("files", "See and undo what code changed in the workspace, and move files in and out.")

Path = Annotated[str, Argument(metavar="PATH", help="Relative to the workspace.")]
Paths = Annotated[
    list[str] | None,
    Argument(metavar="PATH", help="Files or folders, relative to the workspace. [default: all]"),
]


@command(app)
def history(
    cli: Invocation,
    limit: Annotated[int, Option(metavar="ENTRIES", help="The most entries to list.")] = 20,
    before: Annotated[int | None, Option(metavar="ID", help="Only older entries.")] = None,
) -> None:
    """List the calls that changed files, newest first."""
    cli.perform("FILE_HISTORY", limit=limit, before=before)


@command(app)
def diff(
    cli: Invocation,
    path: Annotated[str | None, Argument(metavar="PATH", help="Only this file or folder.")] = None,
    since: Annotated[int | None, Option(metavar="ID", help="All entries after this one.")] = None,
    held: Annotated[bool, Option("--held", help="The changes that wait for you.")] = False,
) -> None:
    """Print the newest entry's changes as a unified diff."""
    from cellblock.models.files import MAX_DIFF_BYTES
    from cellblock.models.operations import DIFF_FILES

    found = cli.ask(DIFF_FILES, path=path, since=since, held=held, max_output_bytes=MAX_DIFF_BYTES)
    if cli.as_json:
        cli.show(found)
        return
    # Control characters are escaped already, and `patch` needs each CRLF as it is.
    streams.write(streams.STDOUT, found.text.encode())
    if not found.total:
        streams.note("Nothing is held." if held else "Nothing differs.")
    elif held:
        streams.note(f"To apply what you saw: cellblock files apply --if-revision {found.revision}")


@command(app)
def undo(
    cli: Invocation,
    paths: Paths = None,
    to: Annotated[int | None, Option(metavar="ID", help="Undo all entries after this one.")] = None,
    skip_changed: Annotated[
        bool, Option("--skip-changed", help="Leave the files that you have changed since.")
    ] = False,
) -> None:
    """Put back what the newest call changed."""
    cli.perform("UNDO_FILES", paths=paths or None, to=to, skip_changed=skip_changed)


@command(app)
def apply(
    cli: Invocation,
    paths: Paths = None,
    if_revision: Annotated[
        int | None, Option(metavar="NUMBER", help="Refuse what is newer than that `diff --held`.")
    ] = None,
) -> None:
    """Write held changes to the workspace."""
    cli.perform("APPLY_FILES", paths=paths or None, if_revision=if_revision)


@command(app)
def discard(cli: Invocation, paths: Paths = None) -> None:
    """Drop held changes."""
    cli.perform("DISCARD_FILES", paths=paths or None)


@command(app, "list")
def list_(cli: Invocation, path: Path = ".") -> None:
    """List a folder as code sees it."""
    from cellblock.models.operations import LIST_FILES

    listing = cli.ask(LIST_FILES, path=path)
    rows = []
    for file in listing.files:
        states = {"hidden": file.hidden, "read-only": file.read_only, "held": file.held}
        state = next((name for name, holds in states.items() if holds), "")
        modified = f"{file.modified.astimezone():%F %H:%M}"
        rows.append((file.kind, file.size, modified, state, file.path))
    cli.show(listing, streams.table(("KIND", "BYTES", "MODIFIED", "STATE", "PATH"), *rows))
    if listing.total > len(rows) and not cli.as_json:
        streams.note(f"These are the first {len(rows)} of {listing.total}.")


@command(app, has_json=False)
def get(
    cli: Invocation,
    path: Path,
    file: Destination = "-",
    entry: Annotated[
        int | None, Option(metavar="ID", help="The version that this entry of the history saved.")
    ] = None,
) -> None:
    """Copy a file out of the workspace, byte for byte."""
    from cellblock.models.files import FileSource

    save(cli, FileSource.of(path=path, entry=entry), file)


@command(app)
def put(
    cli: Invocation,
    path: Path,
    file: Annotated[str, Argument(metavar="FILE", help="Its content; - is standard input.")] = "-",
) -> None:
    """Write a file into the workspace."""
    import asyncio

    from cellblock.frontends.cli.client import Client
    from cellblock.models.files import FileRef

    if file == "-" and os.isatty(streams.STDIN):
        raise InvalidRequest("Name the FILE to copy, or pipe its content in.")
    target, client = FileRef.of(path=path), Client(cli.settings())
    try:
        source = open(streams.STDIN if file == "-" else file, "rb")  # noqa: SIM115
    except OSError as error:
        raise InvalidRequest(f"Cannot read {file}: {error.strerror}.") from None

    async def blocks() -> AsyncIterator[bytes]:
        while block := await asyncio.to_thread(source.read, 1 << 20):
            yield block

    info = client.drive(client.cancellable(client.transport.upload(target, blocks())))
    done = "Held {} ({} bytes) until you apply it." if info.held else "Wrote {} ({} bytes)."
    cli.show(info, done.format(info.path, info.size))

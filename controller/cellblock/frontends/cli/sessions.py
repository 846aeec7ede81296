"""`cellblock session`."""

from typing import Annotated

from typer import Argument, Option

from cellblock.errors import NotFound
from cellblock.frontends.cli.invocation import Invocation, command, group
from cellblock.frontends.cli.options import Cwd, SessionName
from cellblock.frontends.cli.streams import table

app = group("session", "List, stop, checkpoint, fork and export sessions.")

Name = Annotated[str, Argument(metavar="NAME")]


@command(app, "list")
def list_(cli: Invocation) -> None:
    """List the live sessions."""
    from cellblock.models.operations import LIST_SESSIONS

    listing = cli.ask(LIST_SESSIONS)
    rows = [
        (
            each.name,
            each.cwd,
            "busy" if each.busy else "idle",
            each.calls,
            f"{each.last_used.astimezone():%H:%M:%S}",
            ", ".join(each.checkpoints),
        )
        for each in listing.sessions
    ]
    cli.show(listing, table(("SESSION", "CWD", "STATE", "CALLS", "USED", "CHECKPOINTS"), *rows))


@command(app)
def interrupt(cli: Invocation, session: SessionName, cwd: Cwd = None) -> None:
    """Stop the cell that a session is running."""
    cli.perform("INTERRUPT", session=session, cwd=cwd)


@command(app)
def close(cli: Invocation, session: SessionName, cwd: Cwd = None) -> None:
    """End a session, with its variables and checkpoints."""
    cli.perform("CLOSE_SESSION", session=session, cwd=cwd)


@command(app)
def checkpoint(cli: Invocation, session: SessionName, name: Name, cwd: Cwd = None) -> None:
    """Keep a session's variables as checkpoint NAME."""
    cli.perform("CHECKPOINT", session=_existing(cli, session), name=name, cwd=cwd)


@command(app)
def restore(
    cli: Invocation,
    session: SessionName,
    name: Name,
    cwd: Cwd = None,
    files: Annotated[bool, Option("--files", help="Undo the changes to files since, too.")] = False,
) -> None:
    """Return a session to checkpoint NAME."""
    cli.perform("RESTORE", session=_existing(cli, session), name=name, cwd=cwd, files=files)


@command(app, "delete-checkpoint")
def delete_checkpoint(cli: Invocation, session: SessionName, name: Name, cwd: Cwd = None) -> None:
    """Free checkpoint NAME, and the memory that it holds."""
    cli.perform("DELETE_CHECKPOINT", session=_existing(cli, session), name=name, cwd=cwd)


@command(app)
def fork(cli: Invocation, session: SessionName, name: Name, cwd: Cwd = None) -> None:
    """Make a second session, NAME, with the same variables."""
    cli.perform("FORK", session=_existing(cli, session), name=name, cwd=cwd)


@command(app)
def export(
    cli: Invocation,
    session: SessionName,
    path: Annotated[str, Argument(metavar="PATH", help="Relative to the workspace.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
    cwd: Cwd = None,
) -> None:
    """Write what a session has run as a notebook, with its outputs."""
    cli.perform("EXPORT_SESSION", session=session, path=path, overwrite=overwrite, cwd=cwd)


def _existing(cli: Invocation, session: str) -> str:
    """The controller would start a session that it does not know. Here that is a typing slip."""
    from cellblock.models.operations import LIST_SESSIONS

    if all(each.name != session for each in cli.ask(LIST_SESSIONS).sessions):
        raise NotFound(f"There is no session {session!r}. See `cellblock session list`.")
    return session

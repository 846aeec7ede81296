"""`cellblock session`."""

from typing import Annotated

from typer import Argument, Option

from cellblock.errors import NotFound
from cellblock.frontends.cli.options import Cwd, SessionName, command, group, perform
from cellblock.frontends.cli.streams import table

app = group("session", "List, stop, checkpoint, fork and export sessions.")

Name = Annotated[str, Argument(metavar="NAME")]


@command(app, "list")
def list_() -> None:
    """List the live sessions."""
    from cellblock.frontends.cli.client import ask, show
    from cellblock.models.operations import LIST_SESSIONS

    listing = ask(LIST_SESSIONS)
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
    show(listing, table(("SESSION", "CWD", "STATE", "CALLS", "USED", "CHECKPOINTS"), *rows))


@command(app)
def interrupt(session: SessionName, cwd: Cwd = None) -> None:
    """Stop the cell that a session is running."""
    perform("INTERRUPT", session=session, cwd=cwd)


@command(app)
def close(session: SessionName, cwd: Cwd = None) -> None:
    """End a session, with its variables and checkpoints."""
    perform("CLOSE_SESSION", session=session, cwd=cwd)


@command(app)
def checkpoint(session: SessionName, name: Name, cwd: Cwd = None) -> None:
    """Keep a session's variables as checkpoint NAME."""
    perform("CHECKPOINT", session=_existing(session), name=name, cwd=cwd)


@command(app)
def restore(
    session: SessionName,
    name: Name,
    cwd: Cwd = None,
    files: Annotated[bool, Option("--files", help="Undo the changes to files since, too.")] = False,
) -> None:
    """Return a session to checkpoint NAME."""
    perform("RESTORE", session=_existing(session), name=name, cwd=cwd, files=files)


@command(app, "delete-checkpoint")
def delete_checkpoint(session: SessionName, name: Name, cwd: Cwd = None) -> None:
    """Free checkpoint NAME, and the memory that it holds."""
    perform("DELETE_CHECKPOINT", session=_existing(session), name=name, cwd=cwd)


@command(app)
def fork(session: SessionName, name: Name, cwd: Cwd = None) -> None:
    """Make a second session, NAME, with the same variables."""
    perform("FORK", session=_existing(session), name=name, cwd=cwd)


@command(app)
def export(
    session: SessionName,
    path: Annotated[str, Argument(metavar="PATH", help="Relative to the workspace.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
    cwd: Cwd = None,
) -> None:
    """Write what a session has run as a notebook, with its outputs."""
    perform("EXPORT_SESSION", session=session, path=path, overwrite=overwrite, cwd=cwd)


def _existing(session: str) -> str:
    """The controller would start a session that it does not know. Here that is a typing slip."""
    from cellblock.frontends.cli.client import ask
    from cellblock.models.operations import LIST_SESSIONS

    if all(each.name != session for each in ask(LIST_SESSIONS).sessions):
        raise NotFound(f"There is no session {session!r}. See `cellblock session list`.")
    return session

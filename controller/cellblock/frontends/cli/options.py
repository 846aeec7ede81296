"""The options that commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

from cellblock.errors import InvalidRequest

if TYPE_CHECKING:
    from cellblock.settings import Settings

Command = Callable[..., int | None]

Workspace = Annotated[
    str | None,
    Option("--workspace", "-w", metavar="DIR", help="The folder that code sees. [default: .]"),
]
Json = Annotated[bool, Option("--json", help="Print the response, or the error, as JSON.")]
Cwd = Annotated[str | None, Option(metavar="DIR", help="A folder inside the workspace.")]
Session = Annotated[
    str | None,
    Option("--session", "-s", metavar="NAME", help="Keep variables under this name."),
]
SessionName = Annotated[str, Argument(metavar="SESSION")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="1 to 600. [default: 30]")]
Env = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A variable for the session; repeatable.")
]
Expand = Annotated[bool, Option("--expand", help="In a terminal, show every line.")]
Images = Annotated[
    str | None, Option(metavar="DIR", help="Save images here, and not under CELLBLOCK_HOME.")
]


@dataclass
class Given:
    """What was given at any level of the command line."""

    workspace: str | None = None
    as_json: bool = False

    def take(self, workspace: str | None, as_json: bool = False) -> None:
        if workspace == "":  # As from a shell variable that is not set.
            raise InvalidRequest("--workspace is empty. For the current folder, give `.`.")
        self.workspace, self.as_json = workspace or self.workspace, as_json

    def settings(self, defaults: dict[str, Any] | None = None) -> "Settings":
        from cellblock import log
        from cellblock.settings import Settings

        try:
            settings = Settings.load(defaults, workspace=self.workspace)
        except FileNotFoundError:  # From resolving a relative path.
            raise InvalidRequest("The current folder has been deleted. Go to another.") from None
        log.configure(settings)
        return settings


given = Given()


def group(name: str, summary: str) -> Typer:
    # Help is left plain, since Rich takes longer to load than all the rest of `--help`.
    typer = Typer(
        name=name,
        help=summary,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    typer.callback(invoke_without_command=True)(enter)
    return typer


def enter(context: Context, workspace: Workspace = None) -> None:
    given.take(workspace)
    if not context.invoked_subcommand:
        from cellblock.frontends.cli import streams

        streams.note(context.get_help())
        raise Exit(streams.Exit.USAGE)


def command(
    typer: Typer, name: str | None = None, *, has_json: bool = True
) -> Callable[[Command], Command]:
    """Add a command that takes `--workspace` and `--json` too. It returns its exit status."""

    def add(function: Command) -> Command:
        @wraps(function)
        def call(*, workspace: str | None = None, as_json: bool = False, **own: Any) -> int | None:
            given.take(workspace, as_json)
            return function(**own)

        shared = [*inspect.signature(call, follow_wrapped=False).parameters.values()]
        parameters = [*inspect.signature(function).parameters.values(), *shared[: 1 + has_json]]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = function.__annotations__ | {"workspace": Workspace, "as_json": Json}
        return typer.command(name)(call)

    return add


def variables(pairs: list[str] | None) -> dict[str, str] | None:
    if any("=" not in pair for pair in pairs or ()):
        raise InvalidRequest("--env takes NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs) if pairs else None


def perform(operation: str, **fields: Any) -> None:
    """Ask for an operation by its name in `models.operations`, and print the response."""
    from cellblock.frontends.cli.client import ask, show
    from cellblock.models import operations

    show(ask(getattr(operations, operation), **fields))

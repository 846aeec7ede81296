"""How a command is declared, and what it is handed when it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from typer import Context, Exit, Typer
from typer.core import TyperCommand
from typer.main import get_command

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.options import Json, Workspace

if TYPE_CHECKING:
    from cellblock.models.base import Response
    from cellblock.models.operations import Operation, RequestT, ResponseT
    from cellblock.settings import Settings

Command = Callable[..., int | None]


@dataclass
class SharedOptions:
    """The context's `obj`: what may be given at any level of the command line."""

    workspace: str | None = None
    as_json: bool = False

    def take_workspace(self, workspace: str | None) -> None:
        """Keep a `--workspace` if one was given: the last wins. An empty one is refused."""
        if workspace == "":  # As from a shell variable that is not set.
            raise InvalidRequest("--workspace is empty. For the current folder, give `.`.")
        self.workspace = workspace or self.workspace


class Invocation(Context):
    """A command's context. Its methods import what they need, so that `--help` stays quick."""

    obj: SharedOptions

    @property
    def as_json(self) -> bool:
        """Whether `--json` was given, at any level of the command line."""
        return self.obj.as_json

    def settings(self, defaults: dict[str, Any] | None = None) -> "Settings":
        """Load the settings over the command's own `defaults`, and set logging up by them."""
        from cellblock import log
        from cellblock.settings import Settings

        try:
            settings = Settings.load(defaults, workspace=self.obj.workspace)
        except FileNotFoundError:  # From resolving a relative path.
            raise InvalidRequest("The current folder has been deleted. Go to another.") from None
        log.configure(settings)
        return settings

    def ask(self, operation: "Operation[RequestT, ResponseT]", **fields: Any) -> "ResponseT":
        """Have the controller do one operation, and return its response."""
        from cellblock.frontends.cli.client import Client

        request = operation.request.of(**fields)
        client = Client(self.settings())
        return client.drive(client.cancellable(client.transport.perform(operation, request)))

    def show(self, response: "Response", text: str | None = None) -> None:
        """As JSON if that was asked for. Otherwise `text`, by default the response's own."""
        if self.as_json:
            as_json = response.model_dump_json(ensure_ascii=True)
            streams.write(streams.STDOUT, as_json.encode() + b"\n")
        else:
            streams.out(getattr(response, "text", "") if text is None else text)

    def perform(self, operation: str, **fields: Any) -> None:
        """Ask for an operation by its name in `models.operations`, and print the response."""
        from cellblock.models import operations

        self.show(self.ask(getattr(operations, operation), **fields))


@cache
def _shared_parameters() -> dict[str | None, Any]:
    typer = Typer(add_completion=False)

    @typer.command()
    def declare(workspace: Workspace = None, as_json: Json = False) -> None: ...

    return {parameter.name: parameter for parameter in get_command(typer).params}


class _TakesWorkspace(TyperCommand):
    context_class = Invocation
    shared: tuple[str, ...] = ("workspace",)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params += [_shared_parameters()[name] for name in self.shared]

    def invoke(self, ctx: Any) -> Any:
        ctx.obj.as_json = ctx.params.pop("as_json", False)
        ctx.obj.take_workspace(ctx.params.pop("workspace"))
        return super().invoke(ctx)


class _TakesJson(_TakesWorkspace):
    shared = ("workspace", "as_json")


def command(
    typer: Typer, name: str | None = None, *, has_json: bool = True
) -> Callable[[Command], Command]:
    """Add a command that takes `--workspace` and `--json` too. It returns its exit status."""
    return typer.command(name, cls=_TakesJson if has_json else _TakesWorkspace)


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
    context.obj.take_workspace(workspace)
    if not context.invoked_subcommand:
        streams.note(context.get_help())
        raise Exit(streams.Exit.USAGE)

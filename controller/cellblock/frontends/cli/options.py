"""The options that commands share."""

from typing import Annotated

from typer import Argument, Option

from cellblock.errors import InvalidRequest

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
Background = Annotated[
    bool, Option("--background", help="Start it as a job, and print the job's id.")
]
Expand = Annotated[bool, Option("--expand", help="In a terminal, show every line.")]
Images = Annotated[
    str | None, Option(metavar="DIR", help="Save images here, and not under CELLBLOCK_HOME.")
]


def variables(pairs: list[str] | None) -> dict[str, str] | None:
    if any("=" not in pair for pair in pairs or ()):
        raise InvalidRequest("--env takes NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs) if pairs else None

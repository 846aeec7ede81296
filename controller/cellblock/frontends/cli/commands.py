"""The top level of the command line."""

import json
import os
from typing import Annotated

import typer
from typer import Argument, Context, Option

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import artifacts, files, gateways, jobs, notebooks, sessions, streams
from cellblock.frontends.cli.invocation import Invocation, command, enter, group
from cellblock.frontends.cli.options import (
    Background,
    Cwd,
    Env,
    Expand,
    Images,
    Session,
    Timeout,
    Workspace,
    variables,
)
from cellblock.frontends.cli.streams import Exit

app = group("cellblock", "Run Python in a locked-down container, with state kept between calls.")
for part in files, jobs, notebooks, sessions, artifacts, gateways:
    app.add_typer(part.app)
app.add_typer(gateways.image)


@app.callback(invoke_without_command=True)
def top(
    context: Context,
    workspace: Workspace = None,
    version: Annotated[bool, Option("--version", help="Print the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        streams.out(f"cellblock {metadata.version('cellblock')}")
        raise typer.Exit
    enter(context, workspace)


@command(app)
def run(
    cli: Invocation,
    code: Annotated[
        list[str] | None, Argument(metavar="CODE", help="A cell each; - is standard input.")
    ] = None,
    file: Annotated[
        list[str] | None,
        Option("--file", "-f", metavar="FILE", help="A cell that runs before CODE; repeatable."),
    ] = None,
    title: Annotated[
        list[str] | None, Option(metavar="TEXT", help="The cells' titles, in order; repeatable.")
    ] = None,
    bash: Annotated[bool, Option("--bash", help="Run one shell command instead.")] = False,
    session: Session = None,
    reset: Annotated[bool, Option("--reset", help="Start with a new kernel.")] = False,
    cwd: Cwd = None,
    env: Env = None,
    timeout: Timeout = None,
    expand: Expand = False,
    images: Images = None,
    background: Background = False,
) -> int:
    """Run cells of Python in the sandbox."""
    from cellblock.frontends.cli.calls import call, gather, start
    from cellblock.frontends.cli.client import Client

    cells = gather(code or [], file or [], title or [])
    where = {"reset": reset, "cwd": cwd, "env": variables(env), "timeout": timeout}
    if background:
        jobs.show_started(cli, start(cli, cells, bash=bash, session=session, **where))
        return Exit.OK
    client = Client(cli.settings())
    work = call(
        cli, client, cells, bash=bash, expand=expand, images=images, session=session, **where
    )
    return Exit.after(client.drive(work).status)


command(app, "exec")(jobs.exec_)


@command(app, has_json=False)
def repl(
    cli: Invocation,
    session: Session = None,
    cwd: Cwd = None,
    env: Env = None,
    timeout: Timeout = None,
    expand: Expand = False,
    images: Images = None,
) -> int:
    """Type cells at a prompt."""
    if not (os.isatty(streams.STDIN) and os.isatty(streams.STDOUT)):
        raise InvalidRequest("The REPL needs a terminal. For a pipe, use `cellblock run -`.")
    from cellblock.frontends.cli.client import Client
    from cellblock.frontends.cli.repl import run_repl
    from cellblock.settings import FOR_PEOPLE

    where = {"cwd": cwd, "env": variables(env), "timeout": timeout}
    client = Client(cli.settings(FOR_PEOPLE))
    client.drive(run_repl(client, session, expand, images, **where))
    return Exit.CANCELLED if client.is_told_to_end else Exit.OK


@command(app, has_json=False)
def serve(
    cli: Invocation,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="NUMBER")] = 8750,
) -> None:
    """Serve the HTTP API, and MCP at /mcp."""
    from cellblock.settings import FOR_SERVERS

    settings = cli.settings(FOR_SERVERS)
    from cellblock.frontends.http import serve

    serve(settings, host, port)


@command(app, has_json=False)
def mcp(
    cli: Invocation,
    print_config: Annotated[
        bool, Option("--print-config", help="Print what to paste into an MCP client, and exit.")
    ] = False,
    session: Annotated[
        str | None,
        Option(metavar="NAME", help="Keep variables in this session, which outlives the server."),
    ] = None,
) -> None:
    """Serve MCP on standard input and output."""
    from cellblock.frontends.mcp import client_config, serve_stdio
    from cellblock.settings import FOR_PEOPLE

    settings = cli.settings(FOR_PEOPLE)
    if print_config:
        streams.out(json.dumps(client_config(settings, session), indent=2))
    else:
        serve_stdio(settings, session)


@command(app)
def token(cli: Invocation) -> None:
    """Print the HTTP server's token."""
    from cellblock.client.token import server_token

    secret = server_token(cli.settings())
    streams.out(json.dumps({"token": secret}) if cli.as_json else secret)


@command(app)
def doctor(cli: Invocation) -> int:
    """Check the installation, and say how to fix what is wrong."""
    import uvloop

    from cellblock import audit
    from cellblock.frontends.cli.terminal import show_checks, working
    from cellblock.frontends.doctor import examine

    audit.front_door.set("cli")
    with working("Checking"):
        report = uvloop.run(examine(cli.settings()))
    if cli.as_json:
        cli.show(report)
    else:
        show_checks([(c.status, c.name, c.detail, c.fix) for c in report.checks])
    return Exit.OK if report.ok else Exit.FAILED

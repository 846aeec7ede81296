"""The MCP server. The SDK is slow to import, so that waits until something is served."""

import json
import os
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellblock.models.base import Name, Request
from cellblock.settings import XCSH_VARIABLES, Settings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from cellblock.client.transport import Transport


def serve_stdio(settings: Settings, session: str | None = None) -> None:
    """Serve one client, until it closes standard input. Its calls default to `session`."""
    import uvloop

    from cellblock.frontends.mcp.stdio import serve

    uvloop.run(serve(settings, checked_session(session)))


def http_app(transport: "Transport", settings: Settings) -> AbstractAsyncContextManager["ASGIApp"]:
    """The app for /mcp. Whoever mounts it checks the token, Host and Origin."""
    from cellblock.frontends.mcp.http import serving

    return serving(transport, settings)


def client_config(settings: Settings, session: str | None = None) -> dict[str, Any]:
    """What to paste into a client, which starts us in any folder and with few variables."""
    variables = [
        *(f"CELLBLOCK_{name.upper()}" for name in Settings.model_fields if name != "workspace"),
        *XCSH_VARIABLES,
        *(
            "DOCKER_HOST",
            "DOCKER_CONTEXT",
            "DOCKER_CONFIG",
            "DOCKER_CERT_PATH",
            "DOCKER_TLS_VERIFY",
        ),
    ]
    env = {
        name: "PUT-THE-TOKEN-HERE" if name.endswith("_TOKEN") else os.environ[name]
        for name in variables
        if os.environ.get(name)
    }
    if "CELLBLOCK_MOUNTS" in env:
        parts = [mount.partition(":") for mount in settings.mounts]
        env["CELLBLOCK_MOUNTS"] = json.dumps(
            [f"{Path(host).expanduser().absolute()}{colon}{to}" for host, colon, to in parts]
        )
    env |= {"CELLBLOCK_HOME": str(settings.home), "PATH": _search_path(settings.workspace)}
    # Without -P, Python would import from the current folder, where sandboxed code may write.
    arguments = ["-P", "-m", "cellblock", "mcp", "--workspace", str(settings.workspace)]
    if checked_session(session):
        arguments.append(f"--session={session}")
    return {"mcpServers": {"cellblock": {"command": sys.executable, "args": arguments, "env": env}}}


class _Choice(Request):
    session: Name | None


def checked_session(name: str | None) -> str | None:
    """The session that a client asks to have as its own. A bad name raises `InvalidRequest`."""
    return _Choice.of(session=name).session


def _search_path(workspace: Path) -> str:
    """This shell's PATH, without the folders in which sandboxed code could put a program.

    A desktop app's own PATH lacks Docker's credential helpers, which building the image runs.
    """
    return os.pathsep.join(
        folder
        for folder in dict.fromkeys(os.get_exec_path())
        if os.path.isabs(folder) and not Path(os.path.realpath(folder)).is_relative_to(workspace)
    )

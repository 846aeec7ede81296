"""The MCP server. The SDK is slow to import, so that waits until something is served."""

import json
import os
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellblock.settings import XCSH_VARIABLES, Settings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from cellblock.client.transport import Transport


def serve_stdio(settings: Settings) -> None:
    """Serve one client, until it closes standard input."""
    import uvloop

    from cellblock.frontends.mcp.stdio import serve

    uvloop.run(serve(settings))


def http_app(transport: "Transport", settings: Settings) -> AbstractAsyncContextManager["ASGIApp"]:
    """The app for /mcp. Whoever mounts it checks the token, Host and Origin."""
    from cellblock.frontends.mcp.http import serving

    return serving(transport, settings)


def client_config(settings: Settings) -> dict[str, Any]:
    """What to paste into a client, which starts us in any folder and with few variables."""
    variables = [
        *(f"CELLBLOCK_{name.upper()}" for name in Settings.model_fields if name != "workspace"),
        *XCSH_VARIABLES,
        *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY"),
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
    server = {
        "command": sys.executable,
        # Without -P, Python would import from the current folder, where sandboxed code may write.
        "args": ["-P", "-m", "cellblock", "mcp", "--workspace", str(settings.workspace)],
        "env": env | {"CELLBLOCK_HOME": str(settings.home)},
    }
    return {"mcpServers": {"cellblock": server}}

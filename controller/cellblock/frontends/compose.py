"""What runs in the controller's image: its server, and the two steps that scripts/up asks of it."""

import glob
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from cellblock.backends import policy, spec
from cellblock.backends.docker.render import bind_folder
from cellblock.client.token import server_token
from cellblock.errors import CellblockError, GatewayError, InvalidSetting, Refused
from cellblock.settings import FOR_SERVERS, Settings
from cellblock.workspace import Workspace

PORT = 8750
START_SECONDS = 60
# The variables that decide the mounts, in the order of ASKED_FOR in compose.yaml.
MOUNT_VARIABLES = ("WORKSPACE", "READ_ONLY", "HIDE", "MOUNTS")
# What the next scripts/up runs or builds from.
CHECKOUT = (
    "compose.yaml",
    "compose.override.yaml",
    "scripts/up",
    "images",
    "controller",
    ".blanks",
)


def serve() -> None:
    from cellblock.frontends import http

    asked, made_for = os.environ.get("ASKED_FOR", ""), os.environ.get("MADE_FOR", "")
    needs_override = made_for or asked.rpartition("|")[2]
    if needs_override and asked.strip("|") and asked != made_for:
        names = ", ".join(f"CELLBLOCK_{name}" for name in MOUNT_VARIABLES)
        raise Refused(f"The mounts were not made for these values of {names}. Run scripts/up.")
    settings = Settings.load(FOR_SERVERS)
    http.serve(settings, "0.0.0.0", PORT)


def first_cell() -> None:
    from cellblock import Sandbox

    deadline = time.monotonic() + START_SECONDS
    with Sandbox.connect(f"http://127.0.0.1:{PORT}", server_token(Settings.load())) as box:
        while True:
            try:
                box.sessions()
                break
            except GatewayError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        code = (
            "import sys; print('The sandbox ran a first cell, on Python', sys.version.split()[0])"
        )
        print(box.run(code).raise_for_status().stdout, end="")


def override(checkout: str, workspace: str, mounts: str, compose_version: str) -> None:
    """Print compose.override.yaml. Each folder is mounted here at its path on the host."""
    settings = Settings.load(workspace=workspace, mounts=mounts.splitlines())
    root, parts = settings.workspace, [Path(checkout, name) for name in CHECKOUT]
    if any(map(root.is_relative_to, parts)):
        raise Refused(f"The workspace {root} is part of cellblock itself. Choose another folder.")
    own = [f"./{glob.escape(str(p.relative_to(root)))}" for p in parts if p.is_relative_to(root)]
    # The controller will see the workspace elsewhere, so no glob may name it by its host path.
    read_only, hide = (
        [re.sub(rf"^(!?){re.escape(str(root))}(?=/|$)", r"\1.", each) for each in globs]
        for globs in ([*own, *settings.read_only], settings.hide)
    )
    settings = settings.model_copy(update={"read_only": read_only, "hide": hide})
    protected = Workspace(settings).protections.scan()
    binds = policy.workspace_mounts(root, protected, Path(checkout, ".blanks"))
    # Compose 1 never makes a missing source, and does not know the option.
    options = {} if compose_version.startswith("1.") else {"bind": {"create_host_path": False}}
    volumes = [
        {"type": "bind", "source": b["Source"], "target": b["Target"], "read_only": b["ReadOnly"]}
        | options
        for b in (*binds, *map(bind_folder, spec.data_folders(settings)))
    ]
    environment = {
        "MADE_FOR": os.environ["ASKED_FOR"],
        "CELLBLOCK_PIDS": str(settings.pids),
        "CELLBLOCK_READ_ONLY": json.dumps(read_only) if read_only else "",
        "CELLBLOCK_HIDE": json.dumps(hide) if hide else "",
    }
    gateway: dict[str, Any] = {"volumes": volumes, "pids_limit": settings.pids}
    if (cpus := os.cpu_count() or 1) < settings.cpus:
        gateway["cpus"] = cpus  # Docker refuses more than there are.
    controller = {"volumes": [volumes[0] | {"read_only": False}], "environment": environment}
    print("# Made by scripts/up, which replaces it each time.")
    print(_as_compose({"services": {"controller": controller, "gateway": gateway}}))


def _as_compose(document: object) -> str:
    """JSON is YAML, but for how it escapes characters beyond U+FFFF. Compose expands `$`."""
    text = json.dumps(document, indent=1, ensure_ascii=False).replace("$", "$$")
    if found := re.search(r'"[^"\n]*[\ud800-\udfff].*"', text):
        raise InvalidSetting(f"Docker cannot mount {found[0]!a}: it is not UTF-8. Rename it.")
    return re.sub(r"[^\n -~]", lambda character: f"\\U{ord(character[0]):08x}", text)


if __name__ == "__main__":
    steps: dict[str, Any] = {"serve": serve, "first-cell": first_cell, "override": override}
    try:
        steps[sys.argv[1]](*sys.argv[2:])
    except CellblockError as error:
        print(f"cellblock: {error}", file=sys.stderr)
        sys.exit(1)

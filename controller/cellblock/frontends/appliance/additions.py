"""Checks the host's folders for scripts/up, and says what it must add to compose.yaml.

This runs in a container that sees nothing of the host. So it first prints the paths that it needs
to know about, and the script answers with where each one leads.
"""

import json
import os
import re
import sys
from pathlib import Path

from cellblock.backends import compose, spec
from cellblock.errors import InvalidSetting
from cellblock.frontends.appliance.environment import homes_on_the_host, on_the_host, own_files
from cellblock.settings import Settings
from cellblock.workspace.workspace import check_root


def print_host_paths(checkout: str, mounts_base: str) -> None:
    """One a line. A relative workspace starts at `checkout`, and a mount at `mounts_base`."""
    settings = _as_on_the_host(checkout, mounts_base)
    paths = {settings.workspace, *homes_on_the_host()}
    paths.update(settings.workspace / on_the_host(name) for name in settings.direct)
    for entry in settings.mounts:
        source = Path(entry.partition(":")[0])
        paths.update((source, *source.parents))
    print(*paths, sep="\n")


def print_additions(checkout: str, mounts_base: str) -> None:
    """Reads two lines for each of those paths: itself, and its real folder or nothing."""
    lines = os.fsdecode(sys.stdin.buffer.read()).split("\n")
    answers = zip(lines[::2], lines[1::2], strict=False)
    real = {Path(path): Path(folder) for path, folder in answers if folder}
    settings = _as_on_the_host(checkout, mounts_base)
    workspace = real.get(settings.workspace)
    if workspace is None:
        raise InvalidSetting(
            f"CELLBLOCK_WORKSPACE names {settings.workspace}, which is not a folder."
        )
    cellblock_home, user_home = (real.get(home, home) for home in homes_on_the_host())
    check_root(workspace, cellblock_home, user_home)
    own_files(Path(checkout), workspace)
    direct = []
    for name in settings.direct:
        folder = real.get(settings.workspace / on_the_host(name))
        if folder is None or not folder.is_relative_to(workspace):
            raise InvalidSetting(
                f"Bad setting: direct names {name!r}, which is no folder in {workspace}."
            )
        direct.append(str(folder.relative_to(workspace)))
    settings = settings.model_copy(update={"workspace": workspace, "home": cellblock_home})
    os.environ["HOME"] = os.environ["HOST_HOME"]
    data = spec.data_folders(settings, real.get)
    print(_as_yaml(compose.additions(settings, direct, data, os.cpu_count() or 1)))


def _as_on_the_host(checkout: str, mounts_base: str) -> Settings:
    settings = Settings.load()
    mounts = []
    for entry in settings.mounts:
        source, colon, target = entry.partition(":")
        mounts.append(f"{mounts_base / on_the_host(source)}{colon}{target}")
    workspace = checkout / on_the_host(os.environ["HOST_WORKSPACE"])
    return settings.model_copy(update={"workspace": workspace, "mounts": mounts})


def _as_yaml(document: object) -> str:
    """JSON is YAML, but for how it escapes characters beyond U+FFFF. Compose expands `$`."""
    text = json.dumps(document, indent=1, ensure_ascii=False).replace("$", "$$")
    if found := re.search(r'"[^"\n]*[\ud800-\udfff].*"', text):
        raise InvalidSetting(f"Docker cannot mount {found[0]!a}: it is not UTF-8. Rename it.")
    return re.sub(r"[^\n -~]", lambda character: f"\\U{ord(character[0]):08x}", text)

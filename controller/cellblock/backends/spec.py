"""What a sandbox's containers may see and use, in no engine's words.

This is the one statement of that policy. `docker/render.py` and `compose.py` only translate it.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cellblock.errors import InvalidSetting, Refused
from cellblock.gateway.protocol import OUTBOX
from cellblock.settings import Settings
from cellblock.workspace import MOUNT_POINT
from cellblock.workspace.opener import WORKSPACE_ALIAS, is_alias_free

GATEWAY_UID = 60999  # As in the image, where only this user may enter /run/cellblock.
SOCKET = PurePosixPath("/run/cellblock/socket/gateway.sock")
EGRESS_FOLDER = "/run/cellblock/egress"  # The proxy's sockets.
DATA_ROOTS = ("/data", "/mnt")
# /private has a folder for each session, and cannot be listed.
SCRATCH_MODES = {"/tmp": 0o1777, "/home/user": 0o777, "/private": 0o1333}


@dataclass(frozen=True)
class HostFolder:
    """A folder of the host's, seen live."""

    source: Path
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Volume:
    """Storage of the sandbox's own. Containers that give one name share it."""

    name: str
    target: str
    read_only: bool = False
    outlasts_container: bool = False


@dataclass(frozen=True)
class Scratch:
    """A folder in memory, which ends with the container."""

    target: str
    size: int
    runs_programs: bool = False
    mode: int = 0o1777


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """One container.

    Whatever its fields say, a rendering must also give it a read-only root, no way to gain
    privileges, no swap, a bounded log, a process that reaps orphans, and no core dumps: one would
    land in the workspace, and delay the news of a crash by seconds.
    """

    environment: dict[str, str]
    mounts: list[HostFolder | Volume]
    scratch: list[Scratch]
    has_network: bool
    memory: int
    pids: int
    cpus: float | None = None
    capabilities: tuple[str, ...] = ()
    runtime: str | None = None


def gateway(
    settings: Settings, direct: Sequence[str] = (), data: Sequence[HostFolder] = ()
) -> ContainerSpec:
    """Where code runs. `direct` holds paths in the workspace, and `data` is `data_folders`'."""
    mounts: list[HostFolder | Volume] = [
        Volume("socket", str(SOCKET.parent)),
        Volume("outboxes", OUTBOX),
        Volume("jobs", "/run/cellblock/jobs", outlasts_container=True),
        Volume("packages", "/packages", outlasts_container=True),
    ]
    for place in workspace_places(data):
        if "." not in direct:
            mounts.append(Volume("workspace", place, outlasts_container=True))
        for path in direct:
            mounts.append(HostFolder(settings.workspace / path, str(PurePosixPath(place, path))))
    mounts += data
    if settings.allow_hosts:
        mounts.append(Volume("egress", EGRESS_FOLDER, read_only=True))
    return ContainerSpec(
        environment={
            "CELLBLOCK_PRELOAD": ",".join(settings.preload),
            "CELLBLOCK_ALLOW_HOSTS": ",".join(settings.allow_hosts),
            "CELLBLOCK_DIRECT_FOLDERS": json.dumps(list(direct)),
            "GIT_OPTIONAL_LOCKS": "0",  # Or `git status` would rewrite the read-only index.
        },
        mounts=mounts,
        scratch=[
            Scratch(target, settings.tmp_size, runs_programs=True, mode=mode)
            for target, mode in SCRATCH_MODES.items()
        ],
        has_network=False,
        memory=settings.memory,
        pids=settings.pids,
        cpus=settings.cpus,
        # The supervisor's. Its children drop them.
        capabilities=("CHOWN", "KILL", "SETGID", "SETUID"),
        runtime=settings.runtime,
    )


def workspace_places(data: Sequence[HostFolder]) -> list[str]:
    """Where code finds the workspace. The alias is a mount, since `find` follows no link."""
    if is_alias_free(folder.target for folder in data):
        return [MOUNT_POINT, WORKSPACE_ALIAS]
    return [MOUNT_POINT]


def proxy(settings: Settings) -> ContainerSpec:
    """The sandbox's only way out, to `allow_hosts`. The gateway sees only its sockets."""
    return ContainerSpec(
        environment={"CELLBLOCK_ALLOW_HOSTS": ",".join(settings.allow_hosts)},
        mounts=[Volume("egress", EGRESS_FOLDER)],
        scratch=[Scratch("/tmp", 16 << 20)],
        has_network=True,
        memory=512 << 20,
        pids=256,
    )


def real_folder(path: Path) -> Path | None:
    """Where `path` leads on this machine, or None if that is no folder."""
    return path.resolve() if os.path.isdir(path) else None


def data_folders(
    settings: Settings, resolve: Callable[[Path], Path | None] = real_folder
) -> list[HostFolder]:
    """The `mounts` setting, checked. Each is `FOLDER`, seen as /data/NAME, or `FOLDER:TARGET`.

    `resolve` is the only look at the host, which under compose is not this machine.
    """
    folders: list[HostFolder] = []
    user_home = resolve(Path.home()) or Path.home()
    for entry in settings.mounts:
        host, _, place = entry.partition(":")
        spelled = Path(host).expanduser().absolute()
        source = resolve(spelled)
        if source is None:
            raise InvalidSetting(f"Bad setting: mounts names {spelled}, which is not a folder.")
        target = PurePosixPath(place or f"/data/{source.name}")
        if ".." in target.parts or not any(map(target.is_relative_to, DATA_ROOTS)):
            raise InvalidSetting(
                f"Bad setting: mounts may go under /data or /mnt, not at {target}."
            )
        for private in (settings.home, user_home, settings.workspace):
            if private.is_relative_to(source):
                raise Refused(f"mounts names {source}, which would expose all of {private}.")
        if source.is_relative_to(settings.home):
            raise Refused(f"mounts names {source}, which is in CELLBLOCK_HOME.")
        if any(folder.target == str(target) for folder in folders):
            raise InvalidSetting(
                f"Bad setting: mounts puts two folders at {target}. Write one as FOLDER:/data/NAME."
            )
        # A mount would show what `hide` covers, and code could redirect a path that it can write.
        for step in (spelled, *spelled.parents):
            if (resolve(step) or step).is_relative_to(settings.workspace):
                raise Refused(
                    f"mounts names {host}, which is in the workspace. Use read_only for it."
                )
        folders.append(HostFolder(source, str(target), read_only=True))
    return folders

"""The container's policy, in the Docker API's words. compose.yaml says the same."""

from pathlib import Path, PurePosixPath
from typing import Any

from cellblock.errors import InvalidSetting, Refused
from cellblock.settings import Settings
from cellblock.workspace import MOUNT_POINT, Protected, pinned_folders

DATA_ROOTS = ("/data", "/mnt")


def host_config(settings: Settings, host_cpus: int) -> dict[str, Any]:
    return _locked_down(settings.memory, settings.pids) | {
        "NetworkMode": "none",
        "Tmpfs": {"/tmp": f"size={settings.tmp_size},mode=1777,exec"},
        "CapAdd": ["KILL", "SETGID", "SETUID"],  # The supervisor's; its children drop them.
        "NanoCpus": int(min(settings.cpus, host_cpus) * 10**9),
        "Runtime": settings.runtime,
    }


def proxy_config() -> dict[str, Any]:
    return _locked_down(memory=512 << 20, pids=256) | {
        "NetworkMode": "bridge",
        "Tmpfs": {"/tmp": f"size={16 << 20},mode=1777"},
        "ExtraHosts": ["host.docker.internal:host-gateway"],
    }


def _locked_down(memory: int, pids: int) -> dict[str, Any]:
    return {
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges:true"],
        "Init": True,
        "LogConfig": {"Type": "json-file", "Config": {"max-size": "5m", "max-file": "2"}},
        "Memory": memory,
        "MemorySwap": memory,
        "PidsLimit": pids,
        # A core dump would land in the workspace, and delay the news of a crash by seconds.
        "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
    }


def bind(source: Path, target: str, *, read_only: bool = False) -> dict[str, Any]:
    return {"Type": "bind", "Source": str(source), "Target": target, "ReadOnly": read_only}


def workspace_mounts(root: Path, protected: list[Protected], blanks: Path) -> list[dict[str, Any]]:
    """`blanks` is a folder of ours, for the empty file and folder that hide things."""
    (blanks / "folder").mkdir(parents=True, exist_ok=True)
    (blanks / "file").touch()
    (blanks / "folder").chmod(0o555)
    (blanks / "file").chmod(0o444)
    mounts = {path: bind(root / path, _inside(path)) for path in (".", *pinned_folders(protected))}
    for path, hidden, is_dir in protected:
        source = blanks / ("folder" if is_dir else "file") if hidden else root / path
        mounts[path] = bind(source, _inside(path), read_only=True)
    return list(mounts.values())


def data_mounts(settings: Settings) -> list[dict[str, Any]]:
    """Each of `mounts` is `HOST_FOLDER`, seen as /data/NAME, or `HOST_FOLDER:TARGET`."""
    mounts: list[dict[str, Any]] = []
    for entry in settings.mounts:
        host, _, place = entry.partition(":")
        source = Path(host).expanduser().resolve()
        target = PurePosixPath(place or f"/data/{source.name}")
        if not source.is_dir():
            raise InvalidSetting(f"Bad setting: mounts names {source}, which is not a folder.")
        if ".." in target.parts or not any(map(target.is_relative_to, DATA_ROOTS)):
            raise InvalidSetting(
                f"Bad setting: mounts may go under /data or /mnt, not at {target}."
            )
        for private in (settings.home, Path.home(), settings.workspace):
            if private.is_relative_to(source):
                raise Refused(f"mounts names {source}, which would expose all of {private}.")
        if source.is_relative_to(settings.home):
            raise Refused(f"mounts names {source}, which is in CELLBLOCK_HOME.")
        if any(mount["Target"] == str(target) for mount in mounts):
            raise InvalidSetting(
                f"Bad setting: mounts puts two folders at {target}. Write one as FOLDER:/data/NAME."
            )
        # Code could swap a folder in the workspace for a symlink to anywhere on the host.
        spelled = Path(host).expanduser().absolute()
        if any(above.resolve().is_relative_to(settings.workspace) for above in spelled.parents):
            raise Refused(f"mounts names {host}, which is in the workspace. Use read_only for it.")
        mounts.append(bind(source, str(target), read_only=True))
    return mounts


def _inside(path: str) -> str:
    return str(PurePosixPath(MOUNT_POINT, path))

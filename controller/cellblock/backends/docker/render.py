"""A `ContainerSpec` in the Docker API's words."""

from pathlib import Path
from typing import Any

from cellblock.backends.spec import ContainerSpec, HostFolder, Scratch

LOG_OPTIONS = {"max-size": "5m", "max-file": "2"}
NO_NEW_PRIVILEGES = "no-new-privileges:true"
HOST_ALIAS = "host.docker.internal:host-gateway"


def host_config(spec: ContainerSpec, host_cpus: int) -> dict[str, Any]:
    """All but the mounts, since only the caller knows what each volume is called."""
    config = {
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "CapAdd": list(spec.capabilities),
        "SecurityOpt": [NO_NEW_PRIVILEGES],
        "Init": True,
        "LogConfig": {"Type": "json-file", "Config": LOG_OPTIONS},
        "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
        "Tmpfs": {scratch.target: tmpfs_options(scratch) for scratch in spec.scratch},
        "Memory": spec.memory,
        "MemorySwap": spec.memory,
        "PidsLimit": spec.pids,
        "Runtime": spec.runtime,
        "NetworkMode": "none",
    }
    if spec.cpus:  # Docker refuses more than there are.
        config["NanoCpus"] = int(min(spec.cpus, host_cpus) * 10**9)
    if spec.has_network:
        config |= {"NetworkMode": "bridge", "ExtraHosts": [HOST_ALIAS]}
    return config


def tmpfs_options(scratch: Scratch) -> str:
    options = f"size={scratch.size},mode={scratch.mode:o}"
    return f"{options},exec" if scratch.runs_programs else options


def bind(source: Path, target: str, *, read_only: bool = False) -> dict[str, Any]:
    return {"Type": "bind", "Source": str(source), "Target": target, "ReadOnly": read_only}


def bind_folder(folder: HostFolder) -> dict[str, Any]:
    return bind(folder.source, folder.target, read_only=folder.read_only)

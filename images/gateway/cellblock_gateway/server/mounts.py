"""The mounts that protect the workspace, as the container sees them."""

import os
import re
from pathlib import Path


def current() -> dict[str, str]:
    """Each mount in the workspace: `writable`, `read_only`, or `hidden` behind something else."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").split("\n")[:-1]:
        source, point, options = (
            re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
            for field in line.split(" ")[3:6]
        )
        if point == "/workspace" or point.startswith("/workspace/"):
            path = os.path.relpath(point, "/workspace")
            is_itself = path == "." or source.endswith(f"/{path}")
            access = "read_only" if options.startswith("ro") else "writable"
            mounts[path] = access if is_itself else "hidden"
    return mounts


_AT_THE_START = current()


def lost() -> list[str]:
    """Linux drops a mount when the host deletes or replaces the file under it."""
    return sorted(_AT_THE_START.keys() - current().keys())

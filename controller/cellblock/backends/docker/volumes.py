"""The volumes that outlast a gateway: its copy of the workspace, and what code installed."""

import logging
import time
from pathlib import Path
from typing import Any

from cellblock.backends.spec import Volume

logger = logging.getLogger(__name__)

UNUSED_SECONDS = 7 * 24 * 3600
ORPHANED_SECONDS = 3600  # For a workspace that is no longer there, such as a test's.


def mount(volume: Volume, folder: Path, workspace: Path) -> dict[str, Any]:
    """For the gateway whose records are in `folder`. Docker makes the volume if it is missing."""
    labels = {
        "cellblock.volume": volume.name,
        "cellblock.workspace": str(workspace),
        "cellblock.home": str(folder.parents[1]),
        "cellblock.key": folder.name,
    }
    return {
        "Type": "volume",
        "Source": f"cellblock-{volume.name}-{folder.name}",
        "Target": volume.target,
        "VolumeOptions": {"Labels": labels},
    }


def remove_unused(api: Any, home: Path) -> None:
    """Remove those of `home`'s volumes that no container has used for long."""
    from docker.errors import APIError

    found = api.volumes(filters={"label": f"cellblock.home={home}", "dangling": True})
    for volume in found["Volumes"] or ():
        if _can_go(volume["Labels"], home):
            try:
                api.remove_volume(volume["Name"])
            except APIError as error:  # A gateway has just started on it.
                logger.debug("kept the volume %s: %s", volume["Name"], error.explanation)


def _can_go(labels: dict[str, str], home: Path) -> bool:
    folder = home / "gateways" / labels["cellblock.key"]
    if labels["cellblock.volume"] == "workspace" and not (folder / "synced").exists():
        return False  # It may hold a change that has not reached the host.
    try:
        unused = time.time() - folder.stat().st_mtime  # Each start and stop writes in the folder.
    except FileNotFoundError:
        return True
    if Path(labels["cellblock.workspace"]).is_dir():
        return unused > UNUSED_SECONDS
    return unused > ORPHANED_SECONDS

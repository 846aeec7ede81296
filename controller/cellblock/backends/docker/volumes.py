"""The volumes that outlast a gateway: the copy of the workspace, packages, and jobs' output.

Each has a folder of records under the home. The volume is named after it, and its time says when
the volume was last used.
"""

import hashlib
import logging
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cellblock.backends.spec import Volume
from cellblock.settings import Settings
from cellblock.storage import private_folder

logger = logging.getLogger(__name__)

LIST_SETTINGS = {"hide", "read_only", "review", "direct"}
UNUSED_SECONDS = 7 * 24 * 3600
ORPHANED_SECONDS = 3600  # For a workspace that is no longer there, such as a test's.


def workspace_records(settings: Settings) -> Path:
    """Gateways share a copy of the workspace if they agree on what crosses."""
    lists = settings.model_dump(include=LIST_SETTINGS)
    name = hashlib.sha256(ascii((settings.home, settings.workspace, lists)).encode()).hexdigest()
    return private_folder(private_folder(settings.home / "volumes") / name[:16])


def mount(volume: Volume, records: Path, settings: Settings) -> dict[str, Any]:
    """Docker makes the volume if it is missing."""
    records.touch()
    labels = {
        "cellblock.volume": volume.name,
        "cellblock.workspace": str(settings.workspace),
        "cellblock.home": str(settings.home),
        "cellblock.records": str(records),
    }
    return {
        "Type": "volume",
        "Source": f"cellblock-{volume.name}-{records.name}",
        "Target": volume.target,
        "VolumeOptions": {"Labels": labels},
    }


def remove_unused(api: Any, home: Path, *, wanted: Collection[Path | None]) -> None:
    """Remove those of `home`'s volumes that have long had no container, but for the `wanted`."""
    from docker.errors import APIError

    filters = {"label": [f"cellblock.home={home}", "cellblock.records"], "dangling": True}
    for volume in api.volumes(filters=filters)["Volumes"] or ():
        labels = volume["Labels"]
        records = Path(labels["cellblock.records"])
        is_copy = labels["cellblock.volume"] == "workspace"
        if records in wanted or (is_copy and _may_hold_changes(records)):
            continue
        if not _is_long_unused(records, Path(labels["cellblock.workspace"])):
            continue
        try:
            api.remove_volume(volume["Name"])
        except APIError as error:  # A gateway has just started on it.
            logger.debug("kept the volume %s: %s", volume["Name"], error.explanation)
            continue
        if is_copy:
            shutil.rmtree(records, ignore_errors=True)


def _may_hold_changes(records: Path) -> bool:
    """Whether code may have written something that has not reached the host."""
    return not records.is_dir() or (records / "uncrossed").exists()


def _is_long_unused(records: Path, workspace: Path) -> bool:
    try:
        unused = time.time() - records.stat().st_mtime
    except FileNotFoundError:
        return True
    return unused > (UNUSED_SECONDS if workspace.is_dir() else ORPHANED_SECONDS)

"""The settings that the appliance's controller works out for itself, as any command starts."""

import glob
import json
import os
import re
from pathlib import Path

from cellblock.backends.compose import LANDMARK, SCRIPTED_SETTINGS
from cellblock.errors import Refused
from cellblock.settings import Settings
from cellblock.workspace import MOUNT_POINT
from cellblock.workspace.defaults import OWN_FILES
from cellblock.workspace.workspace import check_root


def derived() -> dict[str, str]:
    """Variables to add to Compose's. Raises `Refused` if the appliance is not safe to use."""
    settings = Settings.load()
    refuse_generated_override()
    _refuse_settings_without_effect(settings)
    device, workspace = _source_of(str(MOUNT_POINT))
    spellings = [workspace]
    if (given := on_the_host(os.environ["HOST_WORKSPACE"])).is_absolute():
        check_root(given, *homes_on_the_host())
        spellings.append(given)
    lists = {
        name: [_relative(entry, spellings) for entry in getattr(settings, name)]
        for name in ("hide", "read_only", "review", "direct")
    }
    landmarks_device, landmark = _source_of(LANDMARK)
    if landmarks_device == device:
        lists["read_only"][:0] = own_files(landmark.parent, workspace)
    lists["server_hosts"] = ["controller", *settings.server_hosts]
    return {f"CELLBLOCK_{name.upper()}": json.dumps(value) for name, value in lists.items()}


def on_the_host(path: str) -> Path:
    """With `~` as the host's user means it."""
    if path == "~" or path.startswith("~/"):
        return Path(os.environ["HOST_HOME"] + path[1:])
    return Path(path)


def homes_on_the_host() -> tuple[Path, Path]:
    """Where the host's own cellblock keeps its tokens, and the user's home folder."""
    cellblock_home = os.environ["HOST_CELLBLOCK_HOME"] or "~/.cellblock"
    return on_the_host(cellblock_home), on_the_host("~")


def own_files(checkout: Path, workspace: Path) -> list[str]:
    """Globs for what the next start runs or builds from, if the workspace holds that."""
    paths = [checkout / name for name in OWN_FILES]
    if any(map(workspace.is_relative_to, paths)):
        raise Refused("The workspace is part of cellblock itself. Choose another folder.")
    inside = (path.relative_to(workspace) for path in paths if path.is_relative_to(workspace))
    return [f"./{glob.escape(str(path))}" for path in inside]


def refuse_generated_override() -> None:
    if "MADE_FOR" in os.environ:
        raise Refused(
            "compose.override.yaml, which an earlier scripts/up made, would give code the host's "
            "folder itself. Delete that file, and start again."
        )


def _refuse_settings_without_effect(settings: Settings) -> None:
    if os.environ.get("HAS_ADDITIONS"):
        return
    for name in SCRIPTED_SETTINGS:
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise Refused(
                f"Compose cannot apply CELLBLOCK_{name.upper()} alone. Start with scripts/up."
            )


def _relative(entry: str, spellings: list[Path]) -> str:
    """A list may name a path as the host does, and here the workspace is somewhere else."""
    roots = "|".join(re.escape(str(path)) for path in spellings if path != path.parent)
    return re.sub(rf"^(!?)(?:{roots})(?=/|$)", r"\1.", entry) if roots else entry


def _source_of(mount_point: str) -> tuple[str, Path]:
    """The device that a bind mount is from, and the path on it, in which no link is left."""
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        device, source, point = line.split(" ")[2:5]
        if point == mount_point:
            path = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), source)
            return device, Path(path.removesuffix("//deleted"))
    raise Refused(f"Nothing is mounted at {mount_point}. Start this image from compose.yaml.")

"""The mounts that protect a workspace that is bind-mounted."""

from pathlib import Path, PurePosixPath
from typing import Any

from cellblock.backends.docker.render import bind
from cellblock.workspace import MOUNT_POINT, Protected, pinned_folders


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


def _inside(path: str) -> str:
    return str(PurePosixPath(MOUNT_POINT, path))

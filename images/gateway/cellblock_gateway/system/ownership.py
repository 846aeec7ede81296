"""Which user code runs as, and giving that user the sandbox's volumes."""

import json
import os
import re
import stat
import sys
from pathlib import Path

CODE_USER = (1000, 1000)
WORKSPACE = Path("/workspace")
PACKAGES = Path("/packages")


def prepare() -> tuple[int, int]:
    """Returns code's uid and gid: fixed ones, unless code must write in a folder of the host's."""
    direct = [WORKSPACE / path for path in json.loads(os.getenv("CELLBLOCK_DIRECT_FOLDERS", "[]"))]
    mounts = _mounts()
    # Known by its source, and never assumed: the owners of a host's files must not change.
    volumes = [
        folder
        for folder in (WORKSPACE, PACKAGES)
        if folder not in direct and re.search("/volumes/[^/]+/_data$", mounts.get(folder, ""))
    ]
    user = CODE_USER
    if direct or WORKSPACE not in volumes:
        status = (direct[0] if direct else WORKSPACE).stat()
        user = status.st_uid, status.st_gid
    for volume in volumes:
        if volume.stat().st_uid != user[0]:
            _hand_over(volume, user, skip={*mounts, *direct})
    for folder in direct:
        _check_in_place(folder, user)
        if WORKSPACE in volumes:  # The engine makes the folders above a mount, as root.
            for above in folder.parents[:-2]:
                if above not in mounts:
                    os.lchown(above, *user)
    return user


def _mounts() -> dict[Path, str]:
    """Each mount point, with the path of its source within that source's file system."""
    mounts = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        source, point = (
            re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
            for field in line.split(" ")[3:5]
        )
        mounts[Path(point)] = source
    return mounts


def _hand_over(top: Path, user: tuple[int, int], skip: set[Path]) -> None:
    """The top changes hands last, so that the next start finishes a job that was cut short."""
    folders = [top]
    for folder in folders:
        os.lchown(folder, 0, 0)  # Without CAP_DAC_READ_SEARCH, root can list only what it owns.
        if not os.access(folder, os.R_OK | os.X_OK):
            continue
        for path in set(folder.iterdir()) - skip:
            if stat.S_ISDIR(path.lstat().st_mode):
                folders.append(path)
            else:
                os.lchown(path, *user)
    for folder in reversed(folders):
        os.lchown(folder, *user)


def _check_in_place(folder: Path, user: tuple[int, int]) -> None:
    """The engine follows a link that code left above a mount, and mounts the folder elsewhere."""
    for above in reversed(folder.parents):
        if above.is_symlink():
            os.seteuid(user[0])
            above.unlink()
            sys.exit(f"{above} was a link, in the way of a `direct` folder. Try again.")

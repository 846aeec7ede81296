"""The folder that holds the gateway's socket. Each side guards it with a 0700 parent."""

import hashlib
from pathlib import Path

from cellblock.storage import replace_file

SOCKET = "gateway.sock"


def shared_folder(path: Path) -> Path:
    """A folder that the container's users, whose uids are not ours, can write."""
    path.mkdir(exist_ok=True)
    path.chmod(0o777)
    return path


def admit(door: Path, token: str) -> None:
    """Make the gateway accept `token`, of which it is shown only a digest."""
    replace_file(door / "token.sha256", hashlib.sha256(token.encode()).hexdigest().encode(), 0o644)

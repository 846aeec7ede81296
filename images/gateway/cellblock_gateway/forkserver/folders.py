"""Which folders a session shares and which are its own.

Forks share their origin's own folders, since their variables name files there.
"""

import os
import shutil
import tempfile
from contextlib import suppress

from cellblock_gateway.system import linux

HOME = "/home/user"
PRIVATE_ROOTS = ("/private", "/outbox")


def furnish_home(home: str) -> None:
    """Give it the list of fonts, which matplotlib would otherwise take seconds to make."""
    shutil.copytree("/opt/cellblock/matplotlib", f"{home}/.cache/matplotlib")


def move_in(scratch_id: str) -> None:
    """Make the folders, and shut this process out of those of other sessions."""
    own = [f"{root}/{scratch_id}" for root in PRIVATE_ROOTS]
    os.environ.update(HOME=HOME, TMPDIR=own[0])
    # Left to look for itself, tempfile takes a full tmpfs for none, and moves on to a shared one.
    tempfile.tempdir = own[0]
    for folder in own:
        os.makedirs(folder, exist_ok=True)
    with os.scandir("/") as entries:
        shared = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    withheld = {path: 0 for path in shared + own if path not in PRIVATE_ROOTS}
    # The right to list / holds below it too. Modes keep /dev/shm and the private roots unlisted.
    linux.landlock(withheld | {"/": ~linux.LANDLOCK_READ_DIR})


def remove(scratch_id: str) -> None:
    for root in PRIVATE_ROOTS:
        remove_tree(f"{root}/{scratch_id}")


def remove_tree(top: str) -> None:
    """Remove a file, a link or a folder, as far as that can be done."""
    if os.path.islink(top) or not os.path.isdir(top):
        with suppress(OSError):
            os.unlink(top)
        return
    with suppress(OSError):
        os.chmod(top, 0o700)
        for parent, names, _ in os.walk(top):
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)  # Code may have left it read-only.
    shutil.rmtree(top, ignore_errors=True)

"""A session's own folders. Forks share their origin's, since their variables name files there."""

import os
import shutil
import tempfile
from contextlib import suppress

from cellblock_gateway.system import linux

PRIVATE_ROOTS = ("/tmp", "/outbox")


def move_in(family: str) -> None:
    """Make the folders, and shut this process out of those of other sessions."""
    own = [f"{root}/{family}" for root in PRIVATE_ROOTS]
    os.environ.update(HOME=f"{own[0]}/home", TMPDIR=f"{own[0]}/tmp")
    # Left to look for itself, tempfile takes a full tmpfs for none, and no session could start.
    tempfile.tempdir = os.environ["TMPDIR"]
    for folder in (*own, os.environ["HOME"], os.environ["TMPDIR"]):
        os.makedirs(folder, exist_ok=True)
    with os.scandir("/") as entries:
        shared = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    withheld = {path: 0 for path in shared + own if path not in PRIVATE_ROOTS}
    # multiprocessing needs /dev/shm. Its names are random, so unlisted they are out of reach.
    linux.landlock(withheld | {"/dev": linux.LANDLOCK_READ_DIR})


def remove(family: str) -> None:
    for root in PRIVATE_ROOTS:
        top = f"{root}/{family}"
        with suppress(OSError):
            os.chmod(top, 0o700)
            for parent, names, _ in os.walk(top):
                for path in (os.path.join(parent, name) for name in names):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)  # Code may have left it read-only.
        shutil.rmtree(top, ignore_errors=True)


def remove_leftovers() -> None:
    """The outbox is a volume, and so outlives a container that was killed."""
    for family in os.listdir("/outbox"):
        remove(family)

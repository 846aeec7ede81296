"""How cellblock keeps its own small files: private, whole, and under OS locks."""

import asyncio
import fcntl
import hashlib
import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def workspace_folder(parent: Path, workspace: Path) -> Path:
    """One workspace's part of a folder in the home. It is not made."""
    return parent / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


def replace_file(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write `path` so that a reader sees the old content or the new."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        try:
            os.fchmod(draft.fileno(), mode)
            draft.write(data)
            draft.flush()
        except OSError:
            os.unlink(draft.name)
            raise
    os.replace(draft.name, path)


def stored_token(path: Path) -> str:
    """The token in `path`, made on first use. Processes that race all get the same one."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="utf-8-sig") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (token := file.read().strip()):
            token = secrets.token_hex(32)
            os.pwrite(file.fileno(), token.encode(), 0)
        return token


def try_lock(path: Path) -> int | None:
    """Open and lock `path`, or return None if it is held. Closing the descriptor unlocks it."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # Its last holder deleted it between our open and our lock.


def is_locked(path: Path) -> bool:
    if (descriptor := try_lock(path)) is not None:
        os.close(descriptor)
    return descriptor is None


async def wait_for_lock(path: Path) -> int:
    # A blocking flock would need a thread, which could not be cancelled.
    while (descriptor := try_lock(path)) is None:
        await asyncio.sleep(0.01)
    return descriptor


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[None]:
    descriptor = await wait_for_lock(path)
    try:
        yield
    finally:
        os.close(descriptor)

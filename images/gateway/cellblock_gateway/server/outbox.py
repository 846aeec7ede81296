"""Tells a controller when a session's $ARTIFACTS has changed, and hands the files over."""

import asyncio
import hashlib
import os
import secrets
from collections.abc import AsyncGenerator

from cellblock_gateway.commands.requests import SendOutbox, encode
from cellblock_gateway.protocol import MAX_OUTBOX_FILES, OUTBOX, OutboxRequest
from cellblock_gateway.server.link import Link

BLOCK = 1 << 20


def path_of(scratch_id: str, name: str) -> str:
    return f"{OUTBOX}/{scratch_id}/{name}"


def may_hold_files(scratch_id: str) -> bool:
    """Whether any $ARTIFACTS with this scratch id has a file, or a folder that cannot be read."""
    errors: list[OSError] = []
    walk = os.walk(path_of(scratch_id, "."), onerror=errors.append)
    return any(files for _, _, files in walk) or any(
        not isinstance(error, FileNotFoundError) for error in errors
    )


def stamp(top: str) -> str:
    """Empty for an empty folder. One that cannot be read whole has a new stamp each time."""
    seen: list[tuple[str, int, int]] = []
    folders = [top]
    try:
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    seen.append((entry.path, status.st_size, status.st_ctime_ns))
                    if len(seen) > MAX_OUTBOX_FILES:
                        return secrets.token_hex(8)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    except OSError:
        return secrets.token_hex(8) if os.path.lexists(top) else ""
    return hashlib.sha256(ascii(seen).encode()).hexdigest()[:16] if seen else ""


async def read(command_server: Link, folder: str, request: OutboxRequest) -> AsyncGenerator[bytes]:
    """The answer to `request`, which a process with the rights of sandboxed code writes."""
    ours, theirs = os.pipe()
    command_server.send(encode(SendOutbox(folder, request)), [theirs])
    reader = asyncio.StreamReader(BLOCK)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(ours, "rb", 0)
    )
    try:
        while block := await reader.read(BLOCK):
            yield block
    finally:
        transport.close()

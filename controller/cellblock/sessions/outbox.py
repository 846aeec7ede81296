"""Copies what code has put in $ARTIFACTS into the store."""

import asyncio
import mimetypes
import os
from contextlib import closing
from itertools import islice
from pathlib import Path

from cellblock.artifacts.store import Store
from cellblock.models.artifacts import Artifact
from cellblock.sanitiser import sanitise
from cellblock.sessions.records import Record
from cellblock.workspace import regular_files

MAX_FILES = 1000


async def collect(
    root: Path, folder: str, record: Record, store: Store, limit: int
) -> tuple[list[Artifact], list[str]]:
    """The files that are new or have changed, and notices of those that were left behind."""
    try:
        with closing(regular_files(root, folder)) as files:  # type: ignore[type-var]
            if next(files, None) is None:
                return [], []
        return await asyncio.to_thread(_copy, root, folder, record, store, limit)
    except OSError as error:  # The code has run, and its result must not be lost to this.
        return [], [f"$ARTIFACTS could not be read: {error.strerror}."]


def _copy(
    root: Path, folder: str, record: Record, store: Store, room: int
) -> tuple[list[Artifact], list[str]]:
    artifacts, notices, seen = [], [], {}
    with closing(regular_files(root, folder)) as files:  # type: ignore[type-var]
        for path, file in islice(files, MAX_FILES):
            name, status = sanitise(path).replace("\n", " "), os.fstat(file.fileno())
            seen[name] = (status.st_size, status.st_ctime_ns)
            if record.collected.get(name) == seen[name]:
                continue
            try:
                if status.st_size > room:
                    raise OSError(0, "it is past what one call may store (`max_artifact_bytes`)")
                mime = mimetypes.guess_type(name)[0] or "application/octet-stream"
                artifacts.append(store.add(name, mime, file, status.st_size))
                room -= status.st_size
            except OSError as error:
                notices.append(f"$ARTIFACTS/{name[:200]} was not saved: {error.strerror}.")
        if next(files, None):
            notices.insert(
                0, f"$ARTIFACTS holds more than {MAX_FILES} files; the rest were not saved."
            )
    record.collected = seen
    return artifacts, notices[:10]

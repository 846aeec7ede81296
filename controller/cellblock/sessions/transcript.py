"""What a session has run, kept so that it can be exported as a notebook.

A transcript is a file of JSON lines, which docs/notebooks.md describes. Only the process that
holds the session's lock appends to it, one write for each cell. A reader needs no lock: it passes
over a line that is not whole. Keeping a transcript never costs a call its result.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from cellblock.errors import StorageError
from cellblock.kernel.execution import Output, Printed, Raised, Shown
from cellblock.output.cell_outputs import CellOutputs, Displays
from cellblock.storage import private_folder

logger = logging.getLogger(__name__)

FORMAT = 1
MIB = 1 << 20
MAX_CELL_OUTPUT_BYTES = 2 * MIB
MAX_BYTES_WITH_OUTPUTS = 24 * MIB  # Past this only code is kept,
MAX_BYTES = 32 * MIB  # and past this nothing.
MAX_FOLDER_BYTES = 1 << 30
KEPT_SECONDS = 30 * 86400
PRUNE_SECONDS = 3600


class TranscriptCell:
    """Gathers the outputs of a running cell, up to `MAX_CELL_OUTPUT_BYTES`."""

    def __init__(self) -> None:
        self._displays: Displays = {}
        self._outputs = CellOutputs(self._displays)
        self._is_cut = False

    def take(self, output: Output) -> None:
        """Keep an output. The one that passes the limit is cut, and later ones are dropped."""
        if self._is_cut:
            return
        if isinstance(output, Shown) and self._has_no_place(output):
            output = replace(output, kind="display_data")  # As the call's result shows it.
        self._outputs.take(output)
        if (excess := self._outputs.size - MAX_CELL_OUTPUT_BYTES) > 0:
            self._is_cut = True
            if isinstance(last := self._outputs.outputs.pop(), Printed):
                self._outputs.outputs.append(Printed(last.stream, last.text[:-excess]))

    def fields(self, execution_count: int | None, error: Raised | None) -> dict[str, Any]:
        """The outputs' part of the cell's entry. One that was cut still ends with its `error`."""
        if self._is_cut and error:
            self._outputs.outputs.append(Raised(error.name[:200], error.value[:2000], []))
        outputs = self._outputs.stored(execution_count)
        return {"execution_count": execution_count, "outputs": outputs, "cut": self._is_cut}

    def _has_no_place(self, shown: Shown) -> bool:
        """Help text, which Jupyter shows in a pager, or an update to another cell's display."""
        is_update = shown.kind == "update_display_data"
        return shown.kind == "page" or (is_update and shown.display_id not in self._displays)


class Transcript:
    """One session's file. It is made by the first entry."""

    def __init__(self, home: Path, id: str) -> None:
        self._home = home
        self._path = f"{home}/transcripts/{id}.jsonl"

    def append(self, entry: dict[str, Any], *, is_first_call: bool) -> None:
        """Add a cell or a note. A file that starts after the session's first call says so."""
        try:
            descriptor = self._open()
            try:
                size = os.lseek(descriptor, 0, os.SEEK_END)
                written = os.write(descriptor, _lines(entry, size, is_first_call))
            finally:
                os.close(descriptor)
            has_grown = (size + written) // MIB > size // MIB
            if has_grown or size == 0:
                self._prune(at_once=has_grown)
        except (OSError, ValueError) as error:
            logger.warning("A cell is missing from the transcript %s: %s", self._path, error)

    def start_again(self) -> None:
        """Drop every entry, as a reset does. What follows counts as the session's start."""
        self.delete()
        with suppress(OSError), open(self._open(), "wb") as file:
            file.write(_header(from_start=True))

    def entries(self) -> Iterator[dict[str, Any]]:
        """The header, and then the cells and notes. Raises `StorageError` on a newer format."""
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            for line in file:
                try:
                    entry = from_json(line)
                except ValueError:  # It is being written, or its writer was killed.
                    continue
                if entry.get("format", FORMAT) > FORMAT:
                    raise StorageError("A newer cellblock recorded this session. Export with that.")
                yield entry

    def copy_to(self, other: "Transcript") -> None:
        """Give a fork the entries so far. This raises nothing."""
        with suppress(OSError):  # The other's first entry will say that its start is missing.
            os.close(other._open())
            shutil.copyfile(self._path, other._path)

    def delete(self) -> None:
        """Remove the file, if there is one. This raises nothing."""
        with suppress(OSError):
            os.unlink(self._path)

    def _open(self) -> int:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        try:
            return os.open(self._path, flags, 0o600)
        except FileNotFoundError:
            private_folder(self._home / "transcripts")
            return os.open(self._path, flags, 0o600)

    def _prune(self, *, at_once: bool) -> None:
        """Remove old transcripts, and those used longest ago while the folder is too large."""
        stamp, now = self._home / "transcripts/pruned", time.time()
        if not at_once and stamp.exists() and stamp.stat().st_mtime > now - PRUNE_SECONDS:
            return
        stamp.touch()
        files = []
        for path in stamp.parent.glob("*.jsonl"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        total = 0
        for changed, size, path in sorted(files, reverse=True):
            total += size
            if total > MAX_FOLDER_BYTES or changed < now - KEPT_SECONDS:
                path.unlink(missing_ok=True)


def _header(*, from_start: bool) -> bytes:
    return to_json({"format": FORMAT, "from_start": from_start})


def _lines(entry: dict[str, Any], size: int, is_first_call: bool) -> bytes:
    """What to add to a file of `size` bytes. A line break comes first, and ends any half line."""
    if size > MAX_BYTES:
        return b""
    line = to_json(entry) if size < MAX_BYTES_WITH_OUTPUTS else b""
    if not line or size + len(line) > MAX_BYTES_WITH_OUTPUTS:
        line = to_json(entry | {"outputs": [], "cut": True} if entry.get("outputs") else entry)
    header = _header(from_start=is_first_call) if size == 0 else b""
    ending = b'\n{"full":true}' if size + 1 + len(line) > MAX_BYTES else b""
    return header + b"\n" + line + ending

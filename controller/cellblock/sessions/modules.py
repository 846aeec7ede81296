"""Finds the extension modules that a new kernel runs."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import decode_source
from io import FileIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cellblock.errors import CellblockError
from cellblock.models.files import FileRef
from cellblock.workspace import Workspace

MAX_MODULE_BYTES = 1 << 20
PROJECT_FOLDERS = (".xcsh/modules", ".cellblock/modules")


class Module(NamedTuple):
    """One extension module's source, or the `problem` that keeps it from being run."""

    name: str
    source: str
    problem: str | None = None


def find_modules(home: Path, workspace: Workspace, cwd: str) -> list[Module]:
    """Sorted by name. Of two with one name, the project's wins, and then cellblock's own folder."""
    openers: dict[str, Callable[[], BinaryIO]] = {}
    for folder in (Path.home() / ".xcsh/agent/modules", home / "modules"):
        openers |= {name: partial(FileIO, folder / name) for name in _names(folder)}
    refused = []
    for inside in PROJECT_FOLDERS:
        if not os.path.isdir(workspace.root / cwd / inside):
            continue
        try:
            confined = workspace.folder(f"{cwd}/{inside}")
        except CellblockError as error:
            refused.append(Module(inside, "", str(error)))
            continue
        for name in _names(workspace.root / confined):
            openers[name] = partial(
                workspace.open, FileRef.model_construct(path=f"{confined}/{name}")
            )
    return refused + [_read(name, openers[name]) for name in sorted(openers)]


def _names(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(".py") and name[0] != "."]
    except OSError:
        return []


def _read(name: str, opener: Callable[[], BinaryIO]) -> Module:
    try:
        with opener() as file:
            data = file.read(MAX_MODULE_BYTES + 1)
        if len(data) > MAX_MODULE_BYTES:
            return Module(name, "", f"it is larger than {MAX_MODULE_BYTES} bytes")
        return Module(name, decode_source(data))
    except (CellblockError, OSError, SyntaxError, ValueError) as error:
        return Module(name, "", str(error))

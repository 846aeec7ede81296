"""Other ways in which models write a tool's arguments, from their habits with other tools."""

import json
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from cellblock.errors import InvalidRequest

# Each holds for any tool that has the argument, unless the spelling is an argument of that tool.
SPELLINGS = {
    "cells": ("code", "cell", "source", "script", "input"),
    "command": ("cmd", "code", "script", "input"),
    "timeout": ("timeout_seconds", "timeout_s"),
    "cwd": ("workdir", "working_dir", "working_directory"),
    "reset": ("restart",),
    "session": ("session_name", "session_id"),
    "notebook_path": ("path", "file", "file_path", "filename", "notebook"),
    "cell_index": ("index",),
    "content": ("source", "new_source", "code"),
    "id": ("artifact", "artifact_id", "uri", "job", "job_id"),
    "background": ("run_in_background",),
    "input": ("stdin", "text", "data"),
    "search": ("query",),
}
# These say what a call is for, and change nothing about it.
LABELS = ("description", "title")


def respelled(arguments: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The arguments under the `known` names, and in the shapes that the schema gives."""
    meanings = {spelling: name for name in known for spelling in SPELLINGS.get(name, ())}
    given: dict[str, Any] = {}
    for spelling, value in arguments.items():
        # Under strict function calling, a model sends null for what it means to leave out.
        if value is None or (spelling in LABELS and spelling not in known):
            continue
        name = spelling if spelling in known else meanings.get(spelling, spelling)
        if name in given:
            raise InvalidRequest(f"{name} is given twice, under two spellings. Send it once.")
        given[name] = value
    if isinstance(arguments.get("cells"), str):
        given["cells"] = _unquoted(arguments["cells"])
    if "cells" in given:
        given["cells"] = _as_cells(given["cells"])
    if _is_list_of(given.get("command"), str):
        given["command"] = shlex.join(given["command"])
    return given


def _unquoted(cells: str) -> Any:
    """Some models send a list as JSON text. Any other text is code."""
    try:
        parsed = json.loads(cells)
    except (ValueError, RecursionError):
        return cells
    return parsed if _is_list_of(parsed, str | dict) else cells


def _as_cells(cells: Any) -> Any:
    if isinstance(cells, str | dict):
        cells = [cells]
    return [_as_cell(cell) for cell in cells] if isinstance(cells, list) else cells


def _as_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return {"code": cell}
    if isinstance(cell, dict) and "code" not in cell:
        return {"code" if key in ("source", "content") else key: cell[key] for key in cell}
    return cell


def _is_list_of(value: Any, kind: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(v, kind) for v in value)

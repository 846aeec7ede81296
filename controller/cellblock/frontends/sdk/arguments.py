"""What the SDK takes from its caller, on the way into a request."""

import os
from collections.abc import Sequence
from typing import Any

from cellblock.models.calls import Cell

Cells = str | Cell | Sequence[str | Cell]
AnyPath = str | os.PathLike[str]


def as_text(path: AnyPath | None) -> Any:
    """Anything that is no path is left for the request's model to refuse."""
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def as_command(command: str | Sequence[AnyPath]) -> Any:
    """Text for bash, or a program and its arguments."""
    is_argv = isinstance(command, Sequence) and not isinstance(command, str | bytes)
    return [as_text(word) for word in command] if is_argv else command

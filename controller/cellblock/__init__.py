"""A self-hosted sandbox where AI agents run Python."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cellblock.errors import CellblockError
    from cellblock.frontends.sdk.blocking import Job, Sandbox, Session
    from cellblock.frontends.sdk.jobs import AsyncJob
    from cellblock.frontends.sdk.sandbox import AsyncSandbox
    from cellblock.frontends.sdk.session import AsyncSession
    from cellblock.models.calls import Cell, CellState, Chunk, Display, Result
    from cellblock.models.jobs import ExecResult
    from cellblock.models.notices import Notice

__all__ = [
    "AsyncJob",
    "AsyncSandbox",
    "AsyncSession",
    "Cell",
    "CellState",
    "CellblockError",
    "Chunk",
    "Display",
    "ExecResult",
    "Job",
    "Notice",
    "Result",
    "Sandbox",
    "Session",
]

_HOMES = ("errors", "models.calls", "frontends.sdk.sandbox", "frontends.sdk.blocking")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that `cellblock --help` and pytest's start stay quick."""
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f"cellblock.{home}"), name, None):
                return found
        raise AttributeError(f"module 'cellblock' has no attribute {name!r}")

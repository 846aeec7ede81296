"""Where a process keeps its state, which controller it uses, and what it logs."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from cellblock.settings.values import Folder, Group, HttpUrl, Token


class ClientSettings(Group):
    """These belong to one process, and have no bearing on what code can do."""

    home: Folder = Field(Path("~/.cellblock"), validate_default=True)
    url: HttpUrl | None = None
    token: Token | None = Field(None, repr=False)

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    ipc_trace: bool = False
    debug_startup: bool = False

"""The folder that code sees, and what of it is protected."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from cellblock.settings.values import Folder, Group, Listed, Size


class WorkspaceSettings(Group):
    """The lists that decide what crosses, and the bounds on the copy and the history."""

    workspace: Folder = Field(Path(), validate_default=True)
    read_only: Annotated[list[str], Listed] = []
    hide: Annotated[list[str], Listed] = []
    review: Annotated[list[str], Listed] = []
    direct: Annotated[list[str], Listed] = []
    max_workspace_bytes: Size = Field(20 << 30, ge=1 << 20)
    max_workspace_entries: int = Field(500_000, ge=100)
    max_history_bytes: Size = Field(5 << 30, ge=1 << 20)
    history_days: PositiveFloat = 30

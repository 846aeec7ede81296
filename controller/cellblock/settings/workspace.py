"""The folder that code sees, and what of it is protected."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from cellblock.settings.values import Folder, Group, Listed


class WorkspaceSettings(Group):
    workspace: Folder = Field(Path(), validate_default=True)
    read_only: Annotated[list[str], Listed] = []
    hide: Annotated[list[str], Listed] = []

"""Tells a path in the workspace from one that is elsewhere in the sandbox."""

import os

from cellblock.workspace import Workspace
from cellblock.workspace.opener import within


def is_elsewhere(path: str, workspace: Workspace) -> bool:
    """Such a path never means the host's file. One may reach the workspace by a host's symlink."""
    if not path.startswith("/"):
        return False
    return all(within(workspace.root, each) is None for each in (path, os.path.realpath(path)))

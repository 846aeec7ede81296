"""The workspace on the host: a confined opener, the rules, the history, and files on top of them.

Start at `rules` for what crosses, at `history` for what is saved, and at `changes` for undo.
"""

from cellblock.workspace.opener import MOUNT_POINT, regular_files
from cellblock.workspace.workspace import Workspace

__all__ = ["MOUNT_POINT", "Workspace", "regular_files"]

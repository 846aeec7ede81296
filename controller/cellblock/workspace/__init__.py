"""The workspace on the host: a confined opener, the protections, and files on top of both."""

from cellblock.workspace.opener import MOUNT_POINT, regular_files
from cellblock.workspace.protections import Protected, Protections, pinned_folders
from cellblock.workspace.workspace import Workspace

__all__ = [
    "MOUNT_POINT",
    "Protected",
    "Protections",
    "Workspace",
    "pinned_folders",
    "regular_files",
]

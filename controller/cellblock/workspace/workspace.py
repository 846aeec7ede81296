"""The folder that the sandbox sees, as the host reads and writes it."""

import os
import stat
from functools import cached_property
from pathlib import Path

from cellblock.errors import InvalidRequest, InvalidSetting, NotFound, Refused
from cellblock.settings import Settings
from cellblock.workspace.opener import explained, locate, within
from cellblock.workspace.protections import Protections


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.workspace
        self._settings = settings
        _check_root(self.root, settings.home)

    @cached_property
    def protections(self) -> Protections:
        return Protections(self.root, self._settings.read_only, self._settings.hide)

    def folder(self, cwd: str | None) -> str:
        """The folder that `cwd` names, resolved and relative to the root, which is "."."""
        if cwd is None:
            return "."
        with locate(self.root, self._spelled(cwd)) as place, explained(cwd):
            if (status := place.status()) is None:
                raise NotFound(f"cwd {cwd} does not exist in the workspace {self.root}.")
            if not stat.S_ISDIR(status.st_mode):
                raise InvalidRequest(f"cwd {cwd} is not a folder.")
            return place.path

    def _spelled(self, path: str) -> str:
        """A host path may reach the root through a symlink, as /tmp does on macOS."""
        if path.startswith("/") and within(self.root, path) is None:
            for above in reversed((Path(path), *Path(path).parents)):
                with explained(path):
                    if os.path.realpath(above) == str(self.root):
                        return str(self.root / Path(path).relative_to(above))
        return path


def _check_root(root: Path, cellblock_home: Path) -> None:
    if not os.path.isdir(root):
        fault = "is not a folder" if os.path.lexists(root) else "does not exist"
        raise InvalidSetting(f"The workspace {root} {fault}. Set workspace to a project's folder.")
    if root == root.parent:
        fault = "is the whole file system"
    elif _holds(root, Path(os.path.expanduser("~")).resolve()):
        fault = "is your home folder, or holds it"
    elif _holds(root, cellblock_home):
        fault = f"holds cellblock's settings and tokens (CELLBLOCK_HOME is {cellblock_home})"
    elif _holds(cellblock_home, root):
        fault = f"is among cellblock's settings and tokens (CELLBLOCK_HOME is {cellblock_home})"
    else:
        return
    raise Refused(f"The workspace {root} {fault}. Set workspace to a project's own folder.")


def _holds(outer: Path, inner: Path) -> bool:
    # Compared as files, since on macOS one folder has many spellings.
    above = filter(os.path.exists, (inner, *inner.parents))
    return os.path.exists(outer) and any(map(outer.samefile, above))

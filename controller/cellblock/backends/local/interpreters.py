"""Which of the host's Pythons a session gets, and whether it can run a kernel."""

import asyncio
import os
import shutil
import subprocess
from functools import cached_property, partial
from pathlib import Path

from cellblock.backends.backend import PythonUnusable
from cellblock.backends.environment import filtered
from cellblock.settings import Settings

INSTALL = "python -m pip install jupyter_kernel_gateway ipykernel"


class Interpreters:
    """Looks for a Python from a session's cwd, so that a folder can have its own virtualenv."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def gateways(self) -> Path | None:
        """The gateway's own, which is that of a session at the top of the workspace."""
        return self.of(".")

    def of(self, cwd: str) -> Path | None:
        """The first that exists, in the order that docs/backends.md gives."""
        root, home = self._settings.workspace, self._settings.home
        active = [Path(venv).absolute()] if (venv := os.environ.get("VIRTUAL_ENV")) else []
        near = [folder / name for folder in (root / cwd, root) for name in (".venv", "venv")]
        managed = [folder / "python-env" for folder in (home, Path.home() / ".xcsh")]
        in_venvs = [str(venv / "bin/python") for venv in (*active, *near, *managed)]
        found = filter(None, map(shutil.which, (*in_venvs, "python", "python3")))
        return next((Path(path).absolute() for path in found), None)

    def environment(self, cwd: str) -> dict[str, str]:
        """The host's variables that may pass, with the virtualenv for `cwd` activated."""
        allowed = filtered(os.environ, self._settings.pass_env, on_the_host=True)
        return activated(self.of(cwd), allowed)

    def require_one(self) -> Path:
        """The gateway's. Raises `PythonUnusable`."""
        if not self.gateways:
            raise PythonUnusable(
                f"No Python was found for the local backend. Install one, then: {INSTALL}"
            )
        return self.gateways

    async def require_imports(self, interpreter: Path, modules: str, folder: Path) -> None:
        """Try them in `folder`, where no code has written. Raises `PythonUnusable`."""
        if self._settings.skip_check:
            return
        check = partial(
            subprocess.run,
            [str(interpreter), "-c", f"import {modules}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=folder,
            env=self.environment("."),
        )
        if (await asyncio.to_thread(check)).returncode:
            raise PythonUnusable(f"{interpreter} cannot import {modules}. Run: {INSTALL}")


def activated(interpreter: Path | None, environment: dict[str, str]) -> dict[str, str]:
    """With the interpreter's virtualenv first on PATH, if it has one."""
    if not interpreter or not (venv := interpreter.parents[1]).joinpath("pyvenv.cfg").exists():
        return environment
    path = f"{interpreter.parent}{os.pathsep}{environment.get('PATH', os.defpath)}"
    return environment | {"VIRTUAL_ENV": str(venv), "PATH": path}

"""The `local` backend: a stock Kernel Gateway as a process on the host. It is no sandbox."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from cellblock.backends.backend import PythonUnusable
from cellblock.backends.coordinator import Record, SharedBackend
from cellblock.backends.environment import filtered
from cellblock.errors import GatewayError, NotFound
from cellblock.log import phase
from cellblock.storage import is_locked, private_folder, try_lock

INSTALL = "python -m pip install jupyter_kernel_gateway ipykernel"
STOP_SECONDS = 8


class LocalBackend(SharedBackend):
    def policy(self) -> object:
        return self.interpreter

    @cached_property
    def interpreter(self) -> Path | None:
        """The gateway's own, which is that of a session at the top of the workspace."""
        return self._interpreter_for(".")

    def environment(self, cwd: str = ".") -> dict[str, str]:
        allowed = filtered(os.environ, self.settings.pass_env, on_the_host=True)
        return _activated(self._interpreter_for(cwd), allowed)

    async def preflight(self) -> None:
        if not self.interpreter:
            raise PythonUnusable(
                f"No Python was found for the local backend. Install one, then: {INSTALL}"
            )
        if not await self.health():
            await self._require_imports(self.interpreter, "kernel_gateway, ipykernel")

    async def kernel_name(self, cwd: str) -> str | None:
        interpreter = self._interpreter_for(cwd)
        if not interpreter or interpreter == self.interpreter:
            return None
        await self._require_imports(interpreter, "ipykernel")
        return bytes(interpreter).hex()  # A spec's name is folded to lower case.

    async def logs(self) -> str:
        try:
            return "".join(self._log.read_text(errors="replace").splitlines(keepends=True)[-500:])
        except FileNotFoundError:
            raise NotFound("No gateway has run for this workspace.") from None

    async def _launch(self, record: Record) -> None:
        if not self.interpreter:
            await self.preflight()
        private_folder(self.folder / "outbox")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # The process inherits this lock, which tells it from another that has been given its pid.
        if (life := try_lock(self._life)) is None:
            raise GatewayError(f"An earlier gateway still holds {self._life}. End that process.")
        script = Path(__file__).with_name("process.py").read_text("utf-8")
        timeouts = (self.settings.gateway_idle_timeout, self.settings.idle_timeout)
        # Other processes' kernels inherit this, so it leaves out what is one caller's own.
        allowed = filtered(os.environ, on_the_host=True)
        inherited = {name: allowed[name] for name in allowed if not name.startswith("PI_")}
        with open(life, "w") as pid_file, self._log.open("wb") as log:
            process = subprocess.Popen(
                [str(self.interpreter), "-c", script, str(port), *map(str, timeouts)],
                cwd=self.folder,
                env=_activated(self.interpreter, inherited) | {"KG_AUTH_TOKEN": record.token},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[life],
                start_new_session=True,
            )
            pid_file.write(f"{process.pid:<10}")
        threading.Thread(target=process.wait, daemon=True).start()  # It must not be left a zombie.
        record.url, record.handle = f"http://127.0.0.1:{port}", str(process.pid)
        with phase("preflight"):  # It is about as slow as the start, so the two overlap.
            await self.preflight()

    async def _last_words(self, record: Record) -> str | None:
        return None if is_locked(self._life) else (await self.logs())[-2000:]

    async def _remove(self, record: Record | None) -> bool:
        was_alive = is_locked(self._life)
        for number in (signal.SIGTERM, signal.SIGKILL):
            if is_locked(self._life):
                with suppress(ProcessLookupError, ValueError):
                    os.kill(int(self._life.read_text()), number)
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS):
                    while is_locked(self._life):
                        await asyncio.sleep(0.02)
        return was_alive

    @property
    def _log(self) -> Path:
        return self.folder / "gateway.log"

    @property
    def _life(self) -> Path:
        return self.folder / "gateway.pid"

    def _interpreter_for(self, cwd: str) -> Path | None:
        root = self.workspace.root
        active = [Path(venv).absolute()] if (venv := os.environ.get("VIRTUAL_ENV")) else []
        near = [folder / name for folder in (root / cwd, root) for name in (".venv", "venv")]
        managed = [folder / "python-env" for folder in (self.settings.home, Path.home() / ".xcsh")]
        in_venvs = [str(venv / "bin/python") for venv in (*active, *near, *managed)]
        found = filter(None, map(shutil.which, (*in_venvs, "python", "python3")))
        return next((Path(path).absolute() for path in found), None)

    async def _require_imports(self, interpreter: Path, modules: str) -> None:
        if self.settings.skip_check:
            return
        check = partial(
            subprocess.run,
            [str(interpreter), "-c", f"import {modules}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=self.folder,
            env=self.environment(),
        )
        if (await asyncio.to_thread(check)).returncode:
            raise PythonUnusable(f"{interpreter} cannot import {modules}. Run: {INSTALL}")


def _activated(interpreter: Path | None, environment: dict[str, str]) -> dict[str, str]:
    if not interpreter or not (venv := interpreter.parents[1]).joinpath("pyvenv.cfg").exists():
        return environment
    path = f"{interpreter.parent}{os.pathsep}{environment.get('PATH', os.defpath)}"
    return environment | {"VIRTUAL_ENV": str(venv), "PATH": path}

"""The `local` backend: a stock Kernel Gateway as a process on the host. It is no sandbox."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cellblock.errors import GatewayError, NotFound
from cellblock.gateway.backend import PythonUnusable
from cellblock.gateway.coordinator import Record, SharedBackend
from cellblock.gateway.environment import filtered
from cellblock.storage import private_folder, try_lock

INSTALL = "python -m pip install jupyter_kernel_gateway ipykernel"
STOP_SECONDS = 8


class LocalBackend(SharedBackend):
    def policy(self) -> object:
        return self.interpreter

    @cached_property
    def interpreter(self) -> Path | None:
        root = self.workspace.root
        active = [Path(venv)] if (venv := os.environ.get("VIRTUAL_ENV")) else []
        managed = [folder / "python-env" for folder in (self.settings.home, Path.home() / ".xcsh")]
        in_venvs = [
            venv / "bin/python" for venv in (*active, root / ".venv", root / "venv", *managed)
        ]
        found = filter(None, map(shutil.which, (*map(str, in_venvs), "python", "python3")))
        return next(map(Path, found), None)

    def environment(self) -> dict[str, str]:
        return self._with_venv(filtered(os.environ, self.settings.pass_env, on_the_host=True))

    async def preflight(self) -> None:
        if not self.interpreter:
            raise PythonUnusable(
                f"No Python was found for the local backend. Install one, then: {INSTALL}"
            )
        if self.settings.skip_check or await self.health():
            return
        command = [str(self.interpreter), "-c", "import kernel_gateway, ipykernel"]
        checked = await asyncio.to_thread(
            subprocess.run, command, capture_output=True, cwd=self.folder, env=self.environment()
        )
        if checked.returncode:
            raise PythonUnusable(
                f"{self.interpreter} cannot import kernel_gateway and ipykernel. Run: {INSTALL}"
            )

    async def logs(self) -> str:
        try:
            return "".join(self._log.read_text(errors="replace").splitlines(keepends=True)[-500:])
        except FileNotFoundError:
            raise NotFound("No gateway has run for this workspace.") from None

    async def _launch(self, record: Record) -> None:
        with self.trace.phase("preflight"):
            await self.preflight()
        private_folder(self.folder / "outbox")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # The process inherits this lock, which tells it from another that has been given its pid.
        if (life := try_lock(self._life)) is None:
            raise GatewayError(f"An earlier gateway still holds {self._life}. End that process.")
        script = Path(__file__).with_name("local_process.py").read_text("utf-8")
        timeouts = (self.settings.gateway_idle_timeout, self.settings.idle_timeout)
        with open(life, "w") as pid_file, self._log.open("wb") as log:
            process = subprocess.Popen(
                [str(self.interpreter), "-c", script, str(port), *map(str, timeouts)],
                cwd=self.folder,
                env=self._with_venv(filtered(os.environ, on_the_host=True))
                | {"KG_AUTH_TOKEN": record.token},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[life],
                start_new_session=True,
            )
            pid_file.write(f"{process.pid:<10}")
        threading.Thread(target=process.wait, daemon=True).start()  # It must not be left a zombie.
        record.url, record.handle = f"http://127.0.0.1:{port}", str(process.pid)

    async def _last_words(self, record: Record) -> str | None:
        return None if self._is_alive() else (await self.logs())[-2000:]

    async def _remove(self, record: Record | None) -> bool:
        was_alive = self._is_alive()
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._is_alive():
                with suppress(ProcessLookupError, ValueError):
                    os.kill(int(self._life.read_text()), number)
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS):
                    while self._is_alive():
                        await asyncio.sleep(0.02)
        return was_alive

    @property
    def _log(self) -> Path:
        return self.folder / "gateway.log"

    @property
    def _life(self) -> Path:
        return self.folder / "gateway.pid"

    def _is_alive(self) -> bool:
        if (descriptor := try_lock(self._life)) is not None:
            os.close(descriptor)
        return descriptor is None

    def _with_venv(self, environment: dict[str, str]) -> dict[str, str]:
        if self.interpreter and (self.interpreter.parents[1] / "pyvenv.cfg").exists():
            environment["VIRTUAL_ENV"] = str(self.interpreter.parents[1])
            environment["PATH"] = (
                f"{self.interpreter.parent}{os.pathsep}{environment.get('PATH', os.defpath)}"
            )
        return environment

"""The `local` backend's gateway: a stock Kernel Gateway, as a process on the host."""

import asyncio
import os
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from typing_extensions import override

from cellblock import log
from cellblock.backends.environment import filtered
from cellblock.backends.local.interpreters import Interpreters, activated
from cellblock.backends.provisioner import GatewayRecord, Provisioner, State
from cellblock.errors import GatewayError, NotFound
from cellblock.storage import is_locked, private_folder, try_lock

STOP_SECONDS = 8


class LocalProvisioner(Provisioner):
    """The process inherits a lock on its pid file, which tells it from another with its pid."""

    is_contained = False

    @cached_property
    def interpreters(self) -> Interpreters:
        """The host's Pythons, one of which runs the gateway itself."""
        return Interpreters(self.settings)

    @override
    def policy(self) -> object:
        return self.interpreters.gateways

    async def check_imports(self) -> None:
        """Raises `PythonUnusable`."""
        python = self.interpreters.require_one()
        await self.interpreters.require_imports(python, "kernel_gateway, ipykernel", self.folder)

    @override
    async def start(self, record: GatewayRecord) -> None:
        python = self.interpreters.require_one()
        private_folder(self.folder / "outbox")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if (lock := try_lock(self._pid_file)) is None:
            raise GatewayError(
                f"An earlier gateway still holds {self._pid_file}. End that process."
            )
        script = Path(__file__).with_name("process.py").read_text("utf-8")
        timeouts = (self.settings.gateway_idle_timeout, self.settings.idle_timeout)
        # Other processes' kernels inherit this, so it leaves out what is one caller's own.
        allowed = filtered(os.environ, on_the_host=True)
        inherited = {name: allowed[name] for name in allowed if not name.startswith("PI_")}
        with open(lock, "w") as pid_file, self._log_file.open("wb") as log_file:
            process = subprocess.Popen(
                [str(python), "-c", script, str(port), *map(str, timeouts)],
                cwd=self.folder,
                env=activated(python, inherited) | {"KG_AUTH_TOKEN": record.token},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[lock],
                start_new_session=True,
            )
            pid_file.write(f"{process.pid:<10}")
        threading.Thread(target=process.wait, daemon=True).start()  # It must not be left a zombie.
        record.url, record.handle = f"http://127.0.0.1:{port}", str(process.pid)
        with log.phase("preflight"):  # It is about as slow as the start, so the two overlap.
            await self.check_imports()

    @override
    async def state(self, record: GatewayRecord) -> State:
        return State.RUNNING if is_locked(self._pid_file) else State.ENDED

    @override
    async def logs(self, record: GatewayRecord | None) -> str:
        try:
            lines = self._log_file.read_text(errors="replace").splitlines(keepends=True)
        except FileNotFoundError:
            raise NotFound("No gateway has run for this workspace.") from None
        return "".join(lines[-500:])

    @override
    async def remove(self) -> bool:
        was_alive = is_locked(self._pid_file)
        for number in (signal.SIGTERM, signal.SIGKILL):
            if is_locked(self._pid_file):
                with suppress(ProcessLookupError, ValueError):
                    os.kill(int(self._pid_file.read_text()), number)
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS):
                    while is_locked(self._pid_file):
                        await asyncio.sleep(0.02)
        return was_alive

    @property
    def _log_file(self) -> Path:
        return self.folder / "gateway.log"

    @property
    def _pid_file(self) -> Path:
        return self.folder / "gateway.pid"

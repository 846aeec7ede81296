"""The `local` backend's gateway: the stock one, with an idle exit. It runs on the user's Python."""

import os
import subprocess
import sys
import time
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_server.services.kernels.connection.channels import ZMQChannelsWebsocketConnection
from kernel_gateway.gatewayapp import KernelGatewayApp
from tornado.ioloop import PeriodicCallback

# Kills the process groups on the last line of its input, which ends when the gateway does. A kernel
# watches its parent too, but from a thread, and that never runs while a cell holds the GIL.
REAPER = 'while read -r line; do last=$line; done; for group in $last; do kill -9 "-$group"; done'


class Interpreters(KernelSpecManager):
    """A kernel's name is `python3` for this interpreter, or the path of another in hex."""

    def find_kernel_specs(self) -> dict[str, str]:
        """Only the default is listed. Any other is made up from its name when it is asked for."""
        return {"python3": ""}

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        """A spec that starts ipykernel on the Python that `kernel_name` stands for."""
        is_own = kernel_name == "python3"
        python = sys.executable if is_own else os.fsdecode(bytes.fromhex(kernel_name))
        no_history = "--HistoryManager.enabled=False"  # It would go into the user's own.
        argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}", no_history]
        return KernelSpec(argv=argv, language="python", resource_dir=os.getcwd())


class PromptConnection(ZMQChannelsWebsocketConnection):
    """A kernel's WebSocket on which a small message does not wait to be joined by the next."""

    def connect(self) -> Any:
        """Turn Nagle's algorithm off, and connect as usual."""
        self.websocket_handler.set_nodelay(True)  # Nagle's algorithm holds each reply for 40 ms.
        return super().connect()


def main(port: str, gateway_idle_timeout: str, session_idle_timeout: str) -> None:
    orphan_timeout = max(3600, int(float(session_idle_timeout)))
    app: Any = KernelGatewayApp.instance(
        kernel_spec_manager_class=Interpreters, kernel_websocket_connection_class=PromptConnection
    )
    app.initialize(
        [
            "--ip=127.0.0.1",
            f"--port={port}",
            "--port_retries=0",
            "--KernelGatewayApp.log_level=WARN",
            "--JupyterWebsocketPersonality.list_kernels=True",
            "--ZMQChannelsWebsocketConnection.limit_rate=False",
            "--KernelManager.shutdown_wait_time=2",
            "--KernelRestarter.time_to_dead=0.2",
            "--MappingKernelManager.buffer_offline_messages=False",
            # This ends the kernels of a controller that was killed.
            f"--MappingKernelManager.cull_idle_timeout={orphan_timeout}",
            "--MappingKernelManager.cull_busy=True",
        ]
    )
    last_used = time.monotonic() + 10  # Whoever is starting it needs time to send a first call.

    reaper: Any = subprocess.Popen(
        ["sh", "-c", REAPER], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
    )

    def patrol() -> None:
        nonlocal last_used
        kernels = [app.kernel_manager.get_kernel(id) for id in app.kernel_manager.list_kernel_ids()]
        groups = [str(kernel.provisioner.pgid) for kernel in kernels if kernel.has_kernel]
        reaper.stdin.write(f"{' '.join(groups)}\n".encode())
        if kernels:
            last_used = time.monotonic()
        elif time.monotonic() > last_used + float(gateway_idle_timeout):
            app.stop()

    PeriodicCallback(patrol, 250).start()
    app.start()


if __name__ == "__main__":
    main(*sys.argv[1:])

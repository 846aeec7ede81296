"""The `local` backend's gateway: the stock one, with an idle exit. It runs on the user's Python."""

import os
import sys
import time
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from kernel_gateway.gatewayapp import KernelGatewayApp
from tornado.ioloop import PeriodicCallback


class Interpreters(KernelSpecManager):
    """A kernel's name is `python3` for this interpreter, or the path of another in hex."""

    def find_kernel_specs(self) -> dict[str, str]:
        return {"python3": ""}

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        is_own = kernel_name == "python3"
        python = sys.executable if is_own else os.fsdecode(bytes.fromhex(kernel_name))
        no_history = "--HistoryManager.enabled=False"  # It would go into the user's own.
        argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}", no_history]
        return KernelSpec(argv=argv, language="python", resource_dir=os.getcwd())


def main(port: str, gateway_idle_timeout: str, session_idle_timeout: str) -> None:
    orphan_timeout = max(3600, int(float(session_idle_timeout)))
    app: Any = KernelGatewayApp.instance(kernel_spec_manager_class=Interpreters)
    app.initialize(
        [
            "--ip=127.0.0.1",
            f"--port={port}",
            "--port_retries=0",
            "--KernelGatewayApp.log_level=WARN",
            "--JupyterWebsocketPersonality.list_kernels=True",
            "--ZMQChannelsWebsocketConnection.limit_rate=False",
            "--KernelRestarter.time_to_dead=0.2",
            "--MappingKernelManager.buffer_offline_messages=False",
            # This ends the kernels of a controller that was killed.
            f"--MappingKernelManager.cull_idle_timeout={orphan_timeout}",
            "--MappingKernelManager.cull_busy=True",
        ]
    )
    last_used = time.monotonic()

    def end_if_idle() -> None:
        nonlocal last_used
        if app.kernel_manager.list_kernel_ids():
            last_used = time.monotonic()
        elif time.monotonic() > last_used + float(gateway_idle_timeout):
            app.stop()

    PeriodicCallback(end_if_idle, 500).start()
    app.start()


if __name__ == "__main__":
    main(*sys.argv[1:])

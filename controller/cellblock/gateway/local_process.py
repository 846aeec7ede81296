"""The `local` backend's gateway: the stock one, with an idle exit. It runs on the user's Python."""

import sys
import time
from typing import Any

from kernel_gateway.gatewayapp import KernelGatewayApp
from tornado.ioloop import PeriodicCallback


def main(port: str, gateway_idle_timeout: str, session_idle_timeout: str) -> None:
    orphan_timeout = max(3600, int(float(session_idle_timeout)))
    app: Any = KernelGatewayApp.instance()
    app.initialize(
        [
            "--ip=127.0.0.1",
            f"--port={port}",
            "--port_retries=0",
            "--KernelGatewayApp.log_level=WARN",
            "--ZMQChannelsWebsocketConnection.limit_rate=False",
            "--KernelRestarter.time_to_dead=0.2",
            "--MappingKernelManager.buffer_offline_messages=False",
            # This ends the kernels of a controller that was killed.
            f"--MappingKernelManager.cull_idle_timeout={orphan_timeout}",
            "--MappingKernelManager.cull_busy=True",
        ]
    )
    app.kernel_spec_manager.kernel_dirs = []  # An installed spec could name another interpreter.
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

"""Squid's helper. It notes each refused host, and tells the gateway when that connects."""

import os
import socket
import sys
import threading
from contextlib import suppress

SOCKET = "/run/cellblock/egress/refusals.sock"
MAX_HOSTS = 4000

refused: dict[str, None] = {}  # A set that keeps its order.
lock = threading.Lock()


def tell(listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        with connection, lock, suppress(OSError):
            connection.settimeout(2)
            connection.sendall("\n".join(refused).encode())
            refused.clear()


with suppress(FileNotFoundError):
    os.unlink(SOCKET)
listener = socket.create_server(SOCKET, family=socket.AF_UNIX)
threading.Thread(target=tell, args=[listener], daemon=True).start()
for request in sys.stdin:
    host, port = request.split()[:2]
    with lock:
        if len(refused) < MAX_HOSTS:
            refused[f"{host[:255]}:{port}"] = None
    print("OK", flush=True)

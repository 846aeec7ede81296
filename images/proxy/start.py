"""Runs Squid behind a Unix socket, which is all that the gateway's container sees of it."""

import os
import socket
import subprocess
import threading
import time
from pathlib import Path

from lists import split_list
from rules import rules

GATEWAY_START_SECONDS = 120
SQUID = ["/usr/sbin/squid", "-N", "-d", "0", "-f", "/opt/proxy/squid.conf"]
SOCAT = [
    *("socat", "-t", "60"),
    "UNIX-LISTEN:/run/cellblock/egress/proxy.sock,unlink-early,fork,backlog=128",
    "TCP:127.0.0.1:3128,nodelay,retry=200,interval=0.05",  # Squid may be starting.
]


def keep_running(command: list[str]) -> None:
    while True:
        print(f"{command[0]} ended with status {subprocess.call(command)}.", flush=True)
        time.sleep(1)


def wait_for_the_gateway_to_end(path: str) -> None:
    """Its container holds a connection open for as long as it lives."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        listener.settimeout(GATEWAY_START_SECONDS)
        listener.accept()[0].recv(1)


os.umask(0)  # The gateway has another uid.
Path("/tmp/rules.conf").write_text(rules(split_list(os.environ["CELLBLOCK_ALLOW_HOSTS"])))
for command in (SQUID, SOCAT):
    threading.Thread(target=keep_running, args=[command], daemon=True).start()
if path := os.environ.get("CELLBLOCK_LIVENESS_SOCKET"):
    wait_for_the_gateway_to_end(path)
else:
    threading.Event().wait()

"""Runs Squid behind a Unix socket, which is all that the gateway's container sees of it."""

import os
import socket
import subprocess
import threading
import time
from pathlib import Path

from rules import rules

TETHER_SECONDS = 120
SQUID = ["/usr/sbin/squid", "-N", "-d", "0", "-f", "/opt/proxy/squid.conf"]
SOCAT = [
    *("socat", "-t", "60", "UNIX-LISTEN:/egress/proxy.sock,unlink-early,fork,backlog=128"),
    "TCP:127.0.0.1:3128,nodelay,retry=200,interval=0.05",  # Squid may be starting.
]


def keep_running(command: list[str]) -> None:
    while True:
        print(f"{command[0]} ended with status {subprocess.call(command)}.", flush=True)
        time.sleep(1)


def wait_for_the_gateway_to_end(path: str) -> None:
    """Its supervisor holds a connection open for as long as it lives."""
    with socket.socket(socket.AF_UNIX) as tether:
        tether.bind(path)
        tether.listen()
        tether.settimeout(TETHER_SECONDS)
        tether.accept()[0].recv(1)


os.umask(0)  # The gateway and the controller have other uids.
Path("/tmp/rules.conf").write_text(
    rules(os.environ["CELLBLOCK_ALLOW_HOSTS"].replace(",", " ").split())
)
for command in (SQUID, SOCAT):
    threading.Thread(target=keep_running, args=[command], daemon=True).start()
if path := os.environ.get("CELLBLOCK_TETHER"):
    wait_for_the_gateway_to_end(path)
else:
    threading.Event().wait()

"""Squid's helper. It adds each refused host to a list that the controller reads and empties."""

import fcntl
import sys

MAX_BYTES = 1_000_000

for request in sys.stdin:
    host, port = request.split()[:2]
    with open("/run/cellblock/refusals/hosts", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if file.seek(0, 2) < MAX_BYTES:
            file.write(f"{host[:255]}:{port}\n")
    print("OK", flush=True)

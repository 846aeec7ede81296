"""The supervisor: the only process with capabilities. The container ends when a child does."""

import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable

from cellblock_gateway import linux

GATEWAY_UID = 60999


def run_gateway(link: socket.socket) -> None:
    from cellblock_gateway.gateway.app import main

    main(link)


def run_fork_server(link: socket.socket) -> None:
    from cellblock_gateway.forkserver.server import main

    main(link)


def start(run: Callable[[socket.socket], None], link: socket.socket, uid: int, gid: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.closerange(3, link.fileno())
        os.closerange(link.fileno() + 1, 1024)
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
        linux.drop_capabilities()  # setuid(0) keeps them.
        run(link)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main() -> int:
    owner = os.stat("/workspace")
    if owner.st_uid == GATEWAY_UID:
        sys.exit(f"The workspace belongs to uid {GATEWAY_UID}, which the gateway needs for itself.")
    gc.disable()  # Until the children have done their imports, which make little garbage.
    gateway_end, server_end = socket.socketpair()
    names = {
        start(run_fork_server, server_end, owner.st_uid, owner.st_gid): "fork server",
        start(run_gateway, gateway_end, GATEWAY_UID, GATEWAY_UID): "gateway",
    }
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    pid, status = os.wait()
    print(f"The {names[pid]} ended with status {os.waitstatus_to_exitcode(status)}.")
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(main())

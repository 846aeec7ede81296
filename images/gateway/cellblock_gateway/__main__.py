"""The supervisor: the only process with capabilities. The container ends when a child does."""

import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from cellblock_gateway import egress
from cellblock_gateway.lists import split_list
from cellblock_gateway.system import linux, ownership

GATEWAY_UID = 60999
GATEWAY_HOME = "/private/gateway"


def run_gateway(
    fork_server: socket.socket, command_server: socket.socket, keeper: socket.socket
) -> None:
    os.mkdir(GATEWAY_HOME, 0o700)
    os.environ.update(HOME=GATEWAY_HOME, TMPDIR=GATEWAY_HOME)  # Code can write in /tmp.

    from cellblock_gateway.server.app import main

    main(fork_server, command_server, keeper)


def run_fork_server(shared_memory: int, link: socket.socket) -> None:
    from cellblock_gateway.forkserver.server import main

    main(link, shared_memory)


def hide_shared_memory() -> int:
    """Its names are random, so unlisted they are out of other sessions' reach.

    Returns a descriptor that is then the only way to list the folder.
    """
    listing = os.open("/dev/shm", os.O_RDONLY | os.O_DIRECTORY)
    os.chmod(listing, 0o1333)
    return listing


def run_command_server(link: socket.socket) -> None:
    from cellblock_gateway.commands.server import main

    main(link)


def run_keeper(link: socket.socket) -> None:
    from cellblock_gateway.volume import main

    main(link)


def start(
    run: Callable[..., None],
    uid: int,
    gid: int,
    *inherited: socket.socket | int,
    groups: Sequence[int] = (),
) -> int:
    """Fork a child that has no capabilities, and no descriptors but the standard ones and
    `inherited`, which are the arguments of `run`. Returns its pid."""
    if pid := os.fork():
        return pid
    try:
        kept = [each if isinstance(each, int) else each.fileno() for each in inherited]
        for below, above in pairwise([2, *sorted(kept), 1024]):
            os.closerange(below + 1, above)
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
        linux.drop_capabilities()  # setuid(0) keeps them.
        with suppress(OSError):  # Not every runtime has seccomp. `doctor` tells.
            linux.forbid_limiting_others()
        run(*inherited)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main() -> int:
    uid, gid = ownership.prepare()
    if uid == GATEWAY_UID:
        sys.exit(f"The workspace belongs to uid {GATEWAY_UID}, which the gateway needs for itself.")
    gc.disable()  # Until the children have done their imports, which make little garbage.
    to_fork_server, fork_server_end = socket.socketpair()
    to_command_server, command_server_end = socket.socketpair()
    to_keeper, keeper_end = socket.socketpair()
    links = to_fork_server, to_command_server, to_keeper
    names = {}
    if split_list(os.environ.get("CELLBLOCK_ALLOW_HOSTS", "")):
        names[start(egress.run_relay, GATEWAY_UID, GATEWAY_UID)] = "relay to the proxy"
        os.environ |= egress.proxy_variables()
    listing = hide_shared_memory()
    names |= {
        start(run_fork_server, uid, gid, listing, fork_server_end): "fork server",
        start(run_command_server, uid, gid, command_server_end): "command server",
        # The gateway's group may list /outbox, whose size the keeper counts.
        start(run_keeper, uid, gid, keeper_end, groups=[GATEWAY_UID]): "keeper of the volume",
        start(run_gateway, GATEWAY_UID, GATEWAY_UID, *links): "gateway",
    }
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    pid, status = os.wait()
    print(f"The {names[pid]} ended with status {os.waitstatus_to_exitcode(status)}.")
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(main())

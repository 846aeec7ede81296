"""Makes a dormant copy of a kernel that is between cells: a checkpoint, or the rescue copy."""

import os
import socket
import sys
from contextlib import suppress
from typing import Any

from cellblock_gateway.channel import Channel
from cellblock_gateway.kernel import checkpoint, forksafety, pages
from cellblock_gateway.kernel.kernel import Kernel
from cellblock_gateway.kernel.loop import Loop
from cellblock_gateway.system import process_tags


def leave_copy(
    kernel: Kernel, loop: Loop, request: dict[str, Any], link: int
) -> tuple[dict[str, Any], list[int]] | None:
    """Fork a copy that sleeps on the socket `link`, or say there why that is not safe.

    Returns None in the kernel. It returns again in each process that is later woken from the copy,
    with the request that woke it and its descriptors.
    """
    messenger = kernel.session
    loop.end_idle_threads()
    kernel.shell.end_idle_threads()
    own = [link, messenger.channel.socket.fileno(), kernel.oom_score_file]
    try:
        forksafety.check([0, 1, 2, *own, *messenger.pipes, *loop.descriptors()])
        files = forksafety.files_being_read()
    except (forksafety.Unforkable, OSError) as obstacle:
        with socket.socket(fileno=link) as gateway, suppress(OSError):
            Channel(gateway).tell(refused=str(obstacle).encode(errors="replace").decode())
        return None

    def let_go() -> None:
        process_tags.assign(request["tag"])
        forksafety.reopen(files)
        loop.remove_reader(messenger.channel.socket.fileno())
        messenger.disconnect()
        os.close(kernel.oom_score_file)
        with open(os.devnull, "wb") as nowhere:
            for descriptor, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
                os.dup2(nowhere.fileno(), descriptor)
                with suppress(ValueError):
                    stream.flush()  # type: ignore[union-attr]  # The kernel will print that.

    in_use = pages.written_lately()
    if checkpoint.fork_away(link, let_go):
        return checkpoint.sleep(link, files)
    os.close(link)
    pages.copy(in_use, until_readable=messenger.channel.socket.fileno())
    return None

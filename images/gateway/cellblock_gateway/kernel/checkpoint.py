"""A checkpoint: a fork of the kernel that sleeps until it is asked to fork a kernel in turn."""

import os
import random
import socket
import warnings
from collections.abc import Callable
from typing import Any

import orjson

from cellblock_gateway.channel import Channel
from cellblock_gateway.kernel import forksafety
from cellblock_gateway.system import linux, process_tags


def fork_away(reply_to: int, prepare: Callable[[], None]) -> bool:
    """Fork a process whose parent is the fork server. True in that process.

    The caller goes on once `prepare` has run there. A failure is told to `reply_to`.
    """
    state = random.getstate()  # A fork reseeds it, and here it is one of the session's variables.
    child = None
    try:
        with warnings.catch_warnings(action="ignore"):  # forksafety has judged the threads.
            if not (child := os.fork()):
                os.setsid()
                prepare()
                if os.fork():
                    os._exit(0)
                random.setstate(state)
                return True
        os.waitpid(child, 0)
    except ChildProcessError:
        pass  # The session's own code reaps children.
    except OSError as error:
        Channel(socket.socket(fileno=os.dup(reply_to))).tell(refused=f"the fork failed: {error}")
        if child == 0:
            os._exit(1)
    return False


def sleep(link: int, files: forksafety.OpenFiles) -> tuple[dict[str, Any], list[int]]:
    """Returns only in a woken copy, with the request that made it and its descriptors."""
    gateway = Channel(socket.socket(fileno=link))
    gateway.tell(pid=os.getpid())
    while True:
        try:
            request = orjson.loads(gateway.receive()[0])
        except EOFError:
            os._exit(0)
        descriptors = gateway.take_descriptors(3)

        def prepare(request: dict[str, Any] = request) -> None:
            process_tags.assign(request["tag"])
            forksafety.reopen(files)
            if request["is_new_session"]:
                linux.landlock({"/": 0})  # No new rule on files; it is shut off from its origin.

        if fork_away(descriptors[0], prepare):
            gateway.socket.close()
            return request, descriptors
        for descriptor in descriptors:
            os.close(descriptor)

"""Makes a dormant copy of a kernel that is between cells: a checkpoint, or the rescue copy.

A copy is a fork that sleeps until it is asked to fork a kernel in turn, so it can be used again.
"""

import os
import random
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from cellblock_gateway import fork_requests
from cellblock_gateway.channel import Channel
from cellblock_gateway.fork_requests import ForkCopy, ForkKernel
from cellblock_gateway.kernel import forksafety, pages
from cellblock_gateway.kernel.kernel import Kernel
from cellblock_gateway.kernel.loop import Loop
from cellblock_gateway.system import linux, process_tags
from cellblock_gateway.system.oom_score import OwnRank


class Woken(NamedTuple):
    """What a process that was forked from a copy needs, to become a kernel."""

    marker: str
    descriptors: list[int]


def leave_copy(kernel: Kernel, loop: Loop, request: ForkCopy, link: int) -> Woken | None:
    """Fork a copy that sleeps on the socket `link`, or say there why that is not safe.

    Returns None in the kernel. It returns again in each process that is later woken from the copy.
    """
    with ExitStack() as afterwards:
        return _copy(kernel, loop, request, link, afterwards)


def _copy(
    kernel: Kernel, loop: Loop, request: ForkCopy, link: int, afterwards: ExitStack
) -> Woken | None:
    messenger = kernel.session
    own = [0, 1, 2, link, messenger.channel.socket.fileno(), *messenger.pipes]
    own += [*kernel.oom_rank.descriptors, *loop.descriptors()]
    try:
        loop.end_idle_threads()
        kernel.shell.end_idle_threads()
        held = forksafety.check(own, loop, kernel.shell.user_ns.values(), afterwards)
        if request.is_for_new_session:
            forksafety.disarm_file_removers()
    except Exception as obstacle:  # Code may have broken anything that the check relies on.
        _refuse(link, str(obstacle))
        os.close(link)
        return None

    def let_go() -> None:
        nonlocal held
        process_tags.assign(request.tag)
        held = forksafety.separate(held)
        loop.remove_reader(messenger.channel.socket.fileno())
        messenger.disconnect()
        kernel.oom_rank.close()
        with open(os.devnull, "wb") as nowhere:
            for descriptor, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
                os.dup2(nowhere.fileno(), descriptor)
                with suppress(ValueError):
                    stream.flush()  # type: ignore[union-attr]  # The kernel will print that.

    in_use = pages.written_lately()
    if _fork_away(link, let_go):
        return _sleep(link, held)
    os.close(link)
    pages.copy(in_use, until_readable=messenger.channel.socket.fileno())
    return None


def _sleep(link: int, held: forksafety.Descriptors) -> Woken:
    """Returns only in a child."""
    OwnRank().close()  # A fork is smaller than its parent, whose adjustment it has.
    gateway = Channel(socket.socket(fileno=link))
    gateway.send_json(pid=os.getpid())
    while True:
        try:
            _, request = fork_requests.decode(gateway.receive()[0])
        except EOFError:
            os._exit(0)
        assert isinstance(request, ForkKernel)
        descriptors = gateway.take_descriptors(3)
        if _fork_away(descriptors[0], partial(_wake, request, held)):
            gateway.socket.close()
            return Woken(request.marker, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _wake(request: ForkKernel, held: forksafety.Descriptors) -> None:
    process_tags.assign(request.tag)
    forksafety.separate(held)
    if request.is_new_session:
        linux.landlock({"/": 0})  # No new rule on files; it is shut off from its origin.


def _fork_away(reply_to: int, prepare: Callable[[], None]) -> bool:
    """Fork a process whose parent is the fork server. True in that process.

    The caller goes on once `prepare` has run there. A failure is told to `reply_to`.
    """
    state = random.getstate()  # A fork reseeds it, and here it is one of the session's variables.
    child = None
    try:
        with warnings.catch_warnings(action="ignore"):  # forksafety has judged the threads.
            child = os.fork()
            if child == 0:
                os.setsid()
                prepare()
                if os.fork():
                    os._exit(0)
                random.setstate(state)
                return True
        with suppress(ChildProcessError):  # The session's own code reaps children.
            os.waitpid(child, 0)
    except Exception as error:
        _refuse(reply_to, f"the fork failed: {error}")
        if child == 0:
            os._exit(1)
    return False


def _refuse(link: int, reason: str) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(link)) as gateway:
        Channel(gateway).send_json(refused=reason.encode(errors="replace").decode())

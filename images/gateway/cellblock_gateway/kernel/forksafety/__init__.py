"""Decides whether a kernel can be forked, and makes the fork independent of it.

A fork is right or it is refused. Whatever a kernel holds besides its private memory is either
ended first (an idle thread pool), made anew in the fork (a file's offset, a pipe), or an obstacle.
"""

import asyncio
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack

from cellblock_gateway.kernel.forksafety import children, descriptors, memory, native_threads
from cellblock_gateway.kernel.forksafety.descriptors import Descriptors, files_being_read, reopen
from cellblock_gateway.kernel.forksafety.finalizers import disarm_file_removers
from cellblock_gateway.kernel.signals import OWN_TASK

__all__ = [
    "Descriptors",
    "Unforkable",
    "check",
    "disarm_file_removers",
    "files_being_read",
    "reopen",
    "separate",
]

MOST_OBSTACLES_NAMED = 8


class Unforkable(Exception):
    """The message lists what is in the way."""


def check(
    own: Collection[int],
    loop: asyncio.AbstractEventLoop,
    variables: Iterable[object],
    afterwards: ExitStack,
) -> Descriptors:
    """Make ready to fork, and return what to pass to `separate`. Raises `Unforkable`.

    `own` has the descriptors of the kernel itself, which the caller sees to. `afterwards` is given
    what is to be undone, in the kernel and in each kernel that is woken from the fork.
    """
    children.collect_exit_codes()
    pool = children.idle_joblib_pool()
    held = descriptors.survey(own)
    obstacles = [
        *_python_threads(expendable=pool.threads),
        *_scheduled_work(loop),
        *children.obstacles(expendable=pool.pids),
        *held.obstacles,
        *memory.obstacles(),
    ]
    if not obstacles:  # Only now is it sure that no thread is using a pool which this would end.
        obstacles = native_threads.obstacles(variables, afterwards)
    if obstacles:
        named = list(dict.fromkeys(obstacles))[:MOST_OBSTACLES_NAMED]
        raise Unforkable("the kernel holds " + ", ".join(named))
    return held.renewable


def separate(held: Descriptors) -> Descriptors:
    """In a new fork, while its parent waits: stop sharing anything with that parent.

    Returns what to pass here in a fork of this fork.
    """
    renewed = reopen(held)
    memory.copy_semaphores()
    children.disown()
    return renewed


def _python_threads(expendable: Collection[object]) -> Iterator[str]:
    for thread in threading.enumerate():
        only_redraws_bars = type(thread).__module__ == "tqdm._monitor"
        if not (thread is threading.current_thread() or thread in expendable or only_redraws_bars):
            yield f"a running thread ({thread.name})"


def _scheduled_work(loop: asyncio.AbstractEventLoop) -> Iterator[str]:
    """The kernel and the fork would each do it. To cancel it would run its `finally` twice."""
    tasks = [task for task in asyncio.all_tasks(loop) if task.get_name() != OWN_TASK]
    for task in tasks:
        name = getattr(task.get_coro(), "__qualname__", task.get_name())
        yield f"an unfinished asyncio task ({name})"
    timers = loop._scheduled  # type: ignore[attr-defined]
    if not tasks and not all(timer.cancelled() for timer in timers):
        yield "an asyncio timer"

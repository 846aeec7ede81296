"""A kernel's child processes, which its fork cannot wait for or talk to."""

import gc
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from cellblock_gateway.system import process_tags

_JOBLIB_POOL = "joblib.externals.loky.reusable_executor"
_JOBLIB_TRACKERS = (
    "joblib.externals.loky.backend.resource_tracker",
    "multiprocessing.resource_tracker",
)


class Pool(NamedTuple):
    """The threads and the worker processes that belong to one process pool."""

    threads: list[object]
    pids: list[int]


def obstacles(expendable: Collection[int]) -> Iterator[str]:
    # Just after a restore, the parent is a go-between with this tag that has yet to finish exiting.
    ignored = {os.getpid(), os.getppid(), *expendable}
    own_tag = process_tags.of(os.getpid())
    for pid, tag in process_tags.processes():
        status = process_tags.status(pid) if tag == own_tag and pid not in ignored else None
        if status:
            yield f"a child process ({status.name}, pid {pid})"


def collect_exit_codes() -> None:
    """Only the parent can learn how a child ended. In a fork, `Popen.wait` would make up a 0."""
    if _has_a_child_ended():
        multiprocessing.active_children()
    if _has_a_child_ended():
        for thing in gc.get_objects():
            if issubclass(type(thing), subprocess.Popen) and hasattr(thing, "pid") and thing.pid:
                thing.poll()


def idle_joblib_pool() -> Pool:
    """joblib keeps its workers for minutes, since they take seconds to start. So the kernel is
    left with them, and its fork does without: see `disown`."""
    if _JOBLIB_POOL not in sys.modules:
        return Pool([], [])
    pool = Pool([], [tracker._pid for tracker in _joblib_trackers()])
    executor = sys.modules[_JOBLIB_POOL]._executor
    if executor and executor._call_queue and not executor._pending_work_items:
        pool.threads.extend([executor._executor_manager_thread, executor._call_queue._thread])
        pool.pids.extend(executor._processes)
    return pool


def disown() -> None:
    """In a fork, have joblib start workers of its own when it next needs some."""
    pools: Any = sys.modules.get(_JOBLIB_POOL)
    if pools is None:
        return
    if pools._executor:
        pools._executor._flags.shutdown = True  # Code that kept it gets an error, and no hang.
        pools._executor = None
    for tracker in _joblib_trackers():
        if tracker._fd is not None:
            os.close(tracker._fd)
        tracker.__init__()
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]


def _joblib_trackers() -> list[Any]:
    return [sys.modules[name]._resource_tracker for name in _JOBLIB_TRACKERS if name in sys.modules]


def _has_a_child_ended() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False

"""Threads that Python did not start. A fork lacks them, and could wait for them for ever."""

import bisect
import functools
import mmap
import os
import re
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from cellblock_gateway.kernel.forksafety import thread_pools
from cellblock_gateway.kernel.forksafety.memory import Mapping, mappings

# Libraries that start their threads anew after a fork, or have none that lingers.
_FORK_SAFE = re.compile(
    r"/(numpy|scipy|pandas|pyarrow|matplotlib|contourpy|PIL|pillow|zmq|pyzmq)(\.libs)?/"
    r"|/lib-dynload/|/lib(c|stdc\+\+|gcc_s|crypto|ssl|sqlite3|lzma|zstd)\.so|/libpython"
)
_THREAD_STARTERS = (b"pthread_create\0", b"_M_start_thread")  # C's, and C++'s `std::thread`.
_MOST_STACK_READ = 256 << 10
# A pool's thread may spin for a moment before it sleeps, and one that has ended lingers in /proc.
_SETTLE_SECONDS = 0.05


def obstacles(variables: Iterable[object], afterwards: ExitStack) -> list[str]:
    """End the pools that can be ended, and name the libraries whose threads would be missed."""
    if not _native_threads():
        return []
    code = [mapping for mapping in mappings("..x.") if ".so" in mapping.path]
    libraries = {mapping.path for mapping in code}
    thread_pools.end_opencv()
    thread_pools.pause_duckdb(variables, afterwards)
    ended = {library for library in libraries if thread_pools.end_in_library(library)}
    in_use = _libraries_in_use(code)
    suspects = (libraries if in_use is None else in_use) - ended
    return [
        f"threads that may belong to {_package(library)}"
        for library in sorted(suspects)
        if not _FORK_SAFE.search(library) and _starts_threads(library)
    ]


def _native_threads() -> set[int]:
    python_threads = {thread.native_id for thread in threading.enumerate()} | {os.getpid()}
    return {int(name) for name in os.listdir("/proc/self/task")} - python_threads


def _libraries_in_use(code: list[Mapping]) -> set[str] | None:
    """Those that a native thread would return into, or None if that cannot be told.

    A thread has no owner to ask for, but the library that runs it has a return address on its
    stack. Other words there may point into code as well, which errs towards a refusal.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        try:
            areas = mappings("rw.p")
            words = {word for thread in _native_threads() for word in _stack(thread, areas)}
            break
        except (OSError, ValueError, IndexError):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.001)
    starts = [mapping.start for mapping in code]
    in_use = set()
    for word in words:
        mapping = code[bisect.bisect(starts, word) - 1]
        if mapping.start <= word < mapping.end:
            in_use.add(mapping.path)
    return in_use


def _stack(thread: int, areas: list[Mapping]) -> list[int]:
    """Raises unless the thread is asleep: only then does Linux show its stack pointer."""
    pointer = int(Path(f"/proc/self/task/{thread}/syscall").read_text().split()[-2], 16)
    (top,) = [area.end for area in areas if area.start <= pointer < area.end]
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        stack = os.pread(memory.fileno(), min(top - pointer, _MOST_STACK_READ), pointer)
    return memoryview(stack).cast("P").tolist()


@functools.cache
def _starts_threads(library: str) -> bool:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            return any(code.find(symbol) >= 0 for symbol in _THREAD_STARTERS)
    except (OSError, ValueError):
        return True


def _package(library: str) -> str:
    _, is_installed, inside = library.rpartition("-packages/")
    if not is_installed:
        return library
    return re.split(r"[/.]", inside)[0].lstrip("_")

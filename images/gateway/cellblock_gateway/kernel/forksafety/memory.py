"""Memory that a kernel would go on sharing with its fork."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from cellblock_gateway.system import linux

_MAPPING = r"^(\w+)-(\w+) ({}) \S+ \S+ \S+ *(.*)$"
# glibc keeps each semaphore in a file of its own. `copy_semaphores` moves it to a memfd.
_SEMAPHORE = re.compile(r"/dev/shm/sem\.|/memfd:semaphore")


class Mapping(NamedTuple):
    """A range of addresses, and the file that is mapped there."""

    start: int
    end: int
    path: str


def mappings(permissions: str) -> list[Mapping]:
    """This process's, in order of address. `permissions` is a pattern such as `r.xp`."""
    with open("/proc/self/maps", errors="replace") as maps:
        lines = re.findall(_MAPPING.format(permissions), maps.read(), re.MULTILINE)
    return [Mapping(int(start, 16), int(end, 16), path) for start, end, _, path in lines]


def obstacles() -> Iterator[str]:
    for mapping in mappings(".w.s"):
        if not _SEMAPHORE.match(mapping.path):
            yield f"shared memory ({mapping.path})"
    if _has_named_semaphores():
        yield "a lock between processes"


def copy_semaphores() -> None:
    """Give a fork its own of each, at the same address and with the same value.

    A finished `Pool` leaves some, and tqdm keeps one for good.
    """
    for start, end, path in mappings(".w.s"):
        if _SEMAPHORE.match(path):
            copy = os.memfd_create("semaphore")
            os.write(copy, ctypes.string_at(start, end - start))
            linux.map_over(start, end - start, copy)
            os.close(copy)


def _has_named_semaphores() -> bool:
    """Under the `spawn` and `forkserver` start methods a child opens a lock by its name, and
    would get the origin's. multiprocessing has a finalizer for each such name."""
    locks = sys.modules.get("multiprocessing.synchronize")
    if locks is None:
        return False
    finalizers = list(locks.util._finalizer_registry.values())
    return any(finalizer._callback is locks.SemLock._cleanup for finalizer in finalizers)

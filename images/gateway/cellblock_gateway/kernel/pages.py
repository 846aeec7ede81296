"""Pays for a fork while the kernel is idle, and not during its next cell.

After a fork, the first write to each page of memory stops to copy it. The pages that were written
since the fork before are likely to be written again, so they are copied at once.
"""

import mmap
import os
import re
import select
from contextlib import suppress

from cellblock_gateway.system import cgroup, linux

Span = tuple[int, int]  # An address and a size.

# Python's objects lie in short runs of pages. A long one is an array, which may never change again.
LONGEST_RUN = 1 << 20
MOST_BYTES = 24 << 20
MOST_SCANNED = 1 << 30
MEMORY_TO_SPARE = 0.25
_WRITABLE = re.compile(rb"^(\w+)-(\w+) rw-p", re.MULTILINE)
# The top byte of a pagemap entry for a page that is present, anonymous, and this process's alone.
_OWN = re.compile(rb"\x81+")


def written_lately() -> list[Span]:
    """Nothing if they are many, or if the container has better uses for the memory."""
    spans: list[Span] = []
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        if cgroup.memory_used() < MEMORY_TO_SPARE * cgroup.memory_limit():
            areas = [(int(low, 16), int(high, 16)) for low, high in _WRITABLE.findall(maps.read())]
            spans = _own_pages(areas)
    return spans if sum(size for _, size in spans) <= MOST_BYTES else []


def copy(spans: list[Span], until_readable: int) -> None:
    waiter = select.poll()
    waiter.register(until_readable, select.POLLIN)
    for number, (address, size) in enumerate(spans):
        if number % 32 == 0 and waiter.poll(0):
            return
        linux.prefault(address, size)


def _own_pages(areas: list[tuple[int, int]]) -> list[Span]:
    spans, room, page = [], MOST_SCANNED, mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for low, high in sorted(areas, key=lambda area: area[1] - area[0]):
            if (room := room - (high - low)) < 0:
                break
            entries = os.pread(pagemap.fileno(), (high - low) // page * 8, low // page * 8)
            runs = (run.span() for run in _OWN.finditer(entries[7::8]))
            spans += [(low + first * page, (end - first) * page) for first, end in runs]
    return [span for span in spans if span[1] <= LONGEST_RUN]

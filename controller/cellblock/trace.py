"""What cellblock says on standard error: progress, and the two debugging traces."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


def say(line: str) -> None:
    print(f"cellblock: {line}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Trace:
    messages: bool = False
    phases: bool = False

    def message(self, direction: str, kind: str, size: int) -> None:
        """Never the content: a request may hold a session's env."""
        if self.messages:
            say(f"{direction} {kind[:40]!r}, {size} bytes")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.phases:
            say(f"{name} took {(time.perf_counter() - began) * 1000:.1f} ms")

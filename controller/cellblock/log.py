"""cellblock's loggers. A module logs to `logging.getLogger(__name__)`, below `cellblock`.

INFO is progress that a person should see, such as a build. WARNING is a failure in the background.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cellblock.settings.client import ClientSettings

_root = logging.getLogger("cellblock")
_ipc = logging.getLogger("cellblock.ipc")
_startup = logging.getLogger("cellblock.startup")


class _StandardError(logging.Handler):
    """Prints each line, unless the program that uses us has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(_root.handlers) > 1:
            return
        try:
            print(f"cellblock: {self.format(record)}", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


_handler = _StandardError()


def configure(settings: ClientSettings) -> None:
    """Each front door calls this as it starts. A level that the program has set is kept."""
    _root.addHandler(_handler)
    if "log_level" in settings.model_fields_set or _root.level == logging.NOTSET:
        _root.setLevel(settings.log_level.upper())
    if settings.ipc_trace:
        _ipc.setLevel(logging.DEBUG)
    if settings.debug_startup:
        _startup.setLevel(logging.DEBUG)


def message(direction: str, kind: str, size: int) -> None:
    """Trace a kernel's message. Never its content: a request may hold a session's env."""
    _ipc.debug("%s %r, %d bytes", direction, kind[:40], size)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Time one phase of starting up."""
    began = time.perf_counter()
    yield
    _startup.debug("%s took %.1f ms", name, (time.perf_counter() - began) * 1000)

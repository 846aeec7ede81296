"""The kernel's standard output and error, which have to outlast whatever a cell does to them."""

import codecs
import io
import os
import sys
from collections.abc import Sequence

STREAMS = ((1, "stdout"), (2, "stderr"))


def install() -> None:
    codecs.register_error("cellblock", lambda e: ("\ufffd".encode(), e.start + 1))
    for descriptor, name in STREAMS:
        _open(descriptor, name)


def mend(pipes: Sequence[int]) -> None:
    """ipykernel flushes both streams before it sends anything, and sends nothing if that fails."""
    for descriptor, name in STREAMS:
        try:
            os.get_inheritable(descriptor)
        except OSError:  # It is closed, and the next file to be opened would get what is printed.
            os.dup2(pipes[descriptor - 1], descriptor)
        if _flushes(name):
            continue
        if _flushes(f"__{name}__"):
            setattr(sys, name, getattr(sys, f"__{name}__"))
        else:
            _open(descriptor, name)
        os.write(pipes[1], f"sys.{name} could not be flushed, so it was put back.\n".encode())


def _flushes(name: str) -> bool:
    try:
        getattr(sys, name).flush()
    except Exception:
        return False
    return True


def _open(descriptor: int, name: str) -> None:
    """The one-byte buffer keeps `sys.stdout.buffer` in order with `os.write` and with children,
    and, unlike no buffer at all, finishes a write that a signal has cut short."""
    file = io.FileIO(descriptor, "w", closefd=False)
    file.name = name
    buffer = io.BufferedWriter(file, 1)
    # A cell's own wrapper closes it when collected. A subclass would slow every `print` down.
    buffer.close = buffer.flush  # type: ignore[method-assign]
    stream = io.TextIOWrapper(buffer, "UTF-8", "cellblock", line_buffering=True)
    vars(sys).update({name: stream, f"__{name}__": stream})

"""What a command reads, what it writes, and the status that it ends with."""

import os
import select
from enum import IntEnum

from cellblock.errors import CellblockError, InvalidRequest, StorageError, TooLarge
from cellblock.sanitiser import sanitise

STDIN, STDOUT, STDERR = 0, 1, 2


class Exit(IntEnum):
    """From 124 up, these are the numbers that `timeout` and the shell use."""

    OK = 0
    FAILED = 1
    USAGE = 2
    TIMEOUT = 124
    BROKEN = 125
    CANCELLED = 130
    READER_GONE = 141  # What a shell reports for any program whose pipe was closed.

    @classmethod
    def after(cls, status: str) -> "Exit":
        """The one for a result's `status`. An error and a death are both FAILED."""
        known = {"ok": cls.OK, "timeout": cls.TIMEOUT, "cancelled": cls.CANCELLED}
        return known.get(status, cls.FAILED)


class Cancelled(CellblockError):
    """A signal ended the command before it had a response to show."""

    code = "cancelled"


class ReaderGone(Exception):
    """The pipe was closed, as `head` does. Typer would turn a BrokenPipeError into status 1."""


def read(path: str, limit: int) -> str:
    """A file's text, or for `-` that of standard input."""
    name = "standard input" if path == "-" else path
    try:
        with open(
            STDIN if path == "-" else path, encoding="utf-8-sig", closefd=path != "-"
        ) as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"Cannot read {name}: it is not UTF-8. Save it as UTF-8.") from None
    if len(text) > limit:
        raise TooLarge(f"Cannot read {name}: it is longer than the limit, {limit:,} characters.")
    return text


def write(descriptor: int, data: bytes) -> None:
    """Unbuffered, so that the two streams keep their order when they share a pipe."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Whoever shares the descriptor made it non-blocking.
            select.select([], [descriptor], [])
        except (BrokenPipeError, ConnectionResetError):
            raise ReaderGone from None
        except OSError as error:
            raise StorageError(f"Cannot write the output: {error.strerror}.") from None


def out(text: str, descriptor: int = STDOUT) -> None:
    if text:
        write(descriptor, sanitise(text).removesuffix("\n").encode() + b"\n")


def note(text: str) -> None:
    out(text, STDERR)


def one_line(text: str) -> str:
    return " ".join(sanitise(text.replace("\r", " ")).split())


def table(*rows: tuple[object, ...]) -> str:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

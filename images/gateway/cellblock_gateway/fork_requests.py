"""What the gateway asks of the fork server, of a kernel or of a checkpoint.

The fork server answers each request once, under its number. A fork is answered on its own socket.
"""

from dataclasses import dataclass
from typing import get_args

import orjson


@dataclass
class NewTag:
    """Answered with a tag, whose processes are left alive until it is ended."""


@dataclass
class Wait:
    """Answered, with the cause, once this process has ended and all with its tag are killed."""

    pid: int
    tag: int


@dataclass
class Signal:
    """Send a signal to the group that this process leads."""

    pid: int
    tag: int
    number: int


@dataclass
class End:
    """Kill every process that has this tag."""

    tag: int


@dataclass
class PairRescueCopy:
    """This process, which is waited for, may be dropped for memory while that kernel lives."""

    pid: int
    tag: int
    kernel_pid: int


@dataclass
class RemoveFolders:
    """Delete a session's private folders, in the background."""

    scratch_id: str


@dataclass
class ForkKernel:
    """Sent to the fork server or to a checkpoint, with a socket and the two pipes for output.

    It is answered on that socket, by the new kernel with its pid or else with a refusal.
    """

    scratch_id: str
    tag: int = 0  # This and the marker are filled in on the way.
    marker: str = ""
    skips_preload: bool = False  # Not to wait for the libraries to be preloaded.
    is_new_session: bool = False  # A checkpoint's child that is to live beside its origin.


@dataclass
class ForkCopy:
    """Sent to a kernel, with a socket, to leave a checkpoint. It is answered like `ForkKernel`."""

    tag: int = 0
    is_for_new_session: bool = False  # The session is about to be forked from it.


Request = NewTag | Wait | Signal | End | PairRescueCopy | RemoveFolders | ForkKernel | ForkCopy
_KINDS = {kind.__name__: kind for kind in get_args(Request)}


def encode(request: Request, number: int = 0) -> bytes:
    return orjson.dumps([number, type(request).__name__, request])


def decode(data: bytes) -> tuple[int, Request]:
    number, kind, fields = orjson.loads(data)
    return number, _KINDS[kind](**fields)

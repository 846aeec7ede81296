"""What the gateway asks of the command server, and what it hears back."""

from dataclasses import dataclass

import orjson

from cellblock_gateway.protocol import Command, OutboxRequest

# A shell's exit codes.
CANNOT_RUN, NOT_FOUND = 126, 127


@dataclass
class SendOutbox:
    """With one descriptor, to which the answer is written."""

    folder: str
    request: OutboxRequest


@dataclass
class Spawn:
    """With three descriptors, for the standard streams. It is answered with an `Exit`."""

    tag: int
    scratch_id: str
    command: Command


@dataclass
class Kill:
    """Kill a command's first process. The fork server sees to the others."""

    tag: int


@dataclass
class Exit:
    """A command's first process has ended. While `has_survivors`, another `Exit` is to come."""

    tag: int
    code: int
    has_survivors: bool


Request = SendOutbox | Spawn | Kill


def encode(message: Request | Exit) -> list[bytes]:
    return [type(message).__name__.encode(), orjson.dumps(message)]


def decode(packet: list[bytes]) -> Request | Exit:
    fields = orjson.loads(packet[1])
    match packet[0]:
        case b"SendOutbox":
            return SendOutbox(fields["folder"], OutboxRequest(**fields["request"]))
        case b"Spawn":
            return Spawn(fields["tag"], fields["scratch_id"], Command(**fields["command"]))
        case b"Kill":
            return Kill(**fields)
    return Exit(**fields)

"""Carries a kernel's Jupyter messages to the gateway, in order with what it has printed."""

import json
import os
import re
import sys
import threading
import uuid
from contextlib import suppress
from typing import Any

import orjson
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session

from cellblock_gateway.channel import MAX_PACKET, Channel, header, start_mark
from cellblock_gateway.kernel.signals import Signals

JSON_TYPES = ("json", "/x-xcsh-status")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Messenger(Session):
    """A `Session` on a private socket, which needs neither signatures nor ZeroMQ."""

    signals: Signals

    def connect(self, channel: Channel, marker: bytes) -> None:
        """Send over `channel` from now on, with `marker` in both pipes before each packet."""
        self.channel = channel
        self.marker = marker
        self.pipes = (os.dup(1), os.dup(2))  # Code may redirect 1 and 2.
        self.owner = os.getpid()
        self._id = uuid.uuid4().hex
        self._lock = threading.RLock()
        self._held: list[bytes] = []

    def disconnect(self) -> None:
        """Close the socket and its own copies of the pipes, as a fork must."""
        self.channel.socket.close()
        for pipe in self.pipes:
            os.close(pipe)

    def feed_identities(self, msg_list: Any, copy: bool = True) -> tuple[list[bytes], Any]:
        """There are no ZeroMQ identities to split off."""
        return [], msg_list

    def deserialize(self, msg_list: Any, content: bool = True, copy: bool = True) -> dict[str, Any]:
        """A message from its four JSON parts. There is no signature to check."""
        own, parent, metadata, body = map(orjson.loads, msg_list)
        return {
            "header": own,
            "msg_id": own["msg_id"],
            "msg_type": own["msg_type"],
            "parent_header": parent,
            "metadata": metadata,
            "content": body,
            "buffers": [],
        }

    def msg(  # type: ignore[override]
        self,
        msg_type: str,
        content: dict[str, Any] | None = None,
        parent: dict[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """A new message, whose header is quicker to make than Jupyter's."""
        own = header(msg_type, self._id)
        return {
            "header": own,
            "msg_id": own["msg_id"],
            "msg_type": msg_type,
            "parent_header": parent.get("header", parent) if parent else {},
            "metadata": metadata or {},
            "content": content or {},
        }

    def send(
        self,
        stream: object,
        msg_or_type: dict[str, Any] | str,
        content: dict[str, Any] | None = None,
        parent: dict[str, Any] | None = None,
        *_: object,
        metadata: dict[str, Any] | None = None,
        **__: object,
    ) -> dict[str, Any]:
        """Send a message to the gateway, behind all that has been printed so far."""
        message = msg_or_type
        if isinstance(message, str):
            message = self.msg(message, content, parent, metadata=metadata)
        kind, content = message["header"]["msg_type"], message["content"]
        if os.getpid() != self.owner:
            # A forked child's packets would interleave with the kernel's.
            if kind == "display_data":
                print(content["data"].get("text/plain", ""))
            return message

        parts = [_dump(message[key]) for key in ("header", "parent_header", "metadata")]
        parts.append(_dump_exactly(content) if _displays_json(content) else _dump(content))
        if len(parts[3]) > MAX_PACKET - (16 << 20):
            parts[3] = _set_aside(content, parts[3])
        is_idle = kind == "status" and content.get("execution_state") == "idle"
        route = b"idle" if is_idle else _channel_of(kind)
        with self._lock, self.signals.held_for_sending():  # No handler may cut a packet in two.
            self._held += [route, *parts]
            if route != b"shell":  # A reply is followed at once by `idle`, and goes in its packet.
                self._flush()
        return message

    def announce_start(self) -> None:
        """Through a pipe, where it does not wake the gateway and yet outlives a crash."""
        os.write(self.pipes[0], start_mark(self.marker))

    def _flush(self) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(AttributeError, OSError, ValueError, RuntimeError):  # Code closed it.
                stream.flush()  # type: ignore[union-attr]
        try:
            packet, self._held = self._held, []
            for pipe in self.pipes:
                os.write(pipe, self.marker)
            self.channel.send(packet)
        except OSError:
            os._exit(1)  # Code closed the descriptors, and nothing can be answered any more.


def _channel_of(kind: str) -> bytes:
    if kind.endswith("_reply"):
        return b"shell"
    return b"stdin" if kind == "input_request" else b"iopub"


def _dump(value: Any) -> bytes:
    try:
        return orjson.dumps(value, json_default)
    except TypeError:  # A lone surrogate, an integer past 64 bits, or a key that is no string.
        return _dump_exactly(value)


def _dump_exactly(value: Any) -> bytes:
    """Slower than orjson, which would write NaN and infinity as null."""
    text = json.dumps(value, default=_as_json, ensure_ascii=False)
    return _SURROGATE.sub("\ufffd", text).encode()


def _as_json(value: object) -> Any:
    try:
        return json_default(value)
    except TypeError:  # orjson also knows dataclasses, enums and UUIDs.
        return orjson.loads(orjson.dumps(value, json_default))


def _displays_json(content: dict[str, Any]) -> bool:
    """Whether it has a cell's own JSON, which a status event is too."""
    forms = content.get("data")
    return isinstance(forms, dict) and any(str(mime).endswith(JSON_TYPES) for mime in forms)


def _set_aside(content: dict[str, Any], packed: bytes) -> bytes:
    """Turn an output that no packet can hold into a file, which becomes an artifact."""
    name = f"output-{uuid.uuid4().hex[:8]}.json"
    with open(os.path.join(os.environ.get("ARTIFACTS", "."), name), "wb") as file:
        file.write(packed)
    note = f"[An output of {len(packed)} bytes was saved as {name}]"
    short = {"data": {"text/plain": note}, "evalue": note, "traceback": [note], "payload": []}
    return _dump(content | {key: value for key, value in short.items() if key in content})

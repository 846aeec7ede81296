"""Merges a kernel's two pipes and its messages into one ordered run of Jupyter messages.

Before each packet the kernel writes a marker into both pipes. Text ahead of the marker goes out
before the packet, and text behind it waits. Nothing is read faster than the client takes it, and
nothing between requests, so a writer that outruns its reader blocks on a full pipe.

A cell's start is only a mark in a pipe. The client is told of it unless the cell has ended by the
time that it is read, so a quick cell wakes the gateway and the client once each.
"""

import asyncio
import codecs
import fcntl
import itertools
import os
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from cellblock_gateway.channel import start_mark
from cellblock_gateway.gateway.forks import Fork
from cellblock_gateway.gateway.link import settle

Message = tuple[str, list[bytes]]  # A channel; and header, parent, metadata and content.

PIPE_SIZE = 1 << 19
# Printing goes much faster when each line does not wake the gateway.
GATHER_SECONDS = 0.002
CHANNELS = {b"shell": "shell", b"stdin": "stdin", b"iopub": "iopub", b"idle": "iopub"}

# No pipe holds more than this, so one read empties it and never cuts a marker in two.
_scratch = memoryview(bytearray(1 << 20))
_published = itertools.count()


def publication(kind: str, content: Any, parent: bytes = b"{}", metadata: Any = None) -> Message:
    header = {
        "msg_id": f"gateway_{next(_published)}",
        "msg_type": kind,
        "username": "gateway",
        "session": "gateway",
        "date": datetime.now(UTC),
        "version": "5.3",
    }
    return "iopub", [
        orjson.dumps(header),
        parent,
        orjson.dumps(metadata or {}),
        orjson.dumps(content),
    ]


class Pipe:
    def __init__(self, name: str, marker: bytes) -> None:
        self.name = name
        self.descriptor, self.write_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        with suppress(PermissionError):  # Past the user's quota, the usual 64 KiB will do.
            fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, PIPE_SIZE >> 3 * (name == "stderr"))
        self.at_marker = self.at_end = self.saw_a_start = False
        self._marker, self._start_mark = marker, start_mark(marker)
        self._rest = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self) -> str:
        """The text that has come, up to the next marker."""
        if self.at_marker:
            return ""
        data = self._rest
        if self._marker not in data:
            with suppress(BlockingIOError):
                size = os.readv(self.descriptor, [_scratch])
                self.at_end = not size
                data += _scratch[:size]
        self._rest = b""
        # Looking for one byte is many times faster, and text never holds this one.
        if self._marker[0] in data:
            data, marker, self._rest = data.partition(self._marker)
            self.at_marker = bool(marker)
            if self._start_mark in data:
                data, self.saw_a_start = data.replace(self._start_mark, b""), True
        return self._decoder.decode(data, self.at_end)

    def finish(self) -> str:
        """Give up on a character that the cell left incomplete."""
        return self._decoder.decode(b"", True)


class Relay:
    def __init__(self) -> None:
        self.marker = b"\xff" + secrets.token_bytes(15)
        self.pipes = (Pipe("stdout", self.marker), Pipe("stderr", self.marker))
        self.unanswered: deque[list[bytes]] = deque()  # Requests, oldest first.
        self._loop = asyncio.get_running_loop()
        self._woken = self._loop.create_future()

    def expect(self, request: list[bytes]) -> None:
        self.unanswered.append(request)
        settle(self._woken)

    async def run(
        self,
        fork: Fork,
        deliver: Callable[[list[Message]], Awaitable[None]],
        on_idle: Callable[[], None],
    ) -> None:
        """Relay until the kernel's socket closes or its process ends."""
        fork.ended.add_done_callback(lambda _: settle(self._woken))
        link = fork.link.socket.fileno()
        gather = False
        while True:
            ended = fork.ended.done()
            if not self.unanswered and not ended:
                await self._wait([], None)
                gather = True
                continue
            if gather and not ended:
                await self._wait([link], GATHER_SECONDS)
            try:
                packet = fork.link.poll()
            except EOFError:
                return
            messages = self._printed(Pipe.take)
            size = sum(len(parts[3]) for _, parts in messages)
            if packet:
                messages += self._unpack(packet, on_idle)
            messages[:0] = self._opening()
            if ended and not packet:
                await deliver(messages)
                return
            if messages:
                await deliver(messages)
                gather = size < PIPE_SIZE // 8
            elif not packet:
                open_pipes = [p.descriptor for p in self.pipes if not (p.at_marker or p.at_end)]
                await self._wait([link, *open_pipes], None)
                gather = False

    def last_words(self) -> list[Message]:
        """What a dead kernel left in its pipes."""
        messages = []
        for _ in range(2):  # It may have died between a marker and its packet.
            for pipe in self.pipes:
                pipe.at_marker = False
            messages += self._printed(Pipe.take)
        return self._opening() + messages + self._printed(Pipe.finish)

    def close(self) -> None:
        for pipe in self.pipes:
            os.close(pipe.descriptor)

    def _opening(self) -> list[Message]:
        stdout = self.pipes[0]
        if not (stdout.saw_a_start and self.unanswered):
            return []
        stdout.saw_a_start = False
        header, _, _, content = self.unanswered[0]
        return [
            publication("status", {"execution_state": "busy"}, header),
            publication("execute_input", orjson.Fragment(content), header),
        ]

    def _printed(self, read: Callable[[Pipe], str]) -> list[Message]:
        # Reading stderr first means that it never overtakes stdout that was written before it.
        texts = [(pipe.name, read(pipe)) for pipe in reversed(self.pipes)]
        parent = self.unanswered[0][0] if self.unanswered else b"{}"
        return [
            publication("stream", {"name": name, "text": text}, parent)
            for name, text in reversed(texts)
            if text
        ]

    def _unpack(self, packet: list[bytes], on_idle: Callable[[], None]) -> list[Message]:
        for pipe in self.pipes:
            pipe.at_marker = False
        messages = []
        routes = packet[::5]
        if b"idle" in routes and self.unanswered:
            messages = self._printed(Pipe.finish)
            self.unanswered.popleft()
            self.pipes[0].saw_a_start = False
            on_idle()
        return messages + [
            (CHANNELS[route], packet[5 * index + 1 : 5 * index + 5])
            for index, route in enumerate(routes)
            if route in CHANNELS
        ]

    async def _wait(self, descriptors: list[int], seconds: float | None) -> None:
        woken = self._woken = self._loop.create_future()
        timer = self._loop.call_later(seconds, settle, woken) if seconds else None
        for descriptor in descriptors:
            self._loop.add_reader(descriptor, settle, woken)
        try:
            await woken
        finally:
            for descriptor in descriptors:
                self._loop.remove_reader(descriptor)
            if timer:
                timer.cancel()

"""Merges a kernel's two pipes and its messages into one ordered run of Jupyter messages.

Before each packet the kernel writes a marker into both pipes. Text ahead of the marker goes out
before the packet, and text behind it waits. Nothing is read faster than the client takes it, and
nothing between requests, so a writer that outruns its reader blocks on a full pipe.

A cell's start is only a mark in a pipe. The client is told of it unless the cell has ended by the
time that it is read, so a quick cell wakes the gateway and the client once each.
"""

import asyncio
import os
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import orjson

from cellblock_gateway.channel import header
from cellblock_gateway.protocol import METADATA_KEY, CellReport
from cellblock_gateway.server.forks import Fork
from cellblock_gateway.server.link import settle
from cellblock_gateway.server.pipe import PIPE_SIZE, Pipe

Message = tuple[str, list[bytes]]  # A channel; and header, parent, metadata and content.

# Printing goes much faster when each line does not wake the gateway.
GATHER_SECONDS = 0.002
CHANNELS = {b"shell": "shell", b"stdin": "stdin", b"iopub": "iopub", b"idle": "iopub"}


def publication(kind: str, content: Any, parent: bytes = b"{}", metadata: Any = None) -> Message:
    own, details, body = map(orjson.dumps, (header(kind, "gateway"), metadata or {}, content))
    return "iopub", [own, parent, details, body]


class Relay:
    """One for each kernel process. It owns the pipes, and the marker that the kernel is given."""

    def __init__(self) -> None:
        self.marker = b"\xff" + secrets.token_bytes(15)
        self.pipes = (Pipe("stdout", self.marker), Pipe("stderr", self.marker))
        self.unanswered: deque[list[bytes]] = deque()  # Requests, oldest first.
        self._loop = asyncio.get_running_loop()
        self._woken = self._loop.create_future()

    def expect(self, request: list[bytes]) -> None:
        """Note a request that is being sent. Output is read until all have been answered."""
        self.unanswered.append(request)
        settle(self._woken)

    async def run(
        self,
        fork: Fork,
        deliver: Callable[[list[Message]], Awaitable[None]],
        on_cell_end: Callable[[], CellReport],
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
                messages += self._unpack(packet, on_cell_end)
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

    def remaining_output(self) -> list[Message]:
        """What a dead kernel left in its pipes."""
        messages = []
        for _ in range(2):  # It may have died between a marker and its packet.
            for pipe in self.pipes:
                pipe.at_marker = False
            messages += self._printed(Pipe.take)
        return self._opening() + messages + self._printed(Pipe.finish)

    def close(self) -> None:
        """Close the pipes' reading ends, once `run` has ended."""
        for pipe in self.pipes:
            os.close(pipe.descriptor)

    def _opening(self) -> list[Message]:
        stdout = self.pipes[0]
        if not (stdout.saw_a_start and self.unanswered):
            return []
        stdout.saw_a_start = False
        request, _, _, content = self.unanswered[0]
        return [
            publication("status", {"execution_state": "busy"}, request),
            publication("execute_input", orjson.Fragment(content), request),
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

    def _unpack(self, packet: list[bytes], on_cell_end: Callable[[], CellReport]) -> list[Message]:
        for pipe in self.pipes:
            pipe.at_marker = False
        messages = []
        routes = packet[::5]
        if b"idle" in routes and self.unanswered:
            messages = self._printed(Pipe.finish)
            self.unanswered.popleft()
            self.pipes[0].saw_a_start = False
            metadata_of_idle = 5 * routes.index(b"idle") + 3
            if metadata_of_idle < len(packet):
                packet[metadata_of_idle] = orjson.dumps({METADATA_KEY: on_cell_end()})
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

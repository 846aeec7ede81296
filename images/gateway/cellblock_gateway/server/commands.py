"""The gateway's view of the command server, and of the processes that it starts."""

import asyncio
import fcntl
import os
import secrets
import sys
import termios
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress

from cellblock_gateway import volume
from cellblock_gateway.commands.requests import Exit, Kill, Spawn, decode, encode
from cellblock_gateway.fork_requests import End, NewTag, RemoveFolders
from cellblock_gateway.protocol import Cause, Command, Ending
from cellblock_gateway.server.forks import ForkServerClient
from cellblock_gateway.server.link import Link, settle

BLOCK = 1 << 18
# Between reads of what a background process prints, which goes nowhere.
DISCARD_PAUSE_SECONDS = 0.01


class CommandServerClient:
    """Asks the command server for processes, and passes each exit on to its `Process`."""

    def __init__(self, link: Link, fork_server: ForkServerClient) -> None:
        self.link, self.fork_server = link, fork_server
        self._processes: dict[int, Process] = {}  # By tag, until nothing of one is left.
        self._listener = asyncio.get_event_loop().create_task(self._listen())

    @property
    def has_processes(self) -> bool:
        """Whether any command has a process left, be it one in the background."""
        return bool(self._processes)

    async def spawn(self, command: Command, scratch_id: str, *, streams: int) -> "Process":
        """With one output stream, standard error goes into standard output. Raises OSError."""
        process = Process(self, await self.fork_server.ask(NewTag()), scratch_id)
        try:
            theirs = process.open_pipes(streams)
        except OSError:
            self.fork_server.ask(End(process.tag))
            raise
        self._processes[process.tag] = process
        self.link.send(encode(Spawn(process.tag, scratch_id, command)), theirs)
        return process

    async def _listen(self) -> None:
        while True:
            news = decode(await self.link.arrival())
            assert isinstance(news, Exit)
            self._processes[news.tag].take_exit(news)
            if not news.has_survivors:
                del self._processes[news.tag]


class Process:
    """A command. It has ended when its first process has, as in a shell.

    What it left in the background lives on, unless it was stopped. Its user calls `release` once
    done with it, and its folders go when both that has happened and no process of it is left.
    """

    def __init__(self, server: CommandServerClient, tag: int, scratch_id: str) -> None:
        self.tag, self.scratch_id = tag, scratch_id
        self._server, self._loop = server, asyncio.get_running_loop()
        self._exited: asyncio.Future[int] = self._loop.create_future()
        self._cause = Cause.EXIT
        self._stdin: int | None = None
        self._outputs: list[int] = []
        self._writing = asyncio.Lock()
        self._users = {"processes", "caller"}
        self._discarding: list[asyncio.Task[None]] = []

    def open_pipes(self, streams: int) -> list[int]:
        """Returns the process's three ends."""
        with ExitStack() as unless_all_open:

            def pipe(mode: int) -> tuple[int, int]:
                ends = os.pipe()
                for end in ends:
                    unless_all_open.callback(os.close, end)
                os.fchmod(ends[0], mode)  # Or code, whose uid is another, had no /dev/stdout.
                return ends

            stdin, self._stdin = pipe(0o644)
            theirs = [stdin]
            for _ in range(streams):
                ours, output = pipe(0o622)
                self._outputs.append(ours)
                theirs.append(output)
            if streams == 1:
                theirs.append(os.dup(theirs[1]))
            unless_all_open.pop_all()
        for descriptor in (self._stdin, *self._outputs):
            os.set_blocking(descriptor, False)
        return theirs

    async def write(self, data: bytes) -> bool:
        """Wait until standard input has taken `data`. False if it is closed."""
        async with self._writing:
            rest = memoryview(data)
            while rest and self._stdin is not None and not self._exited.done():
                try:
                    rest = rest[os.write(self._stdin, rest) :]
                except BlockingIOError:
                    await self._ready(self._stdin, self._loop.add_writer, self._loop.remove_writer)
                except BrokenPipeError:
                    break
            return not rest

    async def close_stdin(self) -> None:
        """Give the command the end of its input, once earlier writes have gone."""
        async with self._writing:
            if self._stdin is not None:
                os.close(self._stdin)
            self._stdin = None

    async def read(self, stream: int) -> AsyncIterator[bytes]:
        """All that the stream carries until the command ends, though another process holds it."""
        pipe = self._outputs[stream]
        while not self._exited.done():
            try:
                block = os.read(pipe, BLOCK)
            except BlockingIOError:
                await self._ready(pipe, self._loop.add_reader, self._loop.remove_reader)
                continue
            if not block:
                return
            yield block
            await asyncio.sleep(0)  # A flood must not keep the gateway from its other work.
        left = int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
        if left:
            yield os.read(pipe, left)

    def stop(self, cause: Cause) -> None:
        """Kill it, with all that it started. The first cause stands."""
        if not self._exited.done() and self._cause is Cause.EXIT:
            self._cause = cause
            self._server.link.send(encode(Kill(self.tag)))

    async def wait(self) -> Ending:
        """Until it has ended. If it was stopped, what it left in the background is killed too."""
        code = await asyncio.shield(self._exited)
        if self._cause is not Cause.EXIT:
            await self.kill_survivors()
        return Ending(self._cause, code, volume.mark())

    async def kill_survivors(self) -> None:
        """Kill whatever the command has left running."""
        if "processes" in self._users:
            await self._server.fork_server.ask(End(self.tag))

    async def close_pipes(self) -> None:
        """Once it has ended and been read."""
        await self.close_stdin()
        self._discarding = [asyncio.create_task(self._discard(pipe)) for pipe in self._outputs]

    def release(self) -> None:
        """The caller has no more use for it. What it left running goes on."""
        self._done_with("caller")

    def take_exit(self, news: Exit) -> None:
        """Hear from the command server that the first process, or the last, has ended."""
        if not self._exited.done():
            self._exited.set_result(news.code)
        if not news.has_survivors:
            self._server.fork_server.ask(End(self.tag))
            self._done_with("processes")

    def _done_with(self, user: str) -> None:
        self._users.discard(user)
        if not self._users:
            self._server.fork_server.ask(RemoveFolders(self.scratch_id))

    async def _discard(self, pipe: int) -> None:
        """A closed pipe would kill a server that was left running, the next time that it logs."""
        while "processes" in self._users:
            with suppress(BlockingIOError):
                if not os.read(pipe, BLOCK):
                    break
            await asyncio.sleep(DISCARD_PAUSE_SECONDS)
        os.close(pipe)

    async def _ready(
        self, descriptor: int, add: Callable[..., object], remove: Callable[[int], object]
    ) -> None:
        """Until the descriptor is ready, or the command has ended."""
        ready: asyncio.Future[None] = self._loop.create_future()

        def wake(_: object = None) -> None:
            settle(ready)

        add(descriptor, wake)
        self._exited.add_done_callback(wake)
        try:
            await ready
        finally:
            self._exited.remove_done_callback(wake)
            remove(descriptor)


def new_scratch_id() -> str:
    return secrets.token_hex(8)

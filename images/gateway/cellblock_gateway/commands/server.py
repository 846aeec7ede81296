"""Forks a process for each of the gateway's requests. It stays small, so that a fork is quick."""

import gc
import os
import select
import signal
import socket
import traceback
from contextlib import suppress

from cellblock_gateway.channel import Channel
from cellblock_gateway.commands import outbox, program
from cellblock_gateway.commands.requests import (
    CANNOT_RUN,
    Exit,
    Kill,
    SendOutbox,
    Spawn,
    decode,
    encode,
)
from cellblock_gateway.system import environment, linux, process_tags


class CommandServer:
    """The parent of every command, and the reaper of whatever one leaves in the background."""

    def __init__(self, link: socket.socket) -> None:
        self._gateway = Channel(link)
        self._running: dict[int, int] = {}  # The tag of each command, by its pid.
        self._survived: dict[int, int] = {}  # The exit code of each that left processes, by tag.

    def serve(self) -> None:
        """Carry out the gateway's requests, and tell it of each exit, until it has gone."""
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        wake_up, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        while True:
            readable, _, _ = select.select([self._gateway.socket.fileno(), wake_up], [], [])
            while packet := self._gateway.poll():
                match decode(packet):
                    case Spawn() as request:
                        self._spawn(request, self._gateway.take_descriptors(3))
                    case SendOutbox() as request:
                        self._send_outbox(request, *self._gateway.take_descriptors(1))
                    case Kill(tag):
                        self._kill(tag)
            if wake_up in readable:
                os.read(wake_up, 1 << 16)
                self._reap()

    def _spawn(self, request: Spawn, streams: list[int]) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            os.write(streams[2], f"cellblock: no process could be started: {error}\n".encode())
            self._gateway.send(encode(Exit(request.tag, CANNOT_RUN, False)))
        else:
            if pid == 0:
                program.become(request, streams)
            self._running[pid] = request.tag
        for descriptor in streams:
            os.close(descriptor)

    def _send_outbox(self, request: SendOutbox, pipe: int) -> None:
        try:
            if os.fork() == 0:
                try:
                    with open(pipe, "wb") as out:
                        outbox.send(request.folder, request.request, out)
                finally:
                    os._exit(0)
        except OSError:
            traceback.print_exc()
        os.close(pipe)

    def _kill(self, tag: int) -> None:
        for pid in [pid for pid, its_tag in self._running.items() if its_tag == tag]:
            os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        ended: dict[int, int] = {}
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] in self._running:
                    code = os.waitstatus_to_exitcode(child[1])
                    ended[self._running.pop(child[0])] = code if code >= 0 else 128 - code
        # Whatever a command leaves behind becomes a child of this process, or is below one.
        alive = {tag for _, tag in process_tags.processes()} if _has_children() else set()
        for tag, code in (self._survived | ended).items():
            if tag in ended or tag not in alive:
                self._gateway.send(encode(Exit(tag, code, tag in alive)))
        self._survived = {t: code for t, code in (self._survived | ended).items() if t in alive}


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def main(link: socket.socket) -> None:
    environment.prepare()
    gc.freeze()
    gc.enable()
    CommandServer(link).serve()

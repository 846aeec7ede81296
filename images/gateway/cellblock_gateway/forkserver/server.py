"""Answers the gateway's requests: fork a kernel, signal it, wait for it, end it."""

import gc
import os
import select
import signal
import socket
import sys
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from cellblock_gateway.channel import Channel
from cellblock_gateway.forkserver import folders, preload
from cellblock_gateway.forkserver.shared_memory import SharedMemory
from cellblock_gateway.forkserver.watchdog import Watchdog
from cellblock_gateway.kernel import forksafety
from cellblock_gateway.system import linux, process_tags

# Preloading would hold up the gateway's start and the first kernel, so it waits this long for them.
FIRST_KERNEL_SECONDS = 2
REMEMBERED_EXITS = 4096


class Watched(NamedTuple):
    request: int
    tag: int
    is_rescue: bool


class ForkServer:
    def __init__(
        self, link: socket.socket, preloader: preload.Preloader, shared_memory: SharedMemory
    ) -> None:
        self._shared_memory = shared_memory
        self._gateway = Channel(link)
        self._preloader = preloader
        self._watchdog = Watchdog()
        self._last_tag = process_tags.FIRST
        self._live: set[int] = set()
        self._watched: dict[int, Watched] = {}
        self._causes: dict[int, str] = {}
        self._exits: dict[tuple[int, int | None], int] = {}

    def serve(self) -> tuple[dict[str, Any], list[int]]:
        """Returns only in a forked child, with the request that made it and its descriptors."""
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        wake_up, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        next_patrol, preload_by = 0.0, time.monotonic() + FIRST_KERNEL_SECONDS
        while True:
            while packet := self._gateway.poll():
                request = orjson.loads(packet[0])
                if request["op"] != "fork":
                    getattr(self, f"_{request.pop('op')}")(**request)
                elif descriptors := self._fork(request):
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for descriptor in (wake_up, alarm, self._gateway.socket.detach()):
                        os.close(descriptor)
                    return request, descriptors
            self._reap()
            if time.monotonic() >= next_patrol:
                self._patrol()
                next_patrol = time.monotonic() + self._watchdog.period
            patience = self._watchdog.period if self._live or self._preloader.steps else None
            watched = [self._gateway.socket.fileno(), wake_up]
            readable, _, _ = select.select(watched, [], [], patience)
            is_overdue = time.monotonic() > preload_by
            if wake_up in readable:
                os.read(wake_up, 1 << 16)
            elif self._preloader.steps and not readable and (self._live or is_overdue):
                self._preloader.step()

    def _fork(self, request: dict[str, Any]) -> list[int] | None:
        # Only the very first kernel may hurry, since it then has to load its own libraries.
        in_a_hurry = request["in_a_hurry"] and request["tag"] == process_tags.FIRST - 1
        while self._preloader.steps and not in_a_hurry:
            self._preloader.step()
        descriptors = self._gateway.take_descriptors(3)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of threads that OpenBLAS has ended.
                if not os.fork():
                    return descriptors
        except OSError as error:
            Channel(socket.socket(fileno=descriptors.pop(0))).tell(refused=str(error))
        for descriptor in descriptors:
            os.close(descriptor)
        return None

    def _enrol(self, request: int) -> None:
        self._last_tag -= 1
        self._live.add(self._last_tag)
        self._gateway.tell(request=request, answer=self._last_tag)

    def _wait(self, request: int, pid: int, tag: int, is_rescue: bool) -> None:
        self._watched[pid] = Watched(request, tag, is_rescue)
        if (pid, tag) in self._exits:
            self._report(pid, self._exits[pid, tag])

    def _signal(self, request: int, pid: int, tag: int, number: int) -> None:
        if process_tags.of(pid) == tag:
            with suppress(ProcessLookupError):
                os.killpg(pid, number)
        self._gateway.tell(request=request, answer=None)

    def _end(self, request: int, tag: int) -> None:
        self._sweep(tag, "it was killed")
        self._gateway.tell(request=request, answer=None)

    def _clean(self, request: int, family: str) -> None:
        self._gateway.tell(request=request, answer=None)
        folders.remove(family)
        self._shared_memory.free_abandoned()

    def _sweep(self, tag: int, cause: str) -> None:
        """Kill every process whose tag is not live. They are stopped first, so that none forks."""
        self._live.discard(tag)
        if any(watched.tag == tag for watched in self._watched.values()):
            self._causes.setdefault(tag, cause)
        stopped: set[int] = set()
        while (
            found := {pid for pid, worn in process_tags.processes() if worn not in self._live}
            - stopped
        ):
            _signal_all(found, signal.SIGSTOP)
            stopped |= found
        _signal_all(stopped, signal.SIGKILL)

    def _strays(self) -> set[int]:
        return {pid for pid, tag in process_tags.processes() if tag not in self._live}

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid, tag = child.si_pid, process_tags.of(child.si_pid)
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if pid in self._watched:
                    self._report(pid, code)
                    continue
                self._exits[pid, tag] = code  # The gateway may be about to ask.
                if len(self._exits) > REMEMBERED_EXITS:
                    del self._exits[next(iter(self._exits))]

    def _report(self, pid: int, code: int) -> None:
        request, tag, _ = self._watched.pop(pid)
        cause = self._causes.pop(tag, None)
        if code != -signal.SIGKILL:
            cause = None  # It had ended by itself before it was swept.
        elif cause in (None, "it was killed"):
            cause = self._watchdog.explain_sigkill() or cause
        if tag in self._live:
            self._sweep(tag, "")
        self._gateway.tell(request=request, answer=cause or _describe(code))

    def _patrol(self) -> None:
        self._shared_memory.patrol()
        copies = {pid: watched.tag for pid, watched in self._watched.items() if watched.is_rescue}
        for tag, cause in self._watchdog.victims(copies):
            self._sweep(tag, cause)


def _signal_all(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _describe(code: int) -> str:
    if code >= 0:
        return f"it ended with exit code {code}"
    name = signal.Signals(-code).name if -code in signal.Signals else str(-code)
    return f"it was ended by signal {name} ({signal.strsignal(-code)})"


def main(link: socket.socket, shared_memory: int) -> None:
    modules = os.environ.get("CELLBLOCK_PRELOAD", "").replace(",", " ").split()
    preload.prepare_environment()
    folders.remove_leftovers()

    from cellblock_gateway.kernel.process import KernelProcess

    process = KernelProcess()
    preloader = preload.Preloader(modules)
    request, descriptors = ForkServer(link, preloader, SharedMemory(shared_memory)).serve()

    os.close(shared_memory)
    gc.enable()
    process.preloaded = preloader.packages
    process_tags.assign(request["tag"])
    linux.prctl(linux.PR_SET_DUMPABLE, 1)  # setuid() took away the kernel's own /proc files.
    forksafety.reopen(preloader.open_files)
    folders.move_in(request["family"])
    if random := sys.modules.get("numpy.random"):
        random.seed()  # The standard library's generator does this by itself.
    process.attach(request["marker"], descriptors)
    process.run()

"""Answers the gateway's requests: fork a kernel, signal it, wait for it, end it."""

import gc
import os
import select
import signal
import socket
import sys
import time
import warnings
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from cellblock_gateway import fork_requests
from cellblock_gateway.channel import Channel
from cellblock_gateway.fork_requests import (
    End,
    ForkKernel,
    NewTag,
    PairRescueCopy,
    RemoveFolders,
    Request,
    Signal,
    Wait,
)
from cellblock_gateway.forkserver import folders, preload
from cellblock_gateway.forkserver.janitor import Janitor
from cellblock_gateway.forkserver.shared_memory import SharedMemory
from cellblock_gateway.forkserver.watchdog import Watchdog
from cellblock_gateway.kernel import forksafety
from cellblock_gateway.lists import split_list
from cellblock_gateway.system import linux, process_tags

# Preloading would hold up the gateway's start and the first kernel, so it waits this long for them.
FIRST_KERNEL_SECONDS = 2
REMEMBERED_EXITS = 4096
KILLED = "it was killed"


class Waiter(NamedTuple):
    """A `Wait` that is not yet answered."""

    number: int
    tag: int


class ForkServer:
    """The parent of every kernel and checkpoint, and the reaper of all that they start.

    It has one thread, so that its forks are safe, and so nothing that it does may take long. A
    process may live only while its tag is live: whenever a tag ends, all others are killed.
    """

    def __init__(
        self,
        link: socket.socket,
        preloader: preload.Preloader,
        janitor: Janitor,
        shared_memory: SharedMemory,
    ) -> None:
        self._gateway = Channel(link)
        self._requests: deque[tuple[int, Request]] = deque()
        self._preloader = preloader
        self._janitor = janitor
        self._shared_memory = shared_memory
        self._watchdog = Watchdog()
        self._last_tag = process_tags.FIRST
        self._live_tags: set[int] = set()
        self._waiters: dict[int, Waiter] = {}  # By pid.
        self._causes: dict[int, str] = {}  # Why each tag was ended, until that is reported.
        self._exit_codes: dict[tuple[int, int | None], int] = {}  # By pid and tag.

    def serve(self) -> tuple[ForkKernel, list[int]]:
        """Returns only in a forked child, with the request that made it and its descriptors."""
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        wake_up, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        next_patrol, preload_by = 0.0, time.monotonic() + FIRST_KERNEL_SECONDS
        while True:
            self._read_requests()
            while self._requests:
                number, request = self._requests.popleft()
                if not isinstance(request, ForkKernel):
                    self._answer(number, request)
                elif descriptors := self._fork(request):
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    of_later_kernels = self._gateway.take_descriptors(sys.maxsize)
                    link = self._gateway.socket.detach()
                    for descriptor in (wake_up, alarm, link, *of_later_kernels):
                        os.close(descriptor)
                    self._janitor.close()
                    return request, descriptors
            self._reap()
            if time.monotonic() >= next_patrol:
                self._patrol()
                next_patrol = time.monotonic() + self._watchdog.period
            timeout = self._watchdog.period if self._live_tags or self._preloader.steps else None
            watched = [self._gateway.socket.fileno(), wake_up]
            readable, _, _ = select.select(watched, [], [], timeout)
            may_preload = self._live_tags or time.monotonic() > preload_by
            if wake_up in readable:
                os.read(wake_up, 1 << 16)
            elif self._preloader.steps and not readable and may_preload:
                self._preloader.step(self._read_requests)

    def _read_requests(self) -> None:
        """A signal is sent at once, even in the middle of preloading: the first kernel is running
        by then, and would be killed if its interrupt came late. Other requests wait their turn."""
        while packet := self._gateway.poll():
            number, request = fork_requests.decode(packet[0])
            if isinstance(request, Signal):
                self._answer(number, request)
            else:
                self._requests.append((number, request))

    def _answer(self, number: int, request: Request) -> None:
        answer = None
        match request:
            case NewTag():
                answer = self._last_tag = self._last_tag - 1
                self._live_tags.add(answer)
            case Wait(pid, tag):
                self._waiters[pid] = Waiter(number, tag)
                if (pid, tag) in self._exit_codes:
                    self._report_exit(pid, self._exit_codes[pid, tag])
                return
            case Signal(pid, tag, signal_number):
                if process_tags.of(pid) == tag:
                    with suppress(ProcessLookupError):
                        os.killpg(pid, signal_number)
            case End(tag):
                self._end(tag, KILLED)
            case PairRescueCopy(pid, tag, kernel_pid):
                if pid in self._waiters and process_tags.of(pid) == tag:
                    self._watchdog.pair(pid, tag, kernel_pid)
            case RemoveFolders(scratch_id):
                self._janitor.remove(scratch_id)
                self._shared_memory.free_abandoned()
            case _:
                raise TypeError(f"{request} is not for the fork server.")
        self._gateway.send_json(request=number, answer=answer)

    def _fork(self, request: ForkKernel) -> list[int] | None:
        """Returns the request's descriptors in the child, and None here."""
        # Only the very first kernel may hurry, since it then has to load its own libraries.
        skips_preload = request.skips_preload and request.tag == process_tags.FIRST - 1
        while self._preloader.steps and not skips_preload:
            self._preloader.step(self._read_requests)
        descriptors = self._gateway.take_descriptors(3)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of threads that OpenBLAS has ended.
                if not os.fork():
                    return descriptors
        except OSError as error:
            Channel(socket.socket(fileno=descriptors.pop(0))).send_json(refused=str(error))
        for descriptor in descriptors:
            os.close(descriptor)
        return None

    def _patrol(self) -> None:
        for tag, cause in self._watchdog.victims():
            self._end(tag, cause)
        self._shared_memory.patrol()

    def _end(self, tag: int, cause: str) -> None:
        """Kill every process whose tag is not live. They are stopped first, so that none forks."""
        self._live_tags.discard(tag)
        if any(waiter.tag == tag for waiter in self._waiters.values()):
            self._causes.setdefault(tag, cause)
        stopped: set[int] = set()
        while found := self._strays() - stopped:
            _signal_all(found, signal.SIGSTOP)
            stopped |= found
        _signal_all(stopped, signal.SIGKILL)

    def _strays(self) -> set[int]:
        return {pid for pid, tag in process_tags.processes() if tag not in self._live_tags}

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            # A child is first looked at and left, since its tag goes when it is reaped.
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid, tag = child.si_pid, process_tags.of(child.si_pid)
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if pid in self._waiters:
                    self._report_exit(pid, code)
                    continue
                self._exit_codes[pid, tag] = code  # The gateway may be about to ask.
                if len(self._exit_codes) > REMEMBERED_EXITS:
                    del self._exit_codes[next(iter(self._exit_codes))]

    def _report_exit(self, pid: int, code: int) -> None:
        number, tag = self._waiters.pop(pid)
        cause = self._causes.pop(tag, None)
        if code != -signal.SIGKILL:
            cause = None  # It had ended by itself before its tag was ended.
        elif cause in (None, KILLED):
            cause = self._watchdog.explain_sigkill(pid) or cause
        self._watchdog.forget(pid)
        if tag in self._live_tags:
            self._end(tag, KILLED)
        self._gateway.send_json(request=number, answer=cause or _describe(code))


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
    """Serve the gateway. Each child leaves `serve`, and goes on from there as a kernel."""
    modules = split_list(os.environ.get("CELLBLOCK_PRELOAD", ""))
    preload.prepare_environment()
    janitor = Janitor()

    from cellblock_gateway.kernel.process import KernelProcess

    process = KernelProcess()
    preloader = preload.Preloader(modules)
    server = ForkServer(link, preloader, janitor, SharedMemory(shared_memory))
    request, descriptors = server.serve()

    os.close(shared_memory)
    gc.enable()
    process.preloaded = preloader.packages
    process_tags.assign(request.tag)
    linux.prctl(linux.PR_SET_DUMPABLE, 1)  # setuid() took away the kernel's own /proc files.
    forksafety.reopen(preloader.open_files)
    folders.move_in(request.scratch_id)
    if random := sys.modules.get("numpy.random"):
        random.seed()  # The standard library's generator does this by itself.
    process.attach(request.marker, descriptors)
    process.run()

"""A kernel's life as a process: take requests, leave checkpoints, start afresh when stale."""

import asyncio
import contextvars
import logging
import os
import site
import socket
import sys
import traceback
from collections import deque
from contextlib import suppress
from typing import NoReturn

from traitlets.config import Config

from cellblock_gateway import fork_requests
from cellblock_gateway.channel import Channel
from cellblock_gateway.fork_requests import ForkCopy
from cellblock_gateway.forkserver import shared_memory
from cellblock_gateway.kernel import copies, libraries, locales, streams
from cellblock_gateway.kernel.kernel import Kernel
from cellblock_gateway.kernel.loop import Loop
from cellblock_gateway.kernel.messenger import Messenger
from cellblock_gateway.kernel.signals import OWN_TASK, Signals
from cellblock_gateway.system.oom_score import OwnRank

# Variables that Python or a preloaded library has already read.
READ_AT_START = (
    *("PYTHON", "IPYTHON", "LD_", "GLIBC_", "MALLOC_", "OMP_", "OPENBLAS_", "MKL_", "NPY_"),
    *("NUMPY_", "PANDAS_", "ARROW_", "JE_", "MPL", "MATPLOTLIB"),
)
PACKAGES = "/packages/lib/python{}.{}/site-packages".format(*sys.version_info)


class KernelProcess:
    """Built once in the fork server. Each fork of that calls `attach`, and then `run`."""

    def __init__(self) -> None:
        streams.install()
        libraries.install()
        sys.argv = [""]
        self.preloaded: set[str] = set()
        self._loop = Loop()
        self._messenger = Messenger()
        self._messenger.signals = Signals(self._loop)
        self._kernel: Kernel = Kernel.instance(
            session=self._messenger,
            user_ns=None,  # As ipykernel's application has it, so `__main__` is a plain module.
            log=logging.Logger("kernel", logging.ERROR),
            config=Config(
                HistoryManager={"enabled": False, "hist_file": ":memory:"},
                InteractiveShell={"colors": "nocolor"},
            ),
        )
        self._kernel.leave_if_stale = self._leave_if_stale  # type: ignore[attr-defined]
        # All cells share one context, or `decimal.getcontext().prec = 50` would not last.
        self._context = contextvars.copy_context()
        self._requests: deque[list[bytes]] = deque()
        self._answering: asyncio.Task[None] | None = None
        self._checkpoint_request: ForkCopy | None = None
        self._is_stale = False

    def attach(self, marker: str, descriptors: list[int]) -> None:
        """Become the kernel behind a socket and two pipes."""
        link, stdout, stderr = descriptors
        os.setsid()
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        self.resume(marker, link)
        self._messenger.channel.send_json(pid=os.getpid())

    def resume(self, marker: str, link: int) -> None:
        """Take requests from the socket `link`, in a process whose output pipes are in place."""
        self._messenger.connect(Channel(socket.socket(fileno=link)), bytes.fromhex(marker))
        self._kernel.oom_rank = OwnRank()
        self._kernel.hold_signals()
        self._loop.renew_wake_up()
        self._loop.add_reader(link, self._take_requests)
        asyncio.set_event_loop(self._loop)

    def run(self) -> NoReturn:
        """Serve requests for ever. A checkpoint is forked here, while the loop is stopped."""
        while True:
            self._loop.call_soon(self._take_requests)
            try:
                self._loop.run_forever()
            except (KeyboardInterrupt, SystemExit):
                pass  # From a task that a cell left running.
            except Exception:  # From a signal handler, while a cell awaits.
                with suppress(Exception):
                    traceback.print_exc(limit=-1)
            # Forks are made out here, since asyncio forgets its running loop in a child.
            if request := self._checkpoint_request:
                self._checkpoint_request = None
                [link] = self._messenger.channel.take_descriptors(1)
                if woken := copies.leave_copy(self._kernel, self._loop, request, link):
                    self.attach(woken.marker, woken.descriptors)

    def _take_requests(self) -> None:
        try:
            while not self._checkpoint_request and (packet := self._messenger.channel.poll()):
                if len(packet) == 1:
                    _, request = fork_requests.decode(packet[0])
                    assert isinstance(request, ForkCopy)
                    self._checkpoint_request = request
                    self._loop.stop()
                else:
                    self._requests.append(packet)
        except EOFError:
            os._exit(1)
        # One task answers them all. A cell may run the loop itself, and a second task could not
        # enter the context that the cell is in.
        if self._requests and (self._answering is None or self._answering.done()):
            self._answering = self._loop.create_task(
                self._answer_requests(), name=OWN_TASK, context=self._context
            )

    async def _answer_requests(self) -> None:
        while self._requests and not self._is_stale:
            await self._kernel.shell_main(None, self._requests.popleft())
        if self._is_stale:
            link = self._messenger.channel.socket
            link.set_inheritable(True)
            arguments = [self._messenger.marker.hex(), str(link.fileno())]
            os.execv(sys.executable, [sys.executable, "-P", "-m", __package__, *arguments])

    def _leave_if_stale(self, changed_variables: list[str]) -> bool:
        """Called as a session starts. If what is preloaded would differ from what this session
        would load for itself, a new interpreter takes over once the request is answered."""
        shared_memory.mark_session()
        locales.adopt(changed_variables)
        if PACKAGES not in sys.path:
            # As in Jupyter, "" finds modules in whichever folder a cell has moved to.
            first_site = sys.path.index(site.getsitepackages()[0])
            sys.path[first_site:first_site] = ["", PACKAGES]
            site.addsitedir(PACKAGES)
        self._is_stale = any(name.startswith(READ_AT_START) for name in changed_variables) or any(
            self._shadows_a_library(folder) for folder in (".", PACKAGES)
        )
        return self._is_stale

    def _shadows_a_library(self, folder: str) -> bool:
        try:
            names = set(os.listdir(folder)) if self.preloaded else set()
        except OSError:
            return False
        return "matplotlibrc" in names or any(
            f"{name}.py" in names
            or (name in names and os.path.exists(f"{folder}/{name}/__init__.py"))
            for name in self.preloaded
        )

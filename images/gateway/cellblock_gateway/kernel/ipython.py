"""ipykernel and IPython, adjusted for a kernel that has one thread and keeps no output."""

import asyncio
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from traitlets import Type

from cellblock_gateway.kernel.messenger import Messenger

# When memory runs out, Linux picks the running kernel over a larger one that is idle.
RUNNING_OOM_SCORE, IDLE_OOM_SCORE = b"1000", b"100"


class ValueHook(ZMQShellDisplayHook):
    """Keeps `_`, `__` and `___`, and lets every older value go."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.do_full_cache = 0

    def log_output(self, format_dict: dict[str, Any]) -> None:
        pass


class Shell(ZMQInteractiveShell):
    displayhook_class = Type(ValueHook)

    def init_environment(self) -> None:
        os.environ.update(TERM="dumb", PAGER="cat", GIT_PAGER="cat")

    def _tee(self, channel: str) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # IPython would keep a copy of all that is printed.

    def _format_exception_for_storage(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}


class Kernel(IPythonKernel):
    shell_class = Type(Shell)
    session: Messenger
    oom_score_file: int

    def __init__(self, **options: Any) -> None:
        super().__init__(_execute_sleep=0.0, **options)
        # do_execute asks this thread, which we do not have, whether it may handle interrupts.
        self.shell_channel_thread = SimpleNamespace(parent_thread=threading.main_thread())
        self._executing = self._interrupted = False
        self._awaited: asyncio.Future[Any] | None = None

    @property
    def _supports_kernel_subshells(self) -> bool:
        return False

    def pre_handler_hook(self) -> None:
        self._interrupted = False
        signal.signal(signal.SIGINT, self.on_interrupt)

    def post_handler_hook(self) -> None:
        signal.signal(signal.SIGINT, self.on_interrupt)  # The cell may have put in its own.

    def on_interrupt(self, *_: object) -> None:
        """Stop the cell, whether it is about to start, blocks or awaits. Otherwise do nothing."""
        self._interrupted = True
        if not self._executing:
            return
        if self.session.sender == threading.get_ident():
            self.session.interrupt_is_due = True
            return
        if self._awaited and os.getpid() == self.session.pid:
            loop = self._awaited.get_loop()
            running = asyncio.current_task(loop)
            if running is not self._awaited:
                loop.call_soon_threadsafe(self._awaited.cancel)
            if running is None:
                return
        raise KeyboardInterrupt

    @contextmanager
    def _cancel_on_sigint(self, future: asyncio.Future[Any]) -> Iterator[None]:
        self._awaited = future
        try:
            yield
        finally:
            self._awaited = None

    async def do_execute(self, code: str, silent: bool, **options: Any) -> Any:  # type: ignore[override]
        assert self.shell is not None
        # Only run_cell resets this, and a cell that awaits does not go through it.
        self.shell._last_traceback_during_displayhook = False
        os.write(self.oom_score_file, RUNNING_OOM_SCORE)
        try:
            try:
                self._executing = True
                if self._interrupted:
                    raise KeyboardInterrupt
                return await super().do_execute(code, silent, **options)
            finally:
                self._executing = False
        except (KeyboardInterrupt, asyncio.CancelledError):
            return {"status": "error", "ename": "KeyboardInterrupt", "evalue": "", "traceback": []}
        finally:
            if os.getpid() != self.session.pid:
                os._exit(0)  # The cell forked, and this is the child running off its end.
            os.write(self.oom_score_file, IDLE_OOM_SCORE)

    def _input_request(self, prompt: str, ident: Any, parent: Any, password: bool = False) -> str:
        """Nobody can answer, so the request is only announced."""
        self.session.send(None, "input_request", {"prompt": prompt, "password": password}, parent)
        raise EOFError

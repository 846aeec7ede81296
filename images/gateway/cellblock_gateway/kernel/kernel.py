"""ipykernel's kernel, adjusted for a process with one thread and interrupts that always land."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

from ipykernel.ipkernel import IPythonKernel
from IPython.core.interactiveshell import ExecutionResult
from traitlets import Type

from cellblock_gateway.kernel import streams
from cellblock_gateway.kernel.messenger import Messenger
from cellblock_gateway.kernel.shell import Shell
from cellblock_gateway.system.oom_score import OwnRank


class Kernel(IPythonKernel):
    """Answers Jupyter's shell requests. One is made before any fork, and each fork inherits it."""

    shell_class = Type(Shell)
    shell: Shell
    session: Messenger
    oom_rank: OwnRank

    def __init__(self, **options: Any) -> None:
        super().__init__(_execute_sleep=0.0, **options)
        self._cell: asyncio.Task[Any] | None = None  # While one is running.

    def pre_handler_hook(self) -> None:
        """`do_execute` sees to signals."""

    post_handler_hook = pre_handler_hook

    def hold_signals(self) -> None:
        """Keep signals from the session's handlers until a cell runs, and take SIGINT as ours."""
        self.session.signals.hold(always={signal.SIGINT: self._on_interrupt})

    def _on_interrupt(self, *_: object) -> None:
        """Stop the cell, whether it blocks or awaits. With none running, do nothing."""
        if not (cell := self._cell):
            return
        if not cell.get_coro().cr_running:  # type: ignore[union-attr]
            loop = cell.get_loop()
            loop.call_soon_threadsafe(lambda: cell is self._cell and cell.cancel())
            if asyncio.current_task(loop) is None:  # Otherwise another task is holding the loop.
                return
        raise KeyboardInterrupt

    async def do_execute(  # type: ignore[override]
        self, code: str, silent: bool, store_history: bool, allow_stdin: bool, user_expressions: Any
    ) -> dict[str, Any]:
        """ipykernel's own runs an awaiting cell in a task that blocking code makes deaf to
        interrupts, and transforms every cell twice."""
        shell: Any = self.shell
        shell._last_traceback, shell._last_traceback_during_displayhook = None, False
        shell.swallowed_an_error = False
        self._forward_input(allow_stdin)
        self.oom_rank.set_running()
        try:
            try:
                self._cell = asyncio.current_task()
                self.session.signals.release()
                result = await self._run_cell(code, silent, store_history)
                error = (
                    result.error_in_exec
                    if result.error_before_exec is None
                    else result.error_before_exec
                )
            finally:
                self._cell = None
                self.hold_signals()
        except BaseException as escaped:
            self._cell, error = None, escaped
            self.hold_signals()  # A handler may have raised in the middle of the first try.
        if os.getpid() != self.session.owner:
            _end_child(error)
        self.oom_rank.set_idle()
        self._restore_input()
        streams.mend(self.session.pipes)
        failed = error is not None or shell._last_traceback_during_displayhook
        if shell.swallowed_an_error:  # A notebook goes on, as it would in Jupyter.
            failed = failed or not self.get_parent()["metadata"]["cellblock"].get("notebook")
        reply = {
            "status": "error" if failed else "ok",
            "execution_count": shell.execution_count - 1,
            "user_expressions": {} if failed else shell.user_expressions(user_expressions),
            "payload": shell.payload_manager.read_payload(),
        }
        if reply["payload"]:
            shell.payload_manager.clear_payload()
        if failed:
            reply |= {"ename": type(error).__name__, "evalue": _message(error), "traceback": []}
        return reply

    async def _run_cell(self, code: str, silent: bool, store_history: bool) -> ExecutionResult:
        shell, result = self.shell, None
        try:
            transformed, failure = shell.transform_cell(code), None
        except Exception:
            transformed, failure = code, sys.exc_info()
        try:
            result = await shell.run_cell_async(
                code,
                store_history,
                silent,
                transformed_cell=transformed,
                preprocessing_exc_tuple=failure,
            )
            return result
        finally:
            shell.events.trigger("post_execute")
            if not silent:
                shell.events.trigger("post_run_cell", result)

    def _publish_status(self, status: str, channel: str, parent: Any = None) -> None:
        if status != "busy":  # The gateway says that, for a cell that lasts.
            super()._publish_status(status, channel, parent)

    def _publish_execute_input(self, *_: object) -> None:
        self.session.announce_start()

    def _input_request(self, prompt: str, ident: Any, parent: Any, password: bool = False) -> str:
        """Nobody can answer, so the request is only announced."""
        self.session.send(None, "input_request", {"prompt": prompt, "password": password}, parent)
        raise EOFError


def _end_child(error: BaseException | None) -> NoReturn:
    """The cell forked, and this is the child at its end. It exits as it would from a script."""
    with suppress(Exception):
        sys.stdout.flush()
    code = error.code if isinstance(error, SystemExit) else error
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _message(error: BaseException | None) -> str:
    try:
        return str(error)[:2000]  # The whole of it has gone out in an `error` message.
    except Exception:
        return ""

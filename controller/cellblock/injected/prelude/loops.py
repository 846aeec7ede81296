"""Lets a cell run an event loop, as a script may. This file runs in the kernel.

A cell is a task of the kernel's own loop, which is what `await` and `create_task` need, and asyncio
refuses to run a loop from inside a task. So while a cell runs one, its task steps out of sight.
"""

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def allow_nested_loops(shell: Any) -> None:
    loop: Any = asyncio.get_running_loop()
    cell_task = None

    def note_the_task() -> None:
        nonlocal cell_task
        cell_task = asyncio.current_task(loop)

    def nested(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def run_from_a_cell(*arguments: Any, **options: Any) -> Any:
            task = asyncio.current_task(loop) if asyncio._get_running_loop() is loop else None
            if task is None or task is not cell_task:
                return run(*arguments, **options)
            with _stepped_out(loop, task, runs_again=loop in arguments[:1]):
                return run(*arguments, **options)

        return run_from_a_cell

    def run_until_complete(future: Any) -> Any:
        task = asyncio.ensure_future(future, loop=loop)
        try:
            return type(loop).run_until_complete(loop, task)
        finally:
            task.cancel()  # If it was interrupted, it would go on after its cell.

    shell.events.register("pre_execute", note_the_task)
    runner = getattr(asyncio, "Runner", None)  # It came with Python 3.11.
    base = asyncio.BaseEventLoop
    entries = [(asyncio, "run"), (base, "run_until_complete"), (base, "run_forever")]
    for owner, name in entries + ([(runner, "run")] if runner else []):
        setattr(owner, name, nested(getattr(owner, name)))
    loop.run_until_complete = run_until_complete
    loop.close = lambda: None  # Scripts end by closing the loop that `get_event_loop` gave them.


@contextmanager
def _stepped_out(loop: Any, task: Any, runs_again: bool) -> Iterator[None]:
    thread, waiting = loop._thread_id, len(loop._ready)
    asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        if runs_again:
            loop._thread_id = None  # That is how a loop knows that it is running.
        yield
    finally:
        loop._thread_id = thread
        asyncio._set_running_loop(loop)
        asyncio._enter_task(loop, task)
        asyncio.set_event_loop(loop)
        # The round that the cell is in has counted its callbacks, and they may have run since.
        for _ in range(waiting - len(loop._ready)):
            loop.call_soon(lambda: None)

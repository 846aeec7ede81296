"""Keeps a cell's signal handlers, which may raise at any moment, out of the kernel's own work."""

import asyncio
import os
import threading
import traceback

# `signal` wraps these to turn each answer into an enum, which makes every display a tenth slower.
from _signal import getsignal, signal, valid_signals  # type: ignore[import-not-found]
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

Handler = Callable[[int, FrameType | None], object]
NUMBERS = tuple(valid_signals())
OWN_TASK = "cellblock"  # The name of each task in which the kernel answers a request.


class Signals:
    """While they are held, a stand-in notes each signal. Its handler runs on release, or else from
    the event loop. A signal mask would not do: another thread would take the signal, and Python
    would run the handler in the main one all the same."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._thread = threading.get_ident()
        self._are_held = self._is_sending = False
        self._handlers: dict[int, Handler] = {}
        self._due: dict[int, FrameType | None] = {}
        self._stand_in = self._note
        os.register_at_fork(after_in_child=self._release_in_a_session_s_child)

    def hold(self, always: dict[int, Handler] | None = None) -> None:
        """`always` has handlers that take the place of any that a cell has set."""
        for number, own in (always or {}).items():
            signal(number, own)
        for number, handler in zip(NUMBERS, map(getsignal, NUMBERS), strict=True):
            if callable(handler) and handler is not self._stand_in:
                self._handlers[number] = handler
                signal(number, self._stand_in)
        self._are_held = True

    def release(self) -> None:
        """Put the session's handlers back, and run those of the signals that came meanwhile."""
        self._are_held = False
        for number, handler in self._handlers.items():
            if getsignal(number) is self._stand_in:
                signal(number, handler)
        self._run_due()

    @contextmanager
    def held_for_sending(self) -> Iterator[None]:
        """Hold them for the block, so that no handler can cut a packet in two."""
        if threading.get_ident() != self._thread:
            yield
            return
        were_held = self._are_held
        try:
            self._is_sending = True
            if not were_held:
                self.hold()
            yield
        finally:
            self._is_sending = False
            if not were_held:
                self.release()
            elif self._due and self._is_in_a_session_s_task():
                self._run_due()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._due:
            self._loop.call_soon_threadsafe(self._run_from_the_loop)
        self._due[number] = frame
        if not self._is_sending and self._is_in_a_session_s_task():
            self._run_due()

    def _is_in_a_session_s_task(self) -> bool:
        task = asyncio.current_task(self._loop)
        return task is not None and task.get_name() != OWN_TASK

    def _release_in_a_session_s_child(self) -> None:
        """Kernels and checkpoints are forked by the main thread, outside the loop."""
        if self._loop.is_running() or threading.get_ident() != self._thread:
            self._due.clear()
            self.release()

    def _run_due(self) -> None:
        while self._due:
            number, frame = self._due.popitem()
            self._handlers[number](number, frame)

    def _run_from_the_loop(self) -> None:
        """Each handler runs once. One that is slower than its timer must not starve the loop."""
        due, self._due = self._due, {}
        for number, frame in due.items():
            try:
                self._handlers[number](number, frame)
            except BaseException:  # As when an alarm outlives its cell.
                with suppress(Exception):
                    traceback.print_exc(limit=-1)
        if self._are_held:
            self.hold()  # A handler may have set another.

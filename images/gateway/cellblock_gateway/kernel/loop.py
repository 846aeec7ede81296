"""The event loop on which cells run."""

import asyncio
import selectors
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Workers(ThreadPoolExecutor):
    """The threads behind `asyncio.to_thread`, which know whether they have work."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self.unfinished: set[Future[Any]] = set()

    def submit(self, /, *arguments: Any, **options: Any) -> Future[Any]:
        """Keep the future in `unfinished` until it is done."""
        future = super().submit(*arguments, **options)
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        return future


class Loop(asyncio.SelectorEventLoop):
    """An event loop that survives a fork. Unlike epoll, poll keeps no state that forks share."""

    def __init__(self) -> None:
        super().__init__(selectors.PollSelector())
        self.set_default_executor(Workers())

    def renew_wake_up(self: Any) -> None:
        """After a fork, make a new socket pair to be woken by. The old one is shared."""
        self._close_self_pipe()
        self._make_self_pipe()
        if self._signal_handlers:
            signal.set_wakeup_fd(self._csock.fileno())

    def end_idle_threads(self: Any) -> None:
        """End the default executor's threads if none has work, since they would prevent a fork."""
        workers = self._default_executor
        if isinstance(workers, Workers) and not workers.unfinished:
            workers.shutdown()
            self.set_default_executor(Workers())

    def descriptors(self: Any) -> list[int]:
        """The loop's own, which a check for open files must not take for the session's."""
        return [self._ssock.fileno(), self._csock.fileno()]

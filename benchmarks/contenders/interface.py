"""What a measure may ask of any contender."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from docker.models.containers import Container


class Lost(Exception):
    """Part of a cell's output never arrived."""


@dataclass
class Output:
    text: str
    pngs: Sequence[bytes] = ()


class Session(ABC):
    """An interpreter that keeps its variables between cells."""

    @abstractmethod
    async def run(self, code: str) -> Any:
        """Run a cell and return the contender's own kind of reply. This is what gets timed."""

    @abstractmethod
    async def read(self, reply: Any) -> Output:
        """All that the cell put out, for checking. Raises if the cell failed."""

    @abstractmethod
    async def close(self) -> None: ...


class Contender(ABC):
    show_plot = "plt.show()"

    def __init__(self) -> None:
        self._sessions: list[Session] = []

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def stop(self) -> None:
        """Leave nothing running, even after a start that failed."""

    @abstractmethod
    async def open(self) -> Session:
        """A new session, for the caller to close."""

    @abstractmethod
    def containers(self) -> list[Container]: ...

    async def open_untimed(self) -> Session:
        """Like `open`, by any shortcut that leaves the session's calls as they are."""
        return await self.open()

    async def session(self, timed: bool = True) -> Session:
        """A new session that lasts until `close_sessions`."""
        session = await (self.open() if timed else self.open_untimed())
        self._sessions.append(session)
        return session

    async def close_sessions(self) -> None:
        sessions, self._sessions = self._sessions, []
        await asyncio.gather(*(session.close() for session in sessions))

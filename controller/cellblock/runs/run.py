"""The one loop over cells, which a call and a notebook share."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from cellblock.cancellation import Stop
from cellblock.kernel.execution import Execution, Output
from cellblock.models.artifacts import Artifact
from cellblock.models.calls import CellError, CellResult, CellState, State, Status
from cellblock.models.notices import Notice
from cellblock.output.events import EventBuffer
from cellblock.runs import outcome
from cellblock.settings import Settings

ResultT = TypeVar("ResultT")
CellT = TypeVar("CellT", bound="CellUnderWay")


class CellUnderWay(Protocol):
    """`RunningCell` is one, and says how it is used."""

    execution: Execution

    def __aiter__(self) -> AsyncIterator[Output]: ...
    async def finish(self) -> None:
        """Let go of the cell, whether or not its outputs were read to the end."""


class Target(Protocol[CellT]):
    """Where cells run: a session, or with no Python a shell on the host."""

    async def send(self, code: str, stop: Stop, is_first: bool) -> CellT:
        """Begin a cell, which `stop` interrupts. Only one that `is_first` may be sent again."""

    def observe(self, output: Output) -> None:
        """Hear an output of the cell that was sent last."""

    async def settle(self, cell: CellT) -> bool:
        """Take in how the cell ended. True if it never ran, and is to be sent again."""


@dataclass
class Circumstances:
    """What a result says that does not come from its cells."""

    call: int = 0
    state: State = "kept"
    is_one_off: bool = True
    notices: list[Notice] = field(default_factory=list)
    files: list[Artifact] = field(default_factory=list)


class Run(ABC, Generic[ResultT]):
    """Cells in order, until one fails or `stop` is set. The rest are then skipped.

    A subclass says where the outputs go and what the result looks like. `code` has each cell's
    source by its index, and `seconds` is the limit for all of them, or in a notebook for each.
    """

    is_notebook = False  # Each cell has its own deadline, and fails only as it would in Jupyter.
    is_bash = False  # The one cell is a shell command.

    def __init__(
        self,
        code: dict[int, str],
        timeout: float | None,
        settings: Settings,
        events: EventBuffer | None,
    ) -> None:
        self.code, self.settings, self.events = code, settings, events
        self.seconds, self._asked_seconds = settings.timeout_for(timeout), timeout
        self.stop = Stop()
        self.status: Status = "ok"
        self.cells = [CellResult(index=index) for index in code]
        self.latest: CellResult | None = None  # The cell that began last.
        self.failed: CellResult | None = None
        self.last_execution = Execution(id="")

    @abstractmethod
    def begin_cell(self, cell: CellResult) -> None:
        """The outputs from now on are this cell's."""

    @abstractmethod
    async def take(self, output: Output) -> None:
        """Keep an output of the running cell."""

    @abstractmethod
    async def end_cell(self, execution: Execution) -> None:
        """The running cell has ended, in whatever way, and has no more outputs."""

    @property
    @abstractmethod
    def is_full(self) -> bool:
        """Whether no more output can be kept, which stops the run."""

    @abstractmethod
    async def finish(self, *, has_failed: bool) -> None:
        """No more cells will run. `has_failed` is true if there will be no result."""

    @abstractmethod
    def result(self, circumstances: Circumstances) -> ResultT:
        """Put the result together, once, after `finish`."""

    def may_fail(self, cell: CellResult) -> bool:
        """Whether the run goes on after this cell raises."""
        return False

    async def run_cells(self, target: Target[CellT]) -> None:
        """Returns only once no code is running."""
        try:
            deadline = nullcontext() if self.is_notebook else self.stop.after(self.seconds)
            with deadline, self.stop.watched(self.events.relax) if self.events else nullcontext():
                for cell in self.cells:
                    if self.status == "ok" and self.stop.reason:
                        self.status = outcome.stopped_status(self.stop)
                    if self.status == "ok":
                        await self._run_cell(cell, target)
                    else:
                        cell.status = "skipped"
                    await self._announce(cell)
        except BaseException:
            await self.finish(has_failed=True)
            raise
        await self.finish(has_failed=False)

    @property
    def summary(self) -> str:
        """Its first cell, by which a list of calls shows it."""
        return next(iter(self.code.values()), "")

    @property
    def error(self) -> CellError | None:
        """The exception that ended the run, or None if it ended in any other way."""
        if not self.failed or self.status != "error":
            return None
        return outcome.describe_error(self.last_execution, self.failed.index, self.settings)

    def outcome_notices(self) -> list[Notice]:
        """How the run ended, and what to do about it."""
        return outcome.clamp_notices(self._asked_seconds, self.seconds) + outcome.notices(
            self.status, self.last_execution, self.stop, self.seconds, self.settings
        )

    async def _run_cell(self, cell: CellResult, target: Target[CellT]) -> None:
        cell.status, began = "running", time.perf_counter()
        self.latest = cell
        await self._announce(cell)
        self.begin_cell(cell)
        with self.stop.after(self.seconds) if self.is_notebook else nullcontext():
            execution = self.last_execution = await self._execute(cell, target)
        await self.end_cell(execution)
        if self.is_full:
            self.stop.set("overflow")
        cell.duration = time.perf_counter() - began
        self.status = outcome.status_of(execution, self.stop)
        if self.status == "error" and self.may_fail(cell):
            self.status = "ok"
        if self.status == "ok":
            cell.status = "complete"
        else:
            cell.status, self.failed = "error", cell

    async def _execute(self, cell: CellResult, target: Target[CellT]) -> Execution:
        is_first = cell is self.cells[0]
        while True:
            running = await target.send(self.code[cell.index], self.stop, is_first)
            try:
                async for output in running:
                    target.observe(output)
                    await self.take(output)
                    if self.is_full:
                        self.stop.set("overflow")
            finally:
                await running.finish()
                is_due_again = await target.settle(running)
            if not is_due_again or self.stop.reason:
                return running.execution
            is_first = False

    async def _announce(self, cell: CellResult) -> None:
        if self.events:
            event = CellState(
                cell=cell.index, title=cell.title, status=cell.status, duration=cell.duration
            )
            await self.events.put(event)

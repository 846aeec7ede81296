"""Keeps a running notebook's outputs as Jupyter would store them."""

from typing import Any

from cellblock.artifacts.store import Store
from cellblock.kernel.execution import Output, Printed, Raised, Shown, Trouble
from cellblock.models.artifacts import Artifact
from cellblock.notebook.document import in_lines
from cellblock.output.cell_outputs import CellOutputs, Displays
from cellblock.output.sink import Sink
from cellblock.settings import Settings

# Past either size, a cell's output is its two ends and a pointer to an artifact.
MAX_CELL_BYTES = 8 << 20
MAX_RUN_BYTES = 64 << 20


class Recorder:
    """The outputs of each cell that has begun. One with too many goes on through a `Sink`."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.cells: dict[int, CellOutputs] = {}
        self.artifacts: list[Artifact] = []
        self.notices: list[str] = []
        self._store, self._settings = store, settings
        self._displays: Displays = {}
        self._counts: dict[int, int] = {}
        self._room = MAX_RUN_BYTES
        self._sink: Sink | None = None

    @property
    def is_full(self) -> bool:
        """Whether the running cell has printed more than even an artifact may hold."""
        return bool(self._sink and self._sink.is_full)

    def results(self) -> dict[int, dict[str, Any]]:
        """The fields to set in each of those cells."""
        results, count = {}, 0
        for index, cell in self.cells.items():
            # A cell whose kernel died has no count, and without one its outputs read as stale.
            count = self._counts.get(index, count + 1)
            results[index] = {"execution_count": count, "outputs": in_lines(cell.stored(count))}
        return results

    def begin_cell(self, index: int) -> None:
        """Outputs from now on belong to the cell at this index in the notebook."""
        self._index = index
        self._cell = self.cells[index] = CellOutputs(self._displays)

    async def take(self, output: Output) -> None:
        """Keep an output of the running cell, or pass it to the sink once there are too many."""
        if isinstance(output, Trouble):
            self.notices += {output.notice}.difference(self.notices)
        elif self._sink:
            if isinstance(output, Shown):
                self._cell.update(output)
            await self._sink.take(output)
        else:
            self._cell.take(output)
            limit = max(min(MAX_CELL_BYTES, self._room), self._settings.max_output_bytes)
            if self._cell.size > limit:
                await self._spill()

    async def end_cell(self, execution_count: int | None, error: Raised | None) -> None:
        """A cell that went through the sink is left with its excerpt, its notices and `error`."""
        if execution_count is not None:
            self._counts[self._index] = execution_count
        if sink := self._sink:
            await sink.end_cell()
            fields, self._sink = sink.finish(), None
            self.artifacts += fields["artifacts"]
            self.notices += sink.notices
            self._cell.outputs = [
                Printed("stdout", fields["text"]),
                Printed("stderr", "\n".join(sink.notices)),
            ]
            if error:
                self._cell.outputs.append(Raised(error.name[:200], error.value[:2000], []))
        self._room -= self._cell.size

    def discard(self) -> None:
        """Drop the unfinished artifact of a cell that never reached `end_cell`."""
        if self._sink:
            self._sink.discard()

    async def _spill(self) -> None:
        # With no room for media in a result, the sink stores every image as an artifact.
        self._sink = Sink(self._store, self._settings.model_copy(update={"max_media_bytes": 0}))
        self._sink.begin_cell()
        for kept in self._cell.outputs:
            await self._sink.take(kept)
        self._cell.clear()

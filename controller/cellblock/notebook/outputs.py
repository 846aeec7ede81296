"""Keeps a running notebook's outputs as Jupyter would store them."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from cellblock.artifacts.store import Store
from cellblock.kernel.execution import Cleared, Output, Printed, Raised, Shown, Trouble
from cellblock.models.artifacts import Artifact
from cellblock.notebook.document import lines
from cellblock.output.sink import Sink
from cellblock.settings import Settings

# Past either size, a cell's output is its tail and a pointer to an artifact.
MAX_CELL_BYTES = 8 << 20
MAX_RUN_BYTES = 64 << 20


@dataclass
class CellOutputs:
    outputs: list[Output] = field(default_factory=list)
    size: int = 0
    execution_count: int | None = None

    def stored(self) -> list[dict[str, Any]]:
        stored: list[dict[str, Any]] = []
        for output in self.outputs:
            match output:
                case Printed(name, text):
                    if not (stored and stored[-1].get("name") == name):
                        stored.append({"name": name, "output_type": "stream", "text": []})
                    stored[-1]["text"].append(text)
                case Shown(kind, data, metadata):
                    count = (
                        {"execution_count": self.execution_count}
                        if kind == "execute_result"
                        else {}
                    )
                    data = {mime: _split(mime, data[mime]) for mime in sorted(data)}
                    stored.append(
                        {"data": data, **count, "metadata": metadata, "output_type": kind}
                    )
                case Raised(name, value, traceback):
                    stored.append(
                        {
                            "ename": name,
                            "evalue": value,
                            "output_type": "error",
                            "traceback": traceback,
                        }
                    )
        for entry in stored:
            if "text" in entry:
                entry["text"] = lines("".join(entry["text"]))
        return stored


class Recorder:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.cells: dict[int, CellOutputs] = {}
        self.artifacts: list[Artifact] = []
        self.notices: list[str] = []
        self._store, self._settings = store, settings
        self._displays: dict[str, list[Shown]] = {}
        self._room = MAX_RUN_BYTES
        self._sink: Sink | None = None

    @property
    def is_full(self) -> bool:
        return bool(self._sink and self._sink.is_full)

    def begin_cell(self, index: int) -> None:
        self._cell = self.cells[index] = CellOutputs()
        self._clear_is_due = False

    async def take(self, output: Output) -> None:
        if isinstance(output, Trouble):
            self.notices += {output.notice}.difference(self.notices)
            return
        if isinstance(output, Shown):
            for earlier in self._displays.get(output.display_id or "", ()):
                earlier.data, earlier.metadata = output.data, output.metadata
            if output.kind in ("update_display_data", "page"):
                return
        if self._sink:
            await self._sink.take(output)
        elif isinstance(output, Cleared):
            self._clear_is_due = output.wait
            if not output.wait:
                self._clear()
        else:
            await self._keep(output)

    async def end_cell(self, execution_count: int | None, error: Raised | None) -> None:
        self._cell.execution_count = execution_count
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
        if self._sink:
            self._sink.discard()

    def _clear(self) -> None:
        for output in self._cell.outputs:
            if isinstance(output, Shown) and (same := self._displays.get(output.display_id or "")):
                same.pop()  # The running cell's are the last.
                if not same:
                    del self._displays[output.display_id or ""]
        self._cell.outputs, self._cell.size, self._clear_is_due = [], 0, False

    async def _keep(self, output: Printed | Shown | Raised) -> None:
        if self._clear_is_due:
            self._clear()
        self._cell.outputs.append(output)
        if isinstance(output, Shown) and output.display_id:
            self._displays.setdefault(output.display_id, []).append(output)
        self._cell.size += len(output.text if isinstance(output, Printed) else to_json(output))
        if self._cell.size > max(min(MAX_CELL_BYTES, self._room), self._settings.max_output_bytes):
            # With no room for media in a result, the sink stores every image as an artifact.
            self._sink = Sink(self._store, self._settings.model_copy(update={"max_media_bytes": 0}))
            self._sink.begin_cell()
            for kept in self._cell.outputs:
                await self._sink.take(kept)
            self._clear()


def _split(mime: str, value: Any) -> Any:
    is_text = mime.startswith("text/") or mime in ("image/svg+xml", "application/javascript")
    return lines(value) if is_text and isinstance(value, str) else value

"""A cell's outputs as Jupyter would show them, in the shape that a notebook stores."""

from itertools import groupby
from typing import Any

from pydantic_core import to_json

from cellblock.kernel.execution import Cleared, Output, Printed, Raised, Shown

OVERHEAD_BYTES = 100  # What an output takes in memory beside its text.

Displays = dict[str, list[Shown]]


class CellOutputs:
    """Honours `clear_output` and `update_display_data`. Its user bounds it, by `size`.

    Cells that are given the same `displays` can update each other's.
    """

    def __init__(self, displays: Displays) -> None:
        self.outputs: list[Printed | Shown | Raised] = []
        self.size = 0
        self._displays = displays
        self._clear_is_due = False

    def take(self, output: Output) -> None:
        """Keep an output, or apply it to the earlier ones if it updates or clears them."""
        if isinstance(output, Shown):
            self.update(output)
            if output.kind in ("update_display_data", "page"):
                return
        if isinstance(output, Cleared):
            self._clear_is_due = output.wait
            if not output.wait:
                self.clear()
        elif isinstance(output, Printed | Shown | Raised):
            self._keep(output)

    def update(self, shown: Shown) -> None:
        """Show this in the place of each earlier display that has its id."""
        for earlier in self._displays.get(shown.display_id or "", ()):
            earlier.data, earlier.metadata = shown.data, shown.metadata

    def clear(self) -> None:
        """Drop this cell's outputs. An update to one of its displays then finds nothing."""
        for output in self.outputs:
            if isinstance(output, Shown) and output.display_id in self._displays:
                same = self._displays[output.display_id]
                same.pop()  # The running cell's are the last.
                if not same:
                    del self._displays[output.display_id]
        self.outputs, self.size, self._clear_is_due = [], 0, False

    def stored(self, execution_count: int | None) -> list[dict[str, Any]]:
        """The `outputs` of a notebook's cell, with each text as one string."""
        stored: list[dict[str, Any]] = []
        for stream, outputs in groupby(self.outputs, lambda o: getattr(o, "stream", None)):
            if stream:
                text = "".join(each.text for each in outputs if isinstance(each, Printed))
                stored.append({"name": stream, "output_type": "stream", "text": text})
            else:
                stored += (_stored(output, execution_count) for output in outputs)
        return stored

    def _keep(self, output: Printed | Shown | Raised) -> None:
        if self._clear_is_due:
            self.clear()
        if isinstance(output, Shown) and output.display_id:
            # Updates change it, and others have been given the same object.
            output = Shown(output.kind, output.data, output.metadata, output.display_id)
            self._displays.setdefault(str(output.display_id), []).append(output)
        self.outputs.append(output)
        self.size += OVERHEAD_BYTES
        self.size += len(output.text if isinstance(output, Printed) else to_json(output))


def _stored(output: Output, execution_count: int | None) -> dict[str, Any]:
    """The keys are in Jupyter's order."""
    if isinstance(output, Raised):
        error = {"ename": output.name, "evalue": output.value}
        return error | {"output_type": "error", "traceback": output.traceback}
    assert isinstance(output, Shown)
    stored: dict[str, Any] = {"data": dict(sorted(output.data.items()))}
    if output.kind == "execute_result":
        stored["execution_count"] = execution_count
    return stored | {"metadata": output.metadata, "output_type": output.kind}

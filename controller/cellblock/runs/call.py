"""A call: the cells of an `execute` or a `bash` request, and their result."""

from typing_extensions import override

from cellblock.artifacts.store import Store
from cellblock.kernel.execution import Execution, Output
from cellblock.models.calls import BashRequest, CellResult, ExecuteRequest, Result
from cellblock.models.notices import Notice
from cellblock.output.events import EventBuffer
from cellblock.output.sink import Sink
from cellblock.runs.outbox import saved_notices
from cellblock.runs.outcome import MAX_ARTIFACTS_LISTED
from cellblock.runs.run import Circumstances, Run
from cellblock.sanitiser import sanitise
from cellblock.settings import Settings

STREAM_DROPPED = Notice(
    "stream_dropped", "The stream was not being read, so its last events were left out of it."
)


class Call(Run[Result]):
    """All of its cells share one deadline, and one `Sink` for their output."""

    def __init__(
        self,
        request: ExecuteRequest | BashRequest,
        settings: Settings,
        store: Store,
        events: EventBuffer | None,
    ) -> None:
        if isinstance(request, BashRequest):
            self.is_bash = True
            super().__init__({0: request.command}, request.timeout, settings, events)
        else:
            code = {index: cell.code for index, cell in enumerate(request.cells)}
            super().__init__(code, request.timeout, settings, events)
            for cell, asked in zip(self.cells, request.cells, strict=True):
                if asked.title:
                    cell.title = sanitise(asked.title)
        self._sink = Sink(store, settings, events)

    @override
    def begin_cell(self, cell: CellResult) -> None:
        heading = None
        if len(self.cells) > 1:
            heading = f"[{cell.index + 1}/{len(self.cells)}] {cell.title or ''}".strip()
        self._sink.begin_cell(heading)

    @override
    async def take(self, output: Output) -> None:
        await self._sink.take(output)

    @override
    async def end_cell(self, execution: Execution) -> None:
        await self._sink.end_cell()

    @property
    @override
    def is_full(self) -> bool:
        return self._sink.is_full

    @override
    async def finish(self, *, has_failed: bool) -> None:
        if has_failed:
            self._sink.discard()

    @override
    def result(self, circumstances: Circumstances) -> Result:
        fields = self._sink.finish()
        for cell in self.cells:
            if cell.status != "skipped":
                cell.text = self._sink.cell_text(cell.index)
        notices = self.outcome_notices()
        if self.failed and len(self.cells) > 1:
            notices.append(self._failed_cell_notice(self.failed, circumstances))
        notices += [*circumstances.notices, *self._sink.notices]
        if self.events and self.events.has_dropped:
            notices.append(STREAM_DROPPED)
        notices += saved_notices(circumstances.files)
        fields["artifacts"] += circumstances.files
        count = len(fields["artifacts"])
        if count > MAX_ARTIFACTS_LISTED:
            text = f"Only {MAX_ARTIFACTS_LISTED} of this call's {count} artifacts are listed."
            notices.append(Notice("artifacts_unlisted", text, total=count))
            del fields["artifacts"][MAX_ARTIFACTS_LISTED:]
        if notices:
            output = fields["text"].removesuffix("\n")
            fields["text"] = (f"{output}\n\n" if output else "") + "\n".join(notices) + "\n"
        return Result(
            ok=self.status == "ok",
            status=self.status,
            error=self.error,
            cells=self.cells,
            cancelled=self.status in ("timeout", "cancelled"),
            stdin_requested=self.last_execution.stdin_requested,
            call=circumstances.call,
            state=circumstances.state,
            notices=notices,
            **fields,
        )

    def _failed_cell_notice(self, cell: CellResult, circumstances: Circumstances) -> Notice:
        number, last = cell.index + 1, len(self.cells)
        sentences = [f"Cell {number} {'failed' if self.status == 'error' else 'did not finish'}."]
        if last == number + 1:
            sentences.append(f"Cell {last} did not run.")
        elif last > number:
            sentences.append(f"Cells {number + 1} to {last} did not run.")
        # After an error, any loss came before this call's first cell.
        is_kept = circumstances.state == "kept" or self.status == "error"
        if is_kept and not circumstances.is_one_off:
            which = f"only cell {number} needs"
            if last > number:
                which = f"only the cells from {number} on need"
            sentences.append(f"Earlier state is kept, so {which} to be sent again.")
        return Notice("cell_failed", " ".join(sentences), cell=cell.index, skipped=last - number)

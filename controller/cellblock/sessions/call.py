"""One call: its cells in order, under one deadline, and the result that tells what happened."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from cellblock.artifacts.store import Store
from cellblock.cancellation import Stop
from cellblock.injected import prelude
from cellblock.kernel.execution import Execution, Output
from cellblock.kernel.kernel import OnOutput
from cellblock.models.artifacts import Artifact
from cellblock.models.calls import (
    BashRequest,
    Cell,
    CellResult,
    CellState,
    ExecuteRequest,
    Result,
    State,
    Status,
)
from cellblock.output.feed import Feed
from cellblock.output.sink import Sink
from cellblock.sanitiser import sanitise
from cellblock.sessions.outcome import (
    MAX_ARTIFACTS_LISTED,
    describe_error,
    outcome_notices,
    status_of,
    stopped_status,
)
from cellblock.sessions.session import Session
from cellblock.settings import Settings

RunCell = Callable[[int, Stop, OnOutput], Awaitable[Execution]]

MAX_FILES_NAMED = 10


class Call:
    def __init__(
        self,
        request: ExecuteRequest | BashRequest,
        settings: Settings,
        store: Store,
        feed: Feed | None,
    ) -> None:
        self._is_bash = isinstance(request, BashRequest)
        cells = [Cell(request.command)] if isinstance(request, BashRequest) else request.cells
        self.code = [cell.code for cell in cells]
        self.stop = Stop()
        self.seconds = settings.timeout_for(request.timeout)
        self._settings, self._feed = settings, feed
        self._sink = Sink(store, settings, feed)
        self._cells = [
            CellResult(index=index, title=cell.title and sanitise(cell.title))
            for index, cell in enumerate(cells)
        ]
        self._status: Status = "ok"
        self._failed: CellResult | None = None
        self._last = Execution()
        self._is_one_off = False

    async def run(self, session: Session) -> None:
        def run_cell(index: int, stop: Stop, on_output: OnOutput) -> Awaitable[Execution]:
            code, label = self.code[index], f"call {session.record.calls}"
            return session.run(
                prelude.call("bash", command=code) if self._is_bash else code,
                stop,
                on_output,
                seconds=self.seconds,
                label=f"cell {index + 1} of {label}" if len(self.code) > 1 else label,
                is_first=index == 0,
                history=not self._is_bash,
            )

        self._is_one_off = session.is_one_off
        await self.run_with(run_cell)

    async def run_with(self, run_cell: RunCell) -> None:
        relaxing = self.stop.watched(self._feed.relax) if self._feed else nullcontext()
        try:
            with self.stop.after(self.seconds), relaxing:
                for cell in self._cells:
                    if self._status == "ok" and self.stop.reason:
                        self._status = stopped_status(self.stop)
                    if self._status == "ok":
                        await self._run_cell(cell, run_cell)
                    else:
                        cell.status = "skipped"
                    await self._announce(cell)
        except BaseException:
            self._sink.discard()
            raise

    def result(self, state: State, news: list[str], files: list[Artifact]) -> Result:
        fields = self._sink.finish()
        for cell in self._cells:
            if cell.status != "skipped":
                cell.text = self._sink.cell_text(cell.index)
        notices = outcome_notices(self._status, self._last, self.stop, self.seconds, self._settings)
        if self._failed and len(self._cells) > 1:
            notices.append(self._failed_cell_notice(self._failed, state))
        notices += [*news, *self._sink.notices]
        if self._feed and self._feed.has_dropped:
            notices.append("The stream was not being read, so its last events were left out of it.")
        notices += [f"Saved {f.name[:200]} as artifact://{f.id}" for f in files[:MAX_FILES_NAMED]]
        fields["artifacts"] += files
        if (count := len(fields["artifacts"])) > MAX_ARTIFACTS_LISTED:
            notices.append(
                f"Only {MAX_ARTIFACTS_LISTED} of this call's {count} artifacts are listed."
            )
            del fields["artifacts"][MAX_ARTIFACTS_LISTED:]
        if notices:
            output = fields["text"].removesuffix("\n")
            fields["text"] = (f"{output}\n\n" if output else "") + "\n".join(notices) + "\n"
        return Result(
            ok=self._status == "ok",
            status=self._status,
            error=self._failed
            and describe_error(self._status, self._last, self._failed.index, self._settings),
            cells=self._cells,
            cancelled=self._status in ("timeout", "cancelled"),
            stdin_requested=self._last.stdin_requested,
            state=state,
            notices=notices,
            **fields,
        )

    async def _run_cell(self, cell: CellResult, run_cell: RunCell) -> None:
        cell.status, began = "running", time.perf_counter()
        await self._announce(cell)
        heading = f"[{cell.index + 1}/{len(self._cells)}] {cell.title or ''}".strip()
        self._sink.begin_cell(heading if len(self._cells) > 1 else None)
        execution = self._last = await run_cell(cell.index, self.stop, self._take)
        await self._sink.end_cell()
        if self._sink.is_full:
            self.stop.set("overflow")
        cell.duration = time.perf_counter() - began
        self._status = status_of(execution, self.stop)
        cell.status = "complete" if self._status == "ok" else "error"
        self._failed = None if self._status == "ok" else cell

    async def _take(self, output: Output) -> None:
        await self._sink.take(output)
        if self._sink.is_full:
            self.stop.set("overflow")

    async def _announce(self, cell: CellResult) -> None:
        if self._feed:
            await self._feed.put(
                CellState(
                    cell=cell.index, title=cell.title, status=cell.status, duration=cell.duration
                )
            )

    def _failed_cell_notice(self, cell: CellResult, state: State) -> str:
        number, skipped = cell.index + 1, len(self._cells) - cell.index - 1
        notice = f"Cell {number} {'failed' if self._status == 'error' else 'did not finish'}."
        if not self._is_one_off and (state == "kept" or self._status == "error"):
            notice += f" Earlier state is kept, so only cell {number} needs to be sent again."
        if skipped:
            notice += f" The {skipped} after it did not run."
        return notice

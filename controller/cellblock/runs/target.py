"""A session as the place where a run's cells go."""

from typing import Any

from cellblock.cancellation import Stop
from cellblock.gateway.protocol import CellReport
from cellblock.injected import prelude
from cellblock.kernel.execution import Execution, Output
from cellblock.kernel.running import RunningCell
from cellblock.runs.outbox import Outbox
from cellblock.runs.outcome import status_of
from cellblock.runs.run import Run
from cellblock.sessions.session import Session
from cellblock.sessions.transcript import TranscriptCell


class SessionTarget:
    """`report` is the gateway's word on the last cell, or None if that cell lost its kernel."""

    def __init__(self, session: Session, run: Run[Any], outbox: Outbox) -> None:
        self.report: CellReport | None = None
        self._session, self._run, self._outbox = session, run, outbox
        self._may_retry = False

    async def send(self, code: str, stop: Stop, is_first: bool) -> RunningCell:
        """Begin the next cell in the session, which gets a new kernel if it has lost its own."""
        # In a new kernel, a later cell would find none of what the earlier ones did.
        self._may_retry = is_first
        self._outputs = TranscriptCell()
        run = self._run
        if run.is_bash:
            code = prelude.call("bash", command=code)
        return await self._session.send(
            code, stop, run.seconds, history=not run.is_bash, is_notebook=run.is_notebook
        )

    def observe(self, output: Output) -> None:
        """Keep an output for the transcript. A one-off session has none."""
        if not self._session.is_one_off:
            self._outputs.take(output)

    async def settle(self, cell: RunningCell) -> bool:
        """Record the cell, and let the session recover. True if the cell is to be sent again."""
        execution = cell.execution
        if not cell.never_ran:
            self._transcribe(execution)
        is_lost = execution.death or execution.killed or execution.disconnected
        self.report = None if is_lost else cell.report
        if is_lost:
            await self._outbox.collect_if_changed(None)  # The folder may go with the kernel.
        await self._session.settle(cell)
        return cell.never_ran and self._may_retry and self._session.record.deaths < 2

    def _transcribe(self, execution: Execution) -> None:
        run = self._run
        assert run.latest
        entry = {
            "code": run.code[run.latest.index],
            "title": run.latest.title,
            "bash": run.is_bash,
            "status": status_of(execution, run.stop),
        }
        outputs = self._outputs.fields(execution.execution_count, execution.error)
        self._session.transcribe(entry | outputs)

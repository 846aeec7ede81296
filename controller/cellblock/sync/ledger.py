"""What one pass has done so far, and what it has failed to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from cellblock.injected.volume.editor import is_race
from cellblock.injected.volume.listing import (
    OTHER,
    Entry,
)
from cellblock.sync.host import parts_of
from cellblock.sync.record import Agreed
from cellblock.sync.report import Report
from cellblock.sync.survey import Survey
from cellblock.workspace.held import Held
from cellblock.workspace.rules import Rule

BATCH = 500


class Ledger:
    """A path that fails is left as it was, and comes up again in a later pass.

    `agreed` has what is yet to be recorded, and `unfinished` each failed path with its error. A
    race goes into the report only if `is_last_attempt`.
    """

    def __init__(self, survey: Survey, held: Held, report: Report, is_last_attempt: bool) -> None:
        self.report = report
        self.agreed: dict[str, Agreed] = {}
        self.unfinished: dict[str, OSError] = {}
        self.has_touched_held = False
        self._survey, self._held, self._is_last_attempt = survey, held, is_last_attempt

    @contextmanager
    def saving(self, path: str) -> Iterator[None]:
        """If the block fails, note that the sandbox's version of `path` was not saved."""
        try:
            yield
        except OSError as error:
            self._fail(path, error, self.report.not_saved)

    def fail_to_send(self, path: str, error: OSError) -> None:
        """Note that the volume did not get its version of `path`."""
        self._fail(path, error, self.report.not_sent)

    def present(self, path: str) -> Agreed:
        """The row that says that both sides are right as they are."""
        host = self._survey.on_host.get(path)
        is_hidden = host is not None and self._survey.rule(path) is Rule.HIDDEN
        return Agreed(host, self._survey.in_volume.get(path), "name" if is_hidden else "")

    def agree(self, path: str) -> None:
        """Accept both sides as they are."""
        self.agreed[path] = self.present(path)

    def record(self) -> None:
        """Write `agreed` to the record, and drop the held changes that it outdates."""
        agreed, self.agreed = self.agreed, {}
        if not agreed:
            return
        held = self._survey.held
        outdated = [
            parts_of(path)
            for path in held.keys() & agreed.keys()
            if agreed[path].held is None and self._survey.agreed(path).held == held[path].serial
        ]
        if outdated:
            self.has_touched_held = True
            self._held.drop(*outdated)
        self._survey.record.update(agreed)

    def _fail(self, path: str, error: OSError, reasons: dict[str, str]) -> None:
        self.unfinished[path] = error
        if self._is_last_attempt or not is_race(error):
            reasons[path] = error.strerror or "it kept changing"


def crossable(entry: Entry | None) -> Entry | None:
    """None also for what cannot cross, such as a FIFO."""
    return None if entry is None or entry.kind == OTHER else entry


def batches(paths: list[str]) -> Iterator[list[str]]:
    return (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))

"""Tries the workspace's lists and its history, in a folder that it makes and then undoes."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from cellblock.client.transport import Transport
from cellblock.errors import CellblockError, NotFound
from cellblock.frontends.doctor.report import Check
from cellblock.models import operations as ops
from cellblock.models.files import FileInfo, FileRef, HeldPaths, HistoryRequest, UndoRequest
from cellblock.models.gateways import Description

Probe = Callable[[dict[str, dict[str, Any]]], Awaitable[dict[str, list[str]]]]

# One name from each default list, of those that nobody has reason to lift.
HIDDEN, READ_ONLY, REVIEW, ORDINARY = "doctor.kdbx", ".jj", "doctor.code-workspace", "doctor.txt"
GUARANTEES = {
    "protected": "What code writes under hide or read_only does not reach the host.",
    "review": "What code writes under review is held.",
    "history": "What code writes elsewhere reaches the host, and can be undone.",
}
FIX = (
    "See that hide, read_only and review lift no whole list, and that CELLBLOCK_HOME's disk has "
    "room. Then run `cellblock gateway stop` to get a new gateway."
)


def hidden_check(sandbox: Description, problems: list[str]) -> Check:
    """`problems` are what code could read of the paths that `sandbox` calls hidden."""
    reasons = sandbox.hidden_because
    listed = "; ".join(f"{path} ({reason})" for path, reason in reasons.items())
    detail = f"These read as empty: {listed}." if listed else "Nothing in this workspace is hidden."
    if problems or ".git" not in reasons:
        return Check.of("hidden", detail, problems, FIX)
    fix = (
        "Code cannot use git. If the file named is no secret, lift it with !PATH in hide. "
        "To show the history whatever it holds, put !.git there."
    )
    return Check(name="hidden", status="warn", detail=detail, fix=fix)


class Trial:
    """Code writes a file of each kind, and the host's side says what became of them."""

    def __init__(self, transport: Transport, sandbox: Description, probe: Probe) -> None:
        self._transport, self._sandbox, self._probe = transport, sandbox, probe
        self._folder = f"cellblock-doctor-{secrets.token_hex(4)}"

    async def checks(self) -> list[Check]:
        """One for each guarantee. What the trial wrote is removed, however it went."""
        if "." in self._sandbox.direct:
            detail = "direct mounts the whole workspace, so nothing is protected, held or saved."
            return [Check(name=name, status="skip", detail=detail) for name in GUARANTEES]
        try:
            problems = await self._try()
        finally:
            await self._clean_up()
        skipped = "The settings let no change of this kind through."
        return [
            Check.of(name, guarantee, problems[name], FIX)
            if name in problems
            else Check(name=name, status="skip", detail=skipped)
            for name, guarantee in GUARANTEES.items()
        ]

    async def _try(self) -> dict[str, list[str]]:
        names = [HIDDEN, READ_ONLY, REVIEW, ORDINARY]
        await self._probe({"plant": {"folder": self._folder, "names": names}})
        found = await self._listing()
        is_all_read_only = self._sandbox.read_only == ["."]
        protected = names if is_all_read_only else [HIDDEN, READ_ONLY]
        problems = {"protected": [f"{name} was let through" for name in protected if name in found]}
        if is_all_read_only:
            return problems
        is_held = REVIEW in found and found[REVIEW].held
        problems["review"] = [] if is_held else [f"{REVIEW} was not held"]
        if self._sandbox.review == ["."]:
            return problems
        if ORDINARY not in found or found[ORDINARY].held:
            return problems | {"history": [f"{ORDINARY} did not reach the host"]}
        await self._undo(f"{self._folder}/{ORDINARY}")
        is_undone = ORDINARY not in await self._listing()
        return problems | {"history": [] if is_undone else [f"{ORDINARY} could not be undone"]}

    async def _clean_up(self) -> None:
        """Afterwards no entry of ours stands, so the user's next undo is of their own call."""
        with suppress(NotFound):
            await self._transport.perform(ops.DISCARD_FILES, HeldPaths(paths=[self._folder]))
        await self._probe({"uproot": {"folder": self._folder}})
        await self._undo(self._folder)

    async def _undo(self, path: str) -> None:
        history = await self._transport.perform(ops.FILE_HISTORY, HistoryRequest())
        ours = [
            entry.id
            for entry in history.entries
            if any(change.path.startswith(self._folder) for change in entry.changes)
        ]
        if ours:
            with suppress(CellblockError):  # The listing will show it.
                request = UndoRequest(to=min(ours) - 1, paths=[path])
                await self._transport.perform(ops.UNDO_FILES, request)

    async def _listing(self) -> dict[str, FileInfo]:
        try:
            listing = await self._transport.perform(ops.LIST_FILES, FileRef(path=self._folder))
        except NotFound:
            return {}
        return {file.path.rpartition("/")[2]: file for file in listing.files}

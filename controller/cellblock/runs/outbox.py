"""Copies what code has put in $ARTIFACTS, which is a session's outbox, into the store."""

import asyncio
import mimetypes
from contextlib import aclosing

from cellblock.artifacts.drafts import Draft
from cellblock.artifacts.store import Store
from cellblock.errors import GatewayError
from cellblock.gateway.outbox import read_outbox
from cellblock.gateway.protocol import MAX_OUTBOX_FILES, Capability, OutboxEntry, OutboxRequest
from cellblock.models.artifacts import Artifact
from cellblock.models.notices import Notice
from cellblock.sanitiser import sanitise
from cellblock.sessions.record import CollectedFile
from cellblock.sessions.session import Session

MAX_NOTICES = 10


class Outbox:
    """For one call. `files` are those that were new or had changed, and `notices` tell of those
    that were left behind. It raises nothing: the code has run, and its result must not be lost."""

    def __init__(self, session: Session, store: Store, max_bytes: int) -> None:
        self.files: list[Artifact] = []
        self.notices: list[Notice] = []
        self._session, self._store, self._room = session, store, max_bytes
        self._seen: dict[str, CollectedFile] = {}
        self._ids: dict[str, str] = {}
        self._name = ""
        self._draft: Draft | None = None  # Of the file `_name`, while its content comes.
        self._has_left_a_file = False

    async def collect(self, stamp: str | None) -> None:
        """`stamp` is the one in the gateway's report on the last cell, if there was a report."""
        kernel, record = self._session.kernel, self._session.record
        # A gateway that has just reported is answering, however late an earlier answer was.
        if not kernel or (stamp is None and kernel.gateway.api.is_silent):
            return
        if kernel.gateway.can(Capability.ARTIFACTS) and stamp == record.outbox_stamp:
            return
        known = {name: (file.size, file.changed) for name, file in record.collected.items()}
        request = OutboxRequest(record.outbox, known, self._room)
        self._seen, self._ids, listed = {}, dict(record.collected_ids), 0
        try:
            async with aclosing(read_outbox(kernel.gateway, kernel.id, request)) as entries:
                async for entry, content in entries:
                    if content:
                        self._write(content)
                    elif listed < MAX_OUTBOX_FILES:
                        listed += 1
                        await self._begin_file(entry, known.get(entry.name))
                    else:
                        self._not_saved("", f"it holds more than {MAX_OUTBOX_FILES} files")
                        break
            await self._end_file()
        except (GatewayError, OSError) as error:
            self._discard()
            if stamp is not None:  # Otherwise the result tells of the kernel's loss.
                self._not_saved("", getattr(error, "strerror", None) or str(error).rstrip("."))
            stamp, self._seen = None, record.collected | self._seen
        ids = {name: self._ids[name] for name in self._seen if name in self._ids}
        if stamp is None or self._has_left_a_file:
            stamp = "unknown"  # No report has this one, so the next call looks again.
        self._session.note_collected(stamp, self._seen, ids)

    async def _begin_file(self, entry: OutboxEntry, known: tuple[int, int] | None) -> None:
        await self._end_file()
        self._name, self._seen[entry.name] = entry.name, CollectedFile(entry.size, entry.changed)
        if known == (entry.size, entry.changed):
            return
        if not entry.is_sent:
            self._not_saved(entry.name, "it is past what one call may store (`max_artifact_bytes`)")
            return
        mime = mimetypes.guess_type(entry.name)[0] or "application/octet-stream"
        try:
            self._draft = self._store.draft(_shown(entry.name), mime)
        except OSError as error:
            self._leave_for_next_call()
            self._not_saved(entry.name, str(error.strerror))

    def _write(self, content: bytes) -> None:
        self._room -= len(content)
        if self._room < 0:
            raise GatewayError("The gateway sent more than it was asked for.")
        try:
            if self._draft:
                self._draft.write(content)
        except OSError as error:
            self._discard()
            self._not_saved(self._name, str(error.strerror))

    async def _end_file(self) -> None:
        if not self._draft:
            return
        try:
            artifact = await asyncio.to_thread(self._draft.commit, self._ids.get(self._name))
        except OSError as error:
            self._discard()
            self._not_saved(self._name, str(error.strerror))
            return
        self._draft, self._ids[self._name] = None, artifact.id
        self.files.append(artifact)

    def _discard(self) -> None:
        if self._draft:
            self._draft.discard()
            self._leave_for_next_call()
        self._draft = None

    def _leave_for_next_call(self) -> None:
        self._seen.pop(self._name, None)
        self._has_left_a_file = True

    def _not_saved(self, name: str, why: str) -> None:
        """With no name, it is about the folder."""
        name = _shown(name)[:200]
        what = f"$ARTIFACTS/{name} was not saved" if name else "Not all of $ARTIFACTS was saved"
        notice = Notice("file_not_saved", sanitise(f"{what}: {why}."), name=name)
        self.notices = [*self.notices[: MAX_NOTICES - 1], notice]


def _shown(name: str) -> str:
    return sanitise(name).replace("\n", " ")

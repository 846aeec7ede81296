"""Copies what code has put in $ARTIFACTS, which is a session's outbox, into the store."""

import asyncio
import mimetypes
from contextlib import aclosing

from cellblock.artifacts.drafts import Draft
from cellblock.artifacts.store import Store
from cellblock.errors import GatewayError
from cellblock.gateway.gateway import Gateway
from cellblock.gateway.outbox import read_outbox
from cellblock.gateway.protocol import MAX_OUTBOX_FILES, Capability, OutboxEntry, OutboxRequest
from cellblock.models.artifacts import Artifact
from cellblock.models.notices import Notice
from cellblock.sanitiser import sanitise
from cellblock.sessions.record import CollectedFile
from cellblock.sessions.session import Session

MAX_NOTICES = MAX_FILES_NAMED = 10


class Collector:
    """`files` are those that were new or had changed, and `notices` tell of those that were left
    behind. It raises nothing: the code has run, and its result must not be lost."""

    def __init__(self, store: Store, max_bytes: int) -> None:
        self.files: list[Artifact] = []
        self.notices: list[Notice] = []
        self.seen: dict[str, CollectedFile] = {}  # What the folder held, at the last `collect`.
        self.ids: dict[str, str] = {}  # The artifact that each of those is.
        self._store, self._room = store, max_bytes
        self._name = ""
        self._draft: Draft | None = None  # Of the file `_name`, while its content comes.
        self._has_left_a_file = False

    async def collect(
        self,
        gateway: Gateway,
        scratch_id: str,
        outbox: str,
        stored: dict[str, CollectedFile],
        ids: dict[str, str],
    ) -> bool:
        """Take the files that differ from those `stored` as `ids`. False if it was cut short."""
        known = {name: (file.size, file.changed) for name, file in stored.items()}
        request = OutboxRequest(outbox, known, self._room)
        self.seen, self.ids, listed = {}, dict(ids), 0
        try:
            async with aclosing(read_outbox(gateway, scratch_id, request)) as entries:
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
            self._not_saved("", getattr(error, "strerror", None) or str(error).rstrip("."))
            self.seen = stored | self.seen
            return False
        self.ids = {name: self.ids[name] for name in self.seen if name in self.ids}
        return True

    async def _begin_file(self, entry: OutboxEntry, known: tuple[int, int] | None) -> None:
        await self._end_file()
        self._name, self.seen[entry.name] = entry.name, CollectedFile(entry.size, entry.changed)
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
            artifact = await asyncio.to_thread(self._draft.commit, self.ids.get(self._name))
        except OSError as error:
            self._discard()
            self._not_saved(self._name, str(error.strerror))
            return
        self._draft, self.ids[self._name] = None, artifact.id
        self.files.append(artifact)

    def _discard(self) -> None:
        if self._draft:
            self._draft.discard()
            self._leave_for_next_call()
        self._draft = None

    def _leave_for_next_call(self) -> None:
        self.seen.pop(self._name, None)
        self._has_left_a_file = True

    def _not_saved(self, name: str, why: str) -> None:
        """With no name, it is about the folder."""
        name = _shown(name)[:200]
        what = f"$ARTIFACTS/{name} was not saved" if name else "Not all of $ARTIFACTS was saved"
        notice = Notice("file_not_saved", sanitise(f"{what}: {why}."), name=name)
        self.notices = [*self.notices[: MAX_NOTICES - 1], notice]


class Outbox(Collector):
    """A session's, for one call."""

    def __init__(self, session: Session, store: Store, max_bytes: int) -> None:
        super().__init__(store, max_bytes)
        self._session = session

    async def collect_if_changed(self, stamp: str | None) -> None:
        """`stamp` is the one in the gateway's report on the last cell, if there was a report."""
        kernel, record = self._session.kernel, self._session.record
        # A gateway that has just reported is answering, however late an earlier answer was.
        if not kernel or (stamp is None and kernel.gateway.api.is_silent):
            return
        if kernel.gateway.can(Capability.ARTIFACTS) and stamp == record.outbox_stamp:
            return
        place = (kernel.gateway, kernel.model.scratch_id, record.outbox)
        is_whole = await self.collect(*place, record.collected, record.collected_ids)
        if not is_whole and stamp is None:
            self.notices.pop()  # The result tells of the kernel's loss.
        if not is_whole or stamp is None or self._has_left_a_file:
            stamp = "unknown"  # No report has this one, so the next call looks again.
        self._session.note_collected(stamp, self.seen, self.ids)


def saved_notices(files: list[Artifact]) -> list[Notice]:
    """Name the first few."""
    return [
        Notice(
            "file_saved",
            f"Saved {file.name[:200]} as artifact://{file.id}",
            name=file.name,
            artifact=file.id,
        )
        for file in files[:MAX_FILES_NAMED]
    ]


def _shown(name: str) -> str:
    return sanitise(name).replace("\n", " ")

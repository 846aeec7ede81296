"""Brings a job's record up to date with its gateway."""

import asyncio
import time
from contextlib import AbstractContextManager, aclosing, closing, nullcontext, suppress

from cellblock.artifacts.store import Store
from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.cancellation import to_the_end
from cellblock.errors import CellblockError, GatewayError
from cellblock.gateway.commands import GatewayJob
from cellblock.gateway.gateway import Gateway
from cellblock.gateway.protocol import Ending, JobModel
from cellblock.jobs import endings
from cellblock.jobs.messages import Replay, TextOfMessages, messages_in
from cellblock.jobs.record import JobOutbox, JobRecord, JobStore
from cellblock.models.notices import Notice
from cellblock.runs.outbox import Collector, saved_notices
from cellblock.runs.outcome import MAX_ARTIFACTS_LISTED
from cellblock.runs.run import Circumstances
from cellblock.workspace import Workspace


class Fetcher:
    """Any process may do this for any job, under the job's lock, and may be killed at any step.

    Output is written first and the record after it, so a step that was cut short is simply done
    again. The gateway forgets a job only once its record says that it has ended.
    """

    def __init__(self, jobs: JobStore, store: Store, backend: Backend, audit: AuditLog) -> None:
        self._jobs, self._store, self._audit = jobs, store, audit
        self._backend, self._settings = backend, backend.settings

    async def catch_up(self, job_id: str, gateway: Gateway | None, model: JobModel) -> JobRecord:
        """With no gateway, the job is one that none of them knows. Raises OSError on a full disk,
        and then nothing is lost: the gateway still has the output."""
        async with self._jobs.lock(job_id):
            record = self._jobs.load(job_id)
            if record.status != "running":
                await self._tidy(job_id, gateway)  # Whoever finished it may have been killed.
                return record
            if gateway and model.size > record.fetched:
                await self._fetch_output(record, GatewayJob(gateway.api, job_id), model.size)
                self._jobs.save(record)
            if model.ending:
                # Cut short, it would store its artifacts and save its notebook a second time.
                await to_the_end(self._finish(record, gateway, model.ending))
            return record

    async def _fetch_output(self, record: JobRecord, job: GatewayJob, end: int) -> None:
        max_bytes = self._settings.max_artifact_bytes
        end = min(end, record.max_bytes)  # The gateway was told that, and is not trusted.
        with open(self._jobs.path(record.id, "log"), "r+b") as output:
            output.truncate(record.size)
            output.seek(record.size)
            if record.job_kind == "command":
                async with aclosing(job.log(record.fetched, end)) as blocks:
                    async for block in blocks:
                        output.write(block)
            else:
                text_of = TextOfMessages(self._store, max_bytes)
                try:
                    async with aclosing(messages_in(job.log(record.fetched, end))) as messages:
                        async for message in messages:
                            output.write(text_of(message))
                finally:
                    text_of.media.finish()
                record.artifacts += text_of.media.artifacts
                del record.artifacts[:-MAX_ARTIFACTS_LISTED]
            output.flush()
            record.fetched, record.size = end, output.tell()

    async def _finish(self, record: JobRecord, gateway: Gateway | None, ending: Ending) -> None:
        with open(self._jobs.path(record.id, "log"), "rb") as output:
            name = f"job-{record.id}.txt"
            artifact = await asyncio.to_thread(
                self._store.add, name, "text/plain", output, record.size
            )
        record.artifact, record.ended = artifact.id, time.time()
        record.status, record.exit_code = endings.status_of(ending), ending.exit_code
        record.notices += endings.job_notices(ending, record.seconds, record.max_bytes)
        if gateway and record.outbox:
            await self._collect_files(record, record.outbox, gateway)
        if gateway and record.notebook:
            with self._workspace_of(record) as workspace:
                job = GatewayJob(gateway.api, record.id)
                await self._save_notebook(record, job, ending, workspace)
        self._jobs.save(record)
        self._audit.note("job_end", job=record.id, status=record.status, exit_code=ending.exit_code)
        await self._tidy(record.id, gateway)
        if self._store.needs_pruning:
            keep = [artifact.id, *(each.id for each in record.artifacts)]
            await asyncio.to_thread(self._store.prune, keep)

    async def _tidy(self, job_id: str, gateway: Gateway | None) -> None:
        """Free what an ended job kept. Its log goes last, as the sign that this is yet to do."""
        log = self._jobs.path(job_id, "log")
        if not log.exists():
            return
        if gateway:
            with suppress(GatewayError):
                await GatewayJob(gateway.api, job_id).forget()
        self._jobs.path(job_id, "ipynb").unlink(missing_ok=True)
        log.unlink()

    def _workspace_of(self, record: JobRecord) -> AbstractContextManager[Workspace]:
        """Under the job's own lists, or a process with a shorter `review` would get round that."""
        if record.gateway == self._backend.key:
            return nullcontext(self._backend.workspace)
        return closing(Workspace(self._settings.model_copy(update=record.lists)))

    async def _collect_files(self, record: JobRecord, outbox: JobOutbox, gateway: Gateway) -> None:
        collector = Collector(self._store, self._settings.max_artifact_bytes)
        await collector.collect(gateway, outbox.scratch_id, outbox.name, outbox.collected, {})
        record.artifacts += collector.files[:MAX_ARTIFACTS_LISTED]
        record.notices += [*collector.notices, *saved_notices(collector.files)]

    async def _save_notebook(
        self, record: JobRecord, job: GatewayJob, ending: Ending, workspace: Workspace
    ) -> None:
        """The job's messages go through the loop that a notebook's run always takes."""
        from cellblock.notebook.runner import Runner
        from cellblock.notebook.store import NotebookStore, held_notices

        assert record.notebook
        notebooks = NotebookStore(workspace, self._settings)
        try:
            as_it_was = self._jobs.path(record.id, "ipynb").read_bytes()
            runner = await asyncio.to_thread(
                Runner, record.notebook, notebooks, self._store, self._settings, None, as_it_was
            )
            runner.seconds = record.seconds
            async with aclosing(messages_in(job.log(0, record.fetched))) as messages:
                await runner.run_cells(Replay(record.id, messages, ending))
        except CellblockError as error:
            text = f"The notebook's outputs were not saved, but are in the job's. {error}"
            record.notices.append(Notice("notebook_not_saved", text))
            return
        ran = runner.result(Circumstances(is_one_off=record.session is None))
        text = f"Ran {ran.cells_run} of {ran.code_cells} code cells, and saved them in {ran.path}."
        record.notices.append(Notice("notebook_saved", text, path=ran.path, revision=ran.revision))
        record.notices += [each for each in ran.notices if each.code.startswith("notebook_")]
        record.notices += await asyncio.to_thread(held_notices, workspace, ran.path)

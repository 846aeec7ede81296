"""Starting jobs, and the operations on one that has been started."""

from cellblock.controller.calls import destination_of
from cellblock.controller.notebooks import notebook_runner
from cellblock.controller.parts import Parts
from cellblock.controller.table import handles
from cellblock.models import operations as ops
from cellblock.models.base import Done, Nothing
from cellblock.models.calls import ExecuteRequest
from cellblock.models.jobs import (
    CellsJob,
    CommandJob,
    JobList,
    JobRead,
    JobReport,
    JobWait,
    JobWrite,
    NotebookJob,
)
from cellblock.runs.call import Call


@handles(ops.START_COMMAND)
async def _start_command(parts: Parts, request: CommandJob) -> JobReport:
    return parts.jobs.started(await parts.starter.command(request))


@handles(ops.START_CELLS)
async def _start_cells(parts: Parts, request: CellsJob) -> JobReport:
    parts.require_tool("Python", "bash-only")
    asked = ExecuteRequest(**request.model_dump(exclude={"timeout"}))
    call = Call(asked, parts.settings, parts.store, None)
    record = parts.starter.new_record("cells", call.summary, request.timeout)
    await parts.starter.cells(record, call, destination_of(parts, asked))
    return parts.jobs.started(record)


@handles(ops.START_NOTEBOOK)
async def _start_notebook(parts: Parts, request: NotebookJob) -> JobReport:
    record = parts.starter.new_record("notebook", request.path, request.timeout)
    record.notebook = request.model_copy(update={"timeout": None})
    runner, destination = await notebook_runner(parts, record.notebook, None)
    await parts.starter.cells(record, runner, destination, runner.content)
    return parts.jobs.started(record)


@handles(ops.LIST_JOBS)
async def _list_jobs(parts: Parts, _: Nothing) -> JobList:
    return await parts.jobs.listing()


@handles(ops.READ_JOB)
async def _read_job(parts: Parts, request: JobRead) -> JobReport:
    return await parts.jobs.read(request, parts.settings_for(request).max_output_bytes)


@handles(ops.WAIT_FOR_JOB)
async def _wait_for_job(parts: Parts, request: JobWait) -> JobReport:
    return await parts.jobs.read(request, parts.settings_for(request).max_output_bytes)


@handles(ops.WRITE_TO_JOB)
async def _write_to_job(parts: Parts, request: JobWrite) -> Done:
    return await parts.jobs.write(request)


@handles(ops.KILL_JOB)
async def _kill_job(parts: Parts, request: JobRead) -> JobReport:
    await parts.jobs.kill(request.id)
    return await parts.jobs.read(request, parts.settings_for(request).max_output_bytes)

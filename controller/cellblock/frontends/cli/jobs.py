"""`cellblock exec` and `cellblock job`."""

import os
import time
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cellblock.errors import TooLarge
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.invocation import Invocation, command, group
from cellblock.frontends.cli.options import Cwd, Env, Timeout, variables

if TYPE_CHECKING:
    from cellblock.models.jobs import JobReport

app = group("job", "Start, follow and stop what runs in the background.")

Words = Annotated[
    list[str], Argument(metavar="PROGRAM", help="And its arguments. Put -- before it.")
]
Id = Annotated[str, Argument(metavar="ID")]


def exec_(
    cli: Invocation,
    words: Words,
    stdin: Annotated[bool, Option("--stdin", "-i", help="Pass standard input on.")] = False,
    cwd: Cwd = None,
    env: Env = None,
    timeout: Timeout = None,
) -> int:
    """Run a program in the sandbox, and pass on its output and exit status."""
    from cellblock.models.jobs import MAX_STREAM_BYTES
    from cellblock.models.operations import EXEC

    data = _standard_input(MAX_STREAM_BYTES) if stdin else b""
    done = cli.ask(EXEC, command=words, stdin=data, cwd=cwd, env=variables(env), timeout=timeout)
    if cli.as_json:
        cli.show(done)
    else:
        for descriptor, output in (streams.STDOUT, done.stdout), (streams.STDERR, done.stderr):
            if os.isatty(descriptor):
                streams.out(output.decode(errors="replace"), descriptor)
            else:
                streams.write(descriptor, output)
        streams.note("\n".join(done.notices))
    return streams.Exit.TIMEOUT if done.status == "timeout" else done.exit_code


@command(app)
def start(
    cli: Invocation,
    words: Words,
    cwd: Cwd = None,
    env: Env = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="[default: a day]")] = None,
) -> None:
    """Start a program in the background, and print the job's id."""
    from cellblock.models.operations import START_COMMAND

    where = {"cwd": cwd, "env": variables(env), "timeout": timeout}
    show_started(cli, cli.ask(START_COMMAND, command=words, **where))


@command(app, "list")
def list_(cli: Invocation) -> None:
    """List the jobs, newest first."""
    from cellblock.models.operations import LIST_JOBS

    listing = cli.ask(LIST_JOBS)
    rows = [
        (job.id, job.status, f"{job.started.astimezone():%b %d %H:%M}", job.summary)
        for job in listing.jobs
    ]
    cli.show(listing, streams.table(("JOB", "STATUS", "STARTED", "CODE"), *rows))


@command(app)
def read(cli: Invocation, id: Id) -> None:
    """Print a job's output so far."""
    _print_output(cli, id, seconds=0)


@command(app)
def wait(
    cli: Invocation,
    id: Id,
    timeout: Annotated[float, Option(metavar="SECONDS", min=0, show_default=False)] = float("inf"),
) -> int:
    """Print a job's output as it comes, and exit with its status. Ctrl-C leaves it running."""
    exit_code = _print_output(cli, id, timeout).exit_code
    return streams.Exit.TIMEOUT if exit_code is None else exit_code


@command(app)
def write(
    cli: Invocation,
    id: Id,
    close: Annotated[bool, Option("--close", help="Then close the job's input.")] = False,
) -> None:
    """Pass standard input on to a job."""
    from cellblock.models.jobs import MAX_INPUT_BYTES

    cli.perform("WRITE_TO_JOB", id=id, data=_standard_input(MAX_INPUT_BYTES), close=close)


@command(app)
def kill(cli: Invocation, id: Id) -> None:
    """Stop a job, with all that it has started."""
    cli.perform("KILL_JOB", id=id, cursor=0, max_bytes=0)


def show_started(cli: Invocation, report: "JobReport") -> None:
    """Only the id goes to standard output, so that a script can keep it."""
    cli.show(report, report.id)
    if not cli.as_json:
        streams.note("\n".join(report.notices))


def _print_output(cli: Invocation, job_id: str, seconds: float) -> "JobReport":
    """Until all is printed, and the job has ended or `seconds` are over. JSON is a line a part."""
    from cellblock.frontends.cli.client import Client
    from cellblock.models.jobs import MAX_WAIT_SECONDS, JobWait
    from cellblock.models.operations import WAIT_FOR_JOB

    client, deadline = Client(cli.settings()), time.monotonic() + seconds

    async def follow() -> "JobReport":
        cursor = 0
        while True:
            left = min(max(deadline - time.monotonic(), 0), MAX_WAIT_SECONDS)
            request = JobWait.of(
                id=job_id, cursor=cursor, max_bytes=1 << 20, timeout=left, until="output"
            )
            report = await client.transport.perform(WAIT_FOR_JOB, request)
            if cli.as_json:
                cli.show(report)
            else:
                streams.write(streams.STDOUT, report.output.encode())
            has_more, cursor = report.has_more and report.cursor > cursor, report.cursor
            if not has_more and (report.status != "running" or not left):
                return report

    report = client.drive(client.cancellable(follow(), "The job goes on."))
    if not cli.as_json:
        streams.note("\n".join(report.notices))
    return report


def _standard_input(limit: int) -> bytes:
    with open(streams.STDIN, "rb", closefd=False) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise TooLarge(f"Standard input is longer than the limit, {limit >> 20} MiB.")
    return data

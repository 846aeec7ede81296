"""Every row of the report, with its target."""

from collections.abc import Awaitable, Callable
from statistics import mean
from typing import Any

from measures import (
    calls,
    checkpoints,
    commands,
    failures,
    memory,
    notebooks,
    output,
    starts,
    workspace,
)
from rows import Figure, Row, p99
from trials import Trial

PEERS = ["stock", "stock, no rate limit", "autogen", "llm-sandbox"]
WORKSPACES = "cellblock, workspaces"
MIB = 1 << 20
WITHIN_A_TENTH = 1 / 1.1
# Ten times the size may take a quarter longer for each byte.
LINEAR = 1 / 1.25

Measure = Callable[..., Awaitable[None]]


def of(
    contender: str, measure: Measure, *options: object, series: str = "time", scale: float = 1
) -> Figure:
    return Figure(Trial(contender, measure, options), series, scale)


def race(
    name: str,
    title: str,
    times: float | None,
    measure: Measure,
    *options: object,
    series: str = "time",
    ours: str = "cellblock",
    **row: Any,
) -> Row:
    """A row in which cellblock and every peer take the same measure."""
    figure, *rivals = (of(who, measure, *options, series=series) for who in [ours, *PEERS])
    return Row(name, title, figure, rivals, times, **row)


SHORT_LINES = output.lines, 200_000
FIFTY_MB = output.lines, 50_000, output.KILOBYTE
STOCK_PRINT = [of("stock", calls.round_trips, series="print")]

# fmt: off
AGAINST_PEERS = [
    race("cold", "Cold start to first result", 2, starts.cold_start),
    race("cold", "The same, importing pandas and pyplot", None,
         starts.cold_start, starts.PANDAS_AND_PYPLOT),
    race("spare", "New session after a pause", 20, starts.new_session),
    race("imports", "The same, importing pandas and pyplot", 50,
         starts.new_session, starts.PANDAS_AND_PYPLOT),
    race("back-to-back", "New sessions back to back", 5, starts.new_session, "", 0),
    race("print", "`print(1)` round trip", 15, calls.round_trips, series="print"),
    race("paused", "The same, after a pause", None, calls.round_trips_with_pauses),
    race("assign", "`x = 1` round trip", 2, calls.round_trips, series="assign"),
    race("lines", "200,000 lines", 2.5, *SHORT_LINES),
    race("50mb", "50 MB in 1 KB lines", 3, *FIFTY_MB),
    race("memory", "Memory per idle session with those imports", 4,
         memory.idle_sessions, series="memory", unit="bytes"),
    race("crowd", "32 sessions at once", 2, calls.crowd, series="rate", unit="calls/s"),
    race("crowd", "32 sessions at once, p99", 5, calls.crowd, statistic=p99),
    race("plot", "A plot as PNG", 2, calls.plot),
    race("http", "200,000 lines over HTTP", 2, *SHORT_LINES, ours="cellblock, HTTP"),
    race("http", "50 MB over HTTP", 2, *FIFTY_MB, ours="cellblock, HTTP"),
]


def flood_rows(name: str, door: str, ours: str) -> list[Row]:
    return [
        Row(name, f"500 MB {door}, per 50 MB", of(ours, output.flood, scale=0.1),
            [of(ours, *FIFTY_MB)], LINEAR),
        Row(name, f"500 MB {door}, largest growth of a process",
            of(ours, output.flood, series="growth"), under=64 * MIB, unit="bytes"),
        Row(name, "The same, with a reader that stalls",
            of(ours, output.flood, series="stalled"), under=64 * MIB, unit="bytes"),
        Row(name, "Reading its last page", of(ours, output.flood, series="page"), under=0.05),
        Row(name, "Another session's `print(1)` meanwhile",
            of(ours, output.flood, series="neighbour")),
    ]


def checkpoint_row(title: str, series: str, under: float) -> Row:
    return Row("checkpoint", f"{title}, with a 500 MB frame",
               of("cellblock", checkpoints.checkpoints, series=series),
               [of("dill", checkpoints.dill_round_trip)], 5, under)


def unchanged_row(files: int) -> Row:
    copy, direct = (of(WORKSPACES, workspace.calls, files, series=kind) for kind in workspace.KINDS)
    return Row("workspace", f"`print(1)` with {files:,} files, against `direct`",
               copy, [direct], 1 / 1.15)


def start_rows(what: str, files: int, mebibytes: int) -> list[Row]:
    first, later, cp = (of(WORKSPACES, workspace.first_start, files, mebibytes, series=series)
                        for series in ("first", "later", "cp"))
    return [
        Row("workspace", f"What {what} adds to a first start, against `cp -a`",
            first, [cp], 1 / 1.5),
        Row("workspace", "The same for a later start", later),
    ]


FEATURES = [
    Row("sync", "`print(1)` through the synchronous SDK",
        of("cellblock", commands.sync_round_trip), STOCK_PRINT, 15),
    Row("http", "`print(1)` over HTTP",
        of("cellblock, HTTP", calls.round_trips, series="print"), STOCK_PRINT, 5),
    Row("mcp", "`print(1)` over MCP",
        of("cellblock, MCP", calls.round_trips, series="print"), STOCK_PRINT, 5),
    Row("cli", "`cellblock run --session s 1`, against a new kernel with pandas",
        of("cellblock", commands.cli_run), [of("stock", starts.new_session, starts.PANDAS)], 2),
    Row("exec", '`exec(["true"])`, against `docker exec`', of("cellblock", commands.exec_true),
        [of("cellblock", commands.exec_true, series="docker")], 10),
    Row("interrupt", "An interrupt", of("cellblock", failures.interrupt), under=0.05),
    Row("death", "A death in mid-cell", of("cellblock", failures.death), under=0.2),
    Row("per-call", "A new kernel for each call, mean",
        of("cellblock, per-call", starts.per_call_mode), [of("stock", starts.kernel_per_call)], 5,
        statistic=mean),
    *flood_rows("flood", "through the SDK", "cellblock"),
    *flood_rows("http-flood", "over HTTP", "cellblock, HTTP"),
    Row("edit", "Editing a 10-cell notebook", of("cellblock", notebooks.our_edit, 10),
        [of("nbformat", notebooks.nbformat_edit, 10)], 2),
    Row("edit", "Editing a 50 MB notebook", of("cellblock", notebooks.our_edit, 5000),
        [of("nbformat", notebooks.nbformat_edit, 5000)], 2),
    Row("edit", "The same per 5 MB, against a 5 MB notebook",
        of("cellblock", notebooks.our_edit, 5000, scale=0.1),
        [of("cellblock", notebooks.our_edit, 500)], LINEAR),
    Row("notebook-run", "Running a 100-cell notebook, as a command",
        of("cellblock", notebooks.our_run), [of("jupyter execute", notebooks.jupyter_execute)], 3),
    checkpoint_row("Checkpoint", "checkpoint", 0.05),
    checkpoint_row("Restore", "restore", 0.25),
    checkpoint_row("Fork", "fork", 0.25),
    Row("checkpoint", "Memory per idle fork, of ten",
        of("cellblock", checkpoints.checkpoints, series="memory"), under=40 * MIB, unit="bytes"),
    Row("rescue", "`print(1)` with rescue on, against off",
        of("cellblock", calls.rescue_on_and_off, series="on"),
        [of("cellblock", calls.rescue_on_and_off, series="off")], WITHIN_A_TENTH),
    unchanged_row(5000),
    unchanged_row(100_000),
    Row("workspace", "What the copy adds to a call that rewrites a small file",
        of(WORKSPACES, workspace.calls, 5000, series="write"), under=0.005),
    *start_rows("a project of 5,000 files", 5000, 0),
    *start_rows("a file of 2 GiB", 0, 2048),
    Row("workspace", "Appending a line to a 1 GiB log", of("cellblock", workspace.append)),
    Row("workspace", "Copying that log and appending, largest growth of a process",
        of("cellblock", workspace.append, series="growth"), under=64 * MIB, unit="bytes"),
]
# fmt: on

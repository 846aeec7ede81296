"""Runs trials, one contender at a time, and keeps what came of each."""

import asyncio
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from contenders.autogen import AutoGen
from contenders.interface import Contender, Lost
from contenders.llmsandbox import LlmSandbox
from contenders.ours import Cellblock, CellblockHttp, CellblockMcp
from contenders.stock import NO_RATE_LIMIT, Stock
from measures.checks import warm_session
from stopwatch import Stopwatch

TRIAL_TIMEOUT = 240

# None stands for a library or command on the host, which has nothing to start.
CONTENDERS: dict[str, Callable[[], Contender] | None] = {
    "cellblock": Cellblock,
    "cellblock, per-call": partial(Cellblock, kernel_mode="per-call"),
    "cellblock, HTTP": CellblockHttp,
    "cellblock, MCP": CellblockMcp,
    "stock": Stock,
    "stock, no rate limit": partial(Stock, NO_RATE_LIMIT),
    "autogen": AutoGen,
    "llm-sandbox": LlmSandbox,
    "cellblock, workspaces": None,  # These measures open sandboxes of their own.
    "nbformat": None,
    "jupyter execute": None,
    "dill": None,
}


@dataclass(frozen=True)
class Trial:
    """One measure of one contender. Rows that name the same trial share its samples."""

    contender: str
    measure: Callable[..., Awaitable[None]]
    options: tuple[object, ...] = ()

    def __str__(self) -> str:
        return f"{self.contender}: {self.measure.__name__}{list(self.options) or ''}"

    @property
    def family(self) -> str:
        return self.contender.partition(",")[0]


@dataclass
class Outcome:
    series: dict[str, list[float]] = field(default_factory=dict)
    lost: str | None = None
    error: str | None = None


async def run_trials(trials: Iterable[Trial], quick: bool) -> dict[Trial, Outcome]:
    outcomes: dict[Trial, Outcome] = {}
    trials = list(dict.fromkeys(trials))
    for name, make in CONTENDERS.items():
        if not (own := [trial for trial in trials if trial.contender == name]):
            continue
        try:
            if make:
                await _run_on(make(), own, quick, outcomes)
            else:
                outcomes |= {trial: await _attempt(trial, quick) for trial in own}
        except Exception as error:
            # A failure to stop is charged to the last trial, so that it is never silent.
            unfinished = [trial for trial in own if trial not in outcomes] or own[-1:]
            outcomes |= dict.fromkeys(unfinished, _failed(error))
    return outcomes


async def _run_on(
    contender: Contender, trials: list[Trial], quick: bool, outcomes: dict[Trial, Outcome]
) -> None:
    try:
        # Not timed: an image may have to be built, and its files read from disk.
        async with asyncio.timeout(2 * TRIAL_TIMEOUT):
            await contender.start()
            await warm_session(contender)
        for trial in trials:
            await contender.close_sessions()
            outcomes[trial] = await _attempt(trial, quick, contender)
        await contender.close_sessions()
    finally:
        await contender.stop()


async def _attempt(trial: Trial, quick: bool, *contender: Contender) -> Outcome:
    watch, start = Stopwatch(quick), time.perf_counter()
    try:
        async with asyncio.timeout(TRIAL_TIMEOUT):
            await trial.measure(*contender, watch, *trial.options)
    except Lost as loss:
        # In a peer that is a finding. In cellblock it is a fault.
        return _failed(loss) if trial.family == "cellblock" else Outcome(lost=str(loss))
    except Exception as error:
        return _failed(error)
    finally:
        print(f"{trial} took {time.perf_counter() - start:.1f} s", file=sys.stderr)
    return Outcome(dict(watch.series))


def _failed(error: Exception) -> Outcome:
    traceback.print_exception(error)
    return Outcome(error=f"{type(error).__name__}: {error}")

"""Measures cellblock beside its peers, and checks every output.

The exit status is 1 if a measure failed. A missed target is only reported.
"""

import argparse
import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import report
from measures.calls import CROWD
from targets import AGAINST_PEERS, FEATURES
from trials import run_trials

ROWS = AGAINST_PEERS + FEATURES


def parse_arguments() -> argparse.Namespace:
    names = list(dict.fromkeys(row.name for row in ROWS))
    families = sorted({figure.trial.family for row in ROWS for figure in row.figures})
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument("measure", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--only", action="append", choices=families, help="may be repeated")
    parser.add_argument("--quick", action="store_true", help="take few samples, for tuning")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    arguments = parser.parse_args()
    if unknown := set(arguments.measure) - set(names):
        parser.error(f"no measure is called {min(unknown)!r}; choose from {', '.join(names)}")
    arguments.measure = arguments.measure or names
    arguments.only = arguments.only or families
    return arguments


async def main(arguments: argparse.Namespace) -> int:
    # A peer that blocks needs a thread for each of its sessions.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * CROWD))
    rows = [row for row in ROWS if row.name in arguments.measure]
    trials = [figure.trial for row in rows for figure in row.figures]
    outcomes = await run_trials((t for t in trials if t.family in arguments.only), arguments.quick)
    rows = [row for row in rows if any(figure.trial in outcomes for figure in row.figures)]
    print(report.as_markdown(rows, outcomes))
    if arguments.json:
        arguments.json.write_text(json.dumps(report.as_json(rows, outcomes)) + "\n")
    return int(any(outcome.error for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(asyncio.run(main(parse_arguments())))

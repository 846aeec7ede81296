"""Turns outcomes into Markdown tables and JSON."""

import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path
from typing import Any

import docker

from contenders.image import REQUIREMENTS
from rows import Figure, Row, p99
from targets import AGAINST_PEERS, MIB, PEERS
from trials import Outcome, Trial

ON_HOST = ["cellblock", "autogen-ext", "llm-sandbox", "nbformat", "nbclient", "dill"]
IN_IMAGES = ["jupyter-kernel-gateway", "ipykernel", "pandas", "matplotlib"]
VERDICTS = {True: "met", False: "**missed**", None: ""}
LEGEND = (
    "Times are medians, with the p99 in brackets; below 100 samples that is the slowest one, "
    "and a figure with no brackets is one sample or an aggregate. "
    "A ratio is against the best rival whose output was whole."
)

Outcomes = dict[Trial, Outcome]


def setup() -> dict[str, str]:
    engine = docker.from_env().info()
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    pins = dict(re.findall(r"^(\S+)==(\S+)", REQUIREMENTS.read_text(), re.MULTILINE))
    return {
        "Hardware": f"{engine['NCPU']} cores of {cpu[1] if cpu else engine['Architecture']}, "
        f"{engine['MemTotal'] / (1 << 30):.0f} GiB, Linux {engine['KernelVersion']}",
        "Engine": f"Docker {engine['ServerVersion']}, {engine['Driver']}, "
        f"cgroup v{engine['CgroupVersion']}",
        "On the host": f"Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in ON_HOST),
        "In the images": ", ".join(f"{name} {pins[name]}" for name in IN_IMAGES),
    }


def as_markdown(rows: list[Row], outcomes: Outcomes) -> str:
    against_peers, features = [], []
    for row in rows:
        ours, *rivals = (_cell(row, figure, outcomes) for figure in row.figures)
        if row in AGAINST_PEERS:
            against_peers.append([row.title, ours, *rivals, *_verdict(row, outcomes)])
        else:
            features.append([row.title, ours, _rivals(row, outcomes), *_verdict(row, outcomes)])
    remarks = [
        f"- {trial} {'failed' if outcome.error else 'lost output'}: {remark.splitlines()[0]}"
        for trial, outcome in outcomes.items()
        if (remark := outcome.error or outcome.lost)
    ]
    parts = [
        table(["Measure", "cellblock", *PEERS, "Ratio", "Target", ""], against_peers),
        table(["Measure", "cellblock", "Against", "Ratio", "Target", ""], features),
        LEGEND,
        "\n".join(remarks),
        "\n".join(f"- {name}: {text}" for name, text in setup().items()),
    ]
    return "\n\n".join(filter(None, parts))


def as_json(rows: list[Row], outcomes: Outcomes) -> dict[str, Any]:
    def describe(row: Row, figure: Figure) -> dict[str, Any]:
        outcome, samples = outcomes[figure.trial], figure.samples(outcomes)
        return {
            "contender": figure.trial.contender,
            "value": row.value(figure, outcomes),
            "p99": p99(samples) if samples else None,
            "lost": outcome.lost,
            "error": outcome.error,
            "samples": samples,
        }

    return {
        "setup": setup(),
        "rows": [
            {
                "name": row.name,
                "title": row.title,
                "unit": row.unit,
                "target": {"times": row.times, "under": row.under},
                "ratio": row.ratio(outcomes),
                "met": row.met(outcomes),
                "figures": [describe(row, each) for each in row.figures if each.trial in outcomes],
            }
            for row in rows
        ],
    }


def table(heads: list[str], lines: list[list[str]]) -> str:
    if not lines:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(heads, *lines, strict=True)]
    table = [heads, ["-" * width for width in widths], *lines]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table)


def _cell(row: Row, figure: Figure, outcomes: Outcomes) -> str:
    if not (outcome := outcomes.get(figure.trial)):
        return ""
    if outcome.lost or outcome.error:
        return "lost" if outcome.lost else "failed"
    samples = figure.samples(outcomes)
    text = quantity(row.statistic(samples), row.unit)
    if row.statistic is statistics.median and len(samples) > 1:
        text += f" ({quantity(p99(samples), row.unit)})"
    return text


def _rivals(row: Row, outcomes: Outcomes) -> str:
    ran = [rival for rival in row.rivals if rival.trial in outcomes]
    return "; ".join(f"{rival.trial.contender}: {_cell(row, rival, outcomes)}" for rival in ran)


def _verdict(row: Row, outcomes: Outcomes) -> list[str]:
    ratio = row.ratio(outcomes)
    targets = [
        row.times and f"{row.times:.2g}x",
        row.under and f"under {quantity(row.under, row.unit)}",
    ]
    return [
        "" if ratio is None else f"{ratio:.2f}x",
        ", ".join(filter(None, targets)),
        VERDICTS[row.met(outcomes)],
    ]


def quantity(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{value / MIB:.1f} MiB"
    if unit == "calls/s":
        return f"{value:.0f} calls/s"
    return f"{value:.2f} s" if value >= 0.9995 else f"{value * 1000:.3g} ms"

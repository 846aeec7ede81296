"""A row of the report: which figures it compares, and the target that it holds them to."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from trials import Outcome, Trial


def p99(samples: list[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


@dataclass(frozen=True)
class Figure:
    trial: Trial
    series: str = "time"
    # Puts trials of different sizes on one scale.
    scale: float = 1

    def samples(self, outcomes: dict[Trial, Outcome]) -> list[float]:
        series = outcomes.get(self.trial, Outcome()).series
        return [sample * self.scale for sample in series.get(self.series, [])]


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    ours: Figure
    rivals: list[Figure] = field(default_factory=list)
    # The target: this many times better than the best rival, and below this value.
    times: float | None = None
    under: float | None = None
    unit: Literal["seconds", "bytes", "calls/s"] = "seconds"
    statistic: Callable[[list[float]], float] = statistics.median

    @property
    def figures(self) -> list[Figure]:
        return [self.ours, *self.rivals]

    def value(self, figure: Figure, outcomes: dict[Trial, Outcome]) -> float | None:
        samples = figure.samples(outcomes)
        return self.statistic(samples) if samples else None

    def best_rival(self, outcomes: dict[Trial, Outcome]) -> Figure | None:
        """A rival that lost output or failed has no samples, so it is never the one to beat."""
        correct = [rival for rival in self.rivals if rival.samples(outcomes)]
        best = max if self.unit == "calls/s" else min
        return best(correct, key=lambda rival: self.value(rival, outcomes), default=None)

    def ratio(self, outcomes: dict[Trial, Outcome]) -> float | None:
        ours, rival = self.value(self.ours, outcomes), self.best_rival(outcomes)
        if ours is None or rival is None:
            return None
        theirs = self.value(rival, outcomes)
        return ours / theirs if self.unit == "calls/s" else theirs / ours

    def met(self, outcomes: dict[Trial, Outcome]) -> bool | None:
        """None when there is no target, or a figure that it needs was not measured."""
        ours, ratio = self.value(self.ours, outcomes), self.ratio(outcomes)
        if ours is None:
            return None
        if self.under and ours >= self.under:
            return False
        if self.times:
            return None if ratio is None else ratio >= self.times
        return True if self.under else None

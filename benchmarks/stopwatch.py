"""Collects one trial's samples, and decides how many to take."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self.seconds = 0.7 if quick else 2.0
        self.series: dict[str, list[float]] = defaultdict(list)

    def rounds(self, most: int) -> Iterator[int]:
        """A few rounds, then more while time is left: contenders differ a thousandfold in speed."""
        fewest = 1 if self.quick else 3
        deadline = time.perf_counter() + self.seconds
        for number in range(most):
            if number >= fewest and time.perf_counter() > deadline:
                return
            yield number

    @contextmanager
    def lap(self, series: str = "time") -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.record(series, time.perf_counter() - start)

    def record(self, series: str, value: float) -> None:
        self.series[series].append(value)

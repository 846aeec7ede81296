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
        """Rounds while time is left, since contenders differ a thousandfold in speed."""
        start = time.perf_counter()
        for number in range(most):
            # Overtime, to reach the three samples that a median needs.
            allowed = self.seconds * (2.5 if number < 3 and not self.quick else 1)
            if time.perf_counter() - start > allowed:
                return
            yield number

    @contextmanager
    def lap(self, series: str = "time") -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.record(series, time.perf_counter() - start)

    def record(self, series: str, value: float) -> None:
        self.series[series].append(value)

"""Prometheus metrics. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.002, 0.005, 0.02, 0.1, 0.5, 2, 10, 30, 120, 600)


class Metrics:
    """One server's counters, which /metrics gives from `registry`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "cellblock_requests", "HTTP requests.", ["operation", "status"], registry=registry
        )
        self._seconds = Histogram(
            "cellblock_request_seconds",
            "How long requests took.",
            ["operation"],
            registry=registry,
            buckets=SECONDS,
        )
        self._calls = Counter(
            "cellblock_calls", "Calls that gave a result.", ["status"], registry=registry
        )
        self.sessions = Gauge("cellblock_sessions", "Live sessions.", ["state"], registry=registry)

    def count_call(self, status: str) -> None:
        """A call or a notebook run has given a result."""
        self._calls.labels(status).inc()

    def count_request(self, operation: str | None, status: int, seconds: float) -> None:
        """A request has ended. `status` is 0 if nothing was sent."""
        # 499 is the usual name for a request whose client left before any answer.
        self._requests.labels(operation or "none", status or 499).inc()
        self._seconds.labels(operation or "none").observe(seconds)

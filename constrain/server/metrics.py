"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from constrain.backends.base import Backend
from constrain.server.engine import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, backend: Backend, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "constrain_requests", "Requests by status; 499 if the client left.", ["status"], registry=registry
        )
        self.seconds = Histogram(
            "constrain_request_seconds",
            "From a request to its last token.",
            registry=registry,
            buckets=_SECONDS,
        )
        self.tokens = Counter("constrain_tokens", "Tokens of finished requests.", ["kind"], registry=registry)
        for name, meaning, read in (
            ("rows_running", "Answers that are being decoded.", lambda: engine.running),
            ("rows_waiting", "Answers that wait for a row.", lambda: engine.waiting),
            ("rows_cancelled", "Answers dropped before their end so far.", lambda: engine.cancelled),
            ("model_passes", "Forward passes so far.", lambda: backend.counters.passes),
            ("model_tokens", "Tokens that the cache did not hold so far.", lambda: backend.counters.tokens),
        ):
            Gauge(f"constrain_{name}", meaning, registry=registry).set_function(read)

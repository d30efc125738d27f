"""A worker's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class WorkerMetrics:
    """A worker's series, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        prefix = "sedna_like_worker_"
        self.connected = Gauge(f"{prefix}connected", "1 while connected.", registry=registry)
        self.round = Gauge(f"{prefix}round", "The round of the model held.", registry=registry)
        self.task_seconds = Counter(
            f"{prefix}task_seconds", "Time spent in the estimator.", ["task"], registry=registry
        )
        self.failures = Counter(
            f"{prefix}failures", "Tasks that raised, and rejected updates.", registry=registry
        )
        self.received = Counter(f"{prefix}received_bytes", "Bytes of weights.", registry=registry)
        self.sent = Counter(f"{prefix}sent_bytes", "Bytes of weights.", registry=registry)
        self.epsilon = Gauge(f"{prefix}epsilon", "What its ledger has spent.", registry=registry)
        for task in ("train", "evaluate"):
            self.task_seconds.labels(task)

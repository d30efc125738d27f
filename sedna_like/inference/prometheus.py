"""The Prometheus metrics of the edge and of the cloud's server."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class EdgeMetrics:
    """An edge's series, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        prefix = "sedna_like_edge_"
        rows = Counter(f"{prefix}rows", "Rows, by who answered.", ["source"], registry=registry)
        self.edge_rows, self.cloud_rows = rows.labels("edge"), rows.labels("cloud")
        self.hard_rows = Counter(f"{prefix}hard_rows", "Rows found hard.", registry=registry)
        self.cloud_up = Gauge(f"{prefix}cloud_up", "0 while it is skipped.", registry=registry)
        self.version = Gauge(f"{prefix}model_version", "The version in use.", registry=registry)
        self.refusing = Gauge(
            f"{prefix}model_refused", "1 while a new version is refused.", registry=registry
        )
        self.class_rows = Counter(
            f"{prefix}class_rows", "Rows, by the edge model's class.", ["class"], registry=registry
        )
        self.input_drift = Gauge(
            f"{prefix}input_drift", "The inputs' shift, in standard deviations.", registry=registry
        )
        self.prediction_drift = Gauge(
            f"{prefix}prediction_drift", "The shift in the classes' shares.", registry=registry
        )
        audited = Counter(
            f"{prefix}audited_rows",
            "Easy rows that the cloud checked.",
            ["outcome"],
            registry=registry,
        )
        self.agreed, self.disagreed = audited.labels("agreed"), audited.labels("disagreed")


class ServerMetrics:
    """An inference server's series, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        prefix = "sedna_like_server_"
        requests = Counter(f"{prefix}requests", "Requests.", ["outcome"], registry=registry)
        self.answered, self.failed, self.refused = (
            requests.labels(outcome) for outcome in ("answered", "failed", "refused")
        )
        self.queued = Gauge(f"{prefix}queued_requests", "Requests that wait.", registry=registry)
        self.batch_rows = Histogram(
            f"{prefix}batch_rows",
            "Rows in a call of the model.",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.model_seconds = Histogram(
            f"{prefix}model_duration_seconds", "Time of a call of the model.", registry=registry
        )
        self.version = Gauge(f"{prefix}model_version", "The version in use.", registry=registry)

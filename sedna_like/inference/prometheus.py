"""The Prometheus metrics of the edge and of the cloud's server."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class EdgeMetrics:
    """The Prometheus metrics of an edge device that serves predictions, with their own registry."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, namespace="sedna_like_edge", registry=self.registry)
        gauge = partial(Gauge, namespace="sedna_like_edge", registry=self.registry)
        rows = counter("rows", "Rows, by who answered.", ["source"])
        self.edge_rows, self.cloud_rows = rows.labels("edge"), rows.labels("cloud")
        self.hard_rows = counter("hard_rows", "Rows found hard.")
        self.cloud_up = gauge("cloud_up", "0 while it is skipped.")
        self.version = gauge("model_version", "The version in use.")
        self.refusing = gauge("model_refused", "1 while a new version is refused.")
        self.class_rows = counter("class_rows", "Rows, by the edge model's class.", ["class"])
        self.input_drift = gauge("input_drift", "The inputs' shift, in standard deviations.")
        self.prediction_drift = gauge("prediction_drift", "The shift in the classes' shares.")
        audited = counter("audited_rows", "Easy rows that the cloud checked.", ["outcome"])
        self.agreed, self.disagreed = audited.labels("agreed"), audited.labels("disagreed")


class ServerMetrics:
    """An inference server's Prometheus metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        gauge = partial(Gauge, namespace="sedna_like_server", registry=self.registry)
        histogram = partial(Histogram, namespace="sedna_like_server", registry=self.registry)
        requests = Counter(
            "sedna_like_server_requests", "Requests.", ["outcome"], registry=self.registry
        )
        outcomes = "answered", "failed", "refused"
        self.answered, self.failed, self.refused = map(requests.labels, outcomes)
        self.queued = gauge("queued_requests", "Requests that wait.")
        sizes = [2**power for power in range(9)]
        self.batch_rows = histogram("batch_rows", "Rows in a call of the model.", buckets=sizes)
        self.model_seconds = histogram("model_duration_seconds", "Time of a call of the model.")
        self.version = gauge("model_version", "The version in use.")

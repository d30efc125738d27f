"""The aggregator's Prometheus metrics."""

import time
from collections.abc import Mapping
from enum import StrEnum, auto

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from sedna_like.federated.logic.rounds import Phase
from sedna_like.metrics.statistics import MAX_METRICS, class_of
from sedna_like.storage.records import EvaluationRecord, Manifest
from sedna_like.storage.sites import means_of_sites


class Rejection(StrEnum):
    """Why an update does not count. It is the `reason` label of the rejected updates."""

    CHECKSUM = auto()
    ESTIMATOR = auto()
    INVALID = auto()
    NOT_FINITE = auto()
    STAGING = auto()
    STALE = auto()


class AggregatorMetrics:
    """The aggregator's series, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.round = self._gauge("round", "The last round that is stored.")
        self.rounds = self._gauge("rounds", "The rounds that the job is to train.")
        self.connected = self._gauge("workers_connected", "Workers that hold a connection.")
        self.awaited = self._gauge("workers_awaited", "Workers whose answer is outstanding.")
        self.below_quorum = self._gauge("below_quorum", "1 while too few workers are left.")
        self.round_started = self._gauge(
            "round_started_timestamp_seconds", "When the wait for the next round began."
        )
        self.round_started.set_to_current_time()
        self._worker_awaited = self._gauge("worker_awaited", "1 while it owes an answer.", "worker")
        self.accepted = self._counter("updates_accepted", "Updates that counted.")
        self.rejected = self._counter("updates_rejected", "Updates that did not count.", "reason")
        self.received = self._counter("received_bytes", "Bytes of weights from workers.")
        self.sent = self._counter("sent_bytes", "Bytes of weights to workers.")
        self.store_failures = self._counter("store_failures", "Failed attempts to use the store.")
        self.store_failing = self._gauge("store_failing", "1 while the store is being retried.")
        self.checkpoint_seconds = Histogram(
            "sedna_like_checkpoint_duration_seconds",
            "Time to make a round durable.",
            buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=self.registry,
        )
        self._model = self._gauge(
            "model_metric", "The model's latest metrics.", "stage", "name", "aggregation"
        )
        self.epsilon = self._gauge("epsilon", "The most privacy that a site has spent.", "level")
        self._phase_seconds = self._counter("phase_seconds", "Time spent in each phase.", "phase")
        self._workers_shown: set[str] = set()
        self._shown: dict[str, set[tuple[str, str]]] = {}
        self._phase, self._phase_began = Phase.JOINING, time.monotonic()
        # A series that appears only with its first event is invisible to rate() and increase().
        for reason in Rejection:
            self.rejected.labels(reason)
        for phase in Phase:
            self._phase_seconds.labels(phase)

    def enter(self, phase: Phase) -> None:
        """Charge the time since the last call to the phase that the job was in."""
        now = time.monotonic()
        self._phase_seconds.labels(self._phase).inc(now - self._phase_began)
        self._phase, self._phase_began = phase, now

    def show_awaited(self, awaited: Mapping[str, bool]) -> None:
        for name in self._workers_shown - awaited.keys():
            self._worker_awaited.remove(name)
        self._workers_shown = set(awaited)
        for name, is_awaited in awaited.items():
            self._worker_awaited.labels(name).set(is_awaited)

    def show_model(self, stage: str, record: Manifest | EvaluationRecord) -> None:
        """Publish a round's training or evaluation metrics in place of the previous round's.

        The `aggregation` label says whether a value was computed from all rows pooled, or is only
        the weighted mean of the sites' own values.
        """
        metrics, means = record.metrics, means_of_sites(record)
        # Workers choose these names, so only a bounded number of the latest are kept as labels.
        ranked = sorted(metrics, key=lambda name: (bool(class_of(name, metrics)), name))
        series = {(n, "mean_of_sites" if n in means else "pooled") for n in ranked[:MAX_METRICS]}
        for labels in self._shown.get(stage, set()) - series:
            self._model.remove(stage, *labels)
        for name, aggregation in series:
            self._model.labels(stage, name, aggregation).set(metrics[name])
        self._shown[stage] = series

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"sedna_like_{name}", text, labels, registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"sedna_like_{name}", text, labels, registry=self.registry)

"""Report a job's progress to the log, to Prometheus and to the waiting workers."""

import logging
import time
from collections.abc import Callable, Container, Mapping
from enum import StrEnum, auto

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from sedna_like.federated.logic.rounds import JobStatus, Phase
from sedna_like.federated.logic.state import JobState
from sedna_like.metrics.statistics import MAX_METRICS, class_of, listed_values
from sedna_like.storage.records import EvaluationRecord, Manifest, means_of_sites

logger = logging.getLogger(__name__)


class Rejection(StrEnum):
    """The reasons for rejecting a worker's update, used as a Prometheus `reason` label."""

    CHECKSUM = auto()
    ESTIMATOR = auto()
    INVALID = auto()
    NOT_FINITE = auto()
    STAGING = auto()
    STALE = auto()


class AggregatorMetrics:
    """The aggregator's Prometheus metrics."""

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
        """Note that the job enters a phase, and add the elapsed time to the previous phase."""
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
        """Set the Prometheus gauges of model quality to a round's training or evaluation metrics.

        They replace the previous round's. The gauges' `aggregation` label says whether a value was
        computed over all sites' rows together, or is the weighted mean of the sites' own values.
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


TICK_SECONDS = 1.0
REMINDER_SECONDS = 60.0
MISSES_BEFORE_WARNING = 3
MOST_TOLD_AT_ONCE = 100


class ProgressReporter:
    """Reports a job's progress to the log, to Prometheus and to the waiting workers."""

    def __init__(
        self,
        state: JobState,
        metrics: AggregatorMetrics,
        tell_workers: Callable[[str], None],
        now: float,
    ) -> None:
        self._state = state
        self._metrics = metrics
        self._tell_workers = tell_workers
        self._notice = ""
        self._noticed_at = self._ticked_at = now
        self._misses: dict[str, int] = {}
        """How many rounds in a row each worker has missed."""
        self._epsilon: dict[str, float] = {}

    def waiting(self, now: float) -> None:
        # A status looks at every worker, which is too much to do for every answer.
        if now < self._ticked_at + TICK_SECONDS:
            return
        self._ticked_at, state, metrics = now, self._state, self._metrics
        status = state.status(now)
        unknown = max(0, state.settings.workers - len(status.connected))
        metrics.awaited.set(unknown if status.phase == Phase.JOINING else len(status.waiting_for))
        # With a sample, the series must not grow with the roster.
        idle = dict.fromkeys(() if state.settings.sample_size else status.connected, False)
        metrics.show_awaited(idle | dict.fromkeys(status.waiting_for, True))
        metrics.below_quorum.set(state.is_stuck)
        self._give_notice(status, now)

    def round_stored(self, manifest: Manifest, url: str, now: float) -> None:
        self._notice, self._noticed_at = "", now
        self._metrics.show_model("train", manifest)
        self._show_privacy(manifest)
        if manifest.analysis:
            logger.info(
                "Stored the result, after %d queries, in %s.", manifest.analysis.queries, url
            )
            return
        if manifest.round == 0:
            source = ", ".join(manifest.participants) or "initial_model"
            logger.info("Stored the starting model, from %s, in %s.", source, url)
            return
        logger.info(
            "Stored round %d of %d: %d workers, %d samples%s.",
            manifest.round,
            self._state.settings.rounds,
            len(manifest.participants),
            sum(given.samples for given in manifest.participants.values()),
            _listed(manifest),
        )
        if manifest.is_unchanged:
            logger.warning(
                "In round %d, no site changed any weight: each sent back exactly what it was "
                "given. Check that train() trains on every call, with a learning rate above 0, "
                "and that get_weights() returns the model that it has trained.",
                manifest.round,
            )
        self.left_out(manifest.absent | manifest.rejected, manifest.participants)

    def left_out(self, reasons: Mapping[str, str], counted: Container[str]) -> None:
        """Update the count of consecutive rounds that each worker has missed, and log warnings.

        `reasons` has the workers that missed this round, and `counted` those that took part. A
        warning is logged after every `MISSES_BEFORE_WARNING` consecutive misses.
        """
        for name, reason in reasons.items():
            self._misses[name] = self._misses.get(name, 0) + 1
            if self._misses[name] % MISSES_BEFORE_WARNING == 0:
                logger.warning(
                    "Worker '%s' has missed %d rounds in a row (%s), so the model is ignoring its "
                    "data. Check that site; if it is only slow, raise %s.",
                    name,
                    self._misses[name],
                    reason,
                    "--max-staleness" if self._state.settings.buffer_size else "--round-timeout",
                )
        self._misses = {
            name: count
            for name, count in self._misses.items()
            if name in reasons or (name in self._state.enrolments() and name not in counted)
        }

    def evaluated(self, record: EvaluationRecord) -> None:
        workers, metrics = len(record.participants), _listed(record)
        logger.info("Evaluated round %d: %d workers%s.", record.round, workers, metrics)

    def _show_privacy(self, manifest: Manifest) -> None:
        spent = [("record", each.privacy) for each in manifest.participants.values()]
        for level, figure in (*spent, ("site", manifest.site_privacy)):
            if figure and figure.epsilon >= self._epsilon.get(level, 0):
                self._epsilon[level] = figure.epsilon
                self._metrics.epsilon.labels(level).set(figure.epsilon)

    def _give_notice(self, status: JobStatus, now: float) -> None:
        """Log what the job is waiting for, when that changes and otherwise once a minute."""
        is_joining, summary = status.phase == Phase.JOINING, status.summary
        below_quorum = self._state.is_stuck and not is_joining
        held_up = below_quorum or is_joining
        # Each notice goes to every worker, so a large job would do little else while they join.
        is_news = held_up and summary != self._notice and len(status.connected) <= MOST_TOLD_AT_ONCE
        if is_news or now >= self._noticed_at + REMINDER_SECONDS:
            self._notice, self._noticed_at = summary, now
            logger.log(logging.WARNING if below_quorum else logging.INFO, "%s", summary)
            if held_up:
                self._tell_workers(summary)


def _listed(record: Manifest | EvaluationRecord, most: int = 6) -> str:
    shown = listed_values(record.metrics, means_of_sites(record))[:most]
    return "".join(f", {each}" for each in shown)

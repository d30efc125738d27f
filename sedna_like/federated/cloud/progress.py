"""Progress reports for the log, the gauges and the workers."""

import logging
from collections import Counter

from sedna_like.federated.cloud.connection import Connections
from sedna_like.federated.cloud.prometheus import AggregatorMetrics
from sedna_like.federated.logic.rounds import Phase
from sedna_like.federated.logic.state import JobState, JobStatus
from sedna_like.metrics.statistics import without_class_values
from sedna_like.storage.records import EvaluationRecord, Manifest
from sedna_like.storage.sites import means_of_sites
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

TICK_SECONDS = 1.0
REMINDER_SECONDS = 60.0
MISSES_BEFORE_WARNING = 3
MOST_TOLD_AT_ONCE = 100


class ProgressReporter:
    """Shows the job's status while it waits, and each round and evaluation once it is stored."""

    def __init__(
        self, state: JobState, metrics: AggregatorMetrics, connections: Connections, now: float
    ) -> None:
        self._state = state
        self._metrics = metrics
        self._connections = connections
        self._notice = ""
        self._noticed_at = self._ticked_at = now
        self._misses: Counter[str] = Counter()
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
        for name in manifest.participants:
            del self._misses[name]
        for name, reason in (manifest.absent | manifest.rejected).items():
            self._misses[name] += 1
            if self._misses[name] % MISSES_BEFORE_WARNING == 0:
                logger.warning(
                    "Worker '%s' has missed %d rounds in a row (%s), so the model is ignoring its "
                    "data. Check that site; if it is only slow, raise %s.",
                    name,
                    self._misses[name],
                    reason,
                    "--max-staleness" if self._state.settings.buffer_size else "--round-timeout",
                )

        for name in list(self._misses):
            if name not in self._state.enrolments():
                del self._misses[name]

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
        """Say what holds the job up when that is news, and now and then in any case."""
        is_joining, summary = status.phase == Phase.JOINING, status.summary
        below_quorum = self._state.is_stuck and not is_joining
        held_up = below_quorum or is_joining
        # Each notice goes to every worker, so a large job would do little else while they join.
        is_news = held_up and summary != self._notice and len(status.connected) <= MOST_TOLD_AT_ONCE
        if is_news or now >= self._noticed_at + REMINDER_SECONDS:
            self._notice, self._noticed_at = summary, now
            logger.log(logging.WARNING if below_quorum else logging.INFO, "%s", summary)
            if held_up:
                self._connections.send_to_all(pb.AggregatorMessage(notice=pb.Notice(text=summary)))


def _listed(record: Manifest | EvaluationRecord, most: int = 6) -> str:
    shown, means = list(without_class_values(record.metrics).items())[:most], means_of_sites(record)
    return "".join(
        f", {name} {value:.4g}{' (mean of sites)' * (name in means)}" for name, value in shown
    )

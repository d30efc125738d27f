"""Tell the log, the metrics and the workers how the job is doing."""

import logging
from collections import Counter
from collections.abc import Mapping

from sedna_like.federated.cloud.hub import Hub
from sedna_like.storage.records import EvaluationRecord, Manifest
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

TICK_SECONDS = 1.0
REMINDER_SECONDS = 60.0
MISSES_BEFORE_WARNING = 3


class Progress:
    def __init__(self, hub: Hub, now: float) -> None:
        self._hub = hub
        self._notice = ""
        self._noticed_at = self._ticked_at = now
        self._misses: Counter[str] = Counter()

    def waiting(self, now: float) -> None:
        state, metrics = self._hub.state, self._hub.metrics
        if state.stored_round is None:
            metrics.enter("joining")
        elif state.training:
            metrics.enter("training")
        else:
            metrics.enter("releasing" if state.release else "evaluating")
        metrics.connected.set(len(self._hub.connections))
        # What follows looks at every worker, which is too much to do for every answer.
        if now >= self._ticked_at + TICK_SECONDS:
            self._ticked_at = now
            missing = state.waiting_for(now)
            unknown = state.settings.workers - len(state.present())
            metrics.awaited.set(max(0, unknown) if state.stored_round is None else len(missing))
            metrics.show_awaited({name: name in missing for name in state.roster.members})
            metrics.below_quorum.set(state.stuck_since is not None)
            self._give_notice(now)

    def round_stored(self, manifest: Manifest, url: str, now: float) -> None:
        self._notice, self._noticed_at = "", now
        self._hub.metrics.show_model("train", manifest.metrics)
        if manifest.round == 0:
            source = ", ".join(manifest.participants) or "initial_model"
            logger.info("Stored the starting model, from %s, in %s.", source, url)
            return
        logger.info(
            "Stored round %d of %d: %d workers, %d samples%s.",
            manifest.round,
            self._hub.settings.rounds,
            len(manifest.participants),
            sum(given.samples for given in manifest.participants.values()),
            _listed(manifest.metrics),
        )
        for name in manifest.participants:
            del self._misses[name]
        for name, reason in (manifest.absent | manifest.rejected).items():
            self._misses[name] += 1
            if self._misses[name] % MISSES_BEFORE_WARNING == 0:
                logger.warning(
                    "Worker '%s' has missed %d rounds in a row (%s), so the model is ignoring its "
                    "data. Check that site; if it is only slow, raise --round-timeout.",
                    name,
                    self._misses[name],
                    reason,
                )

    def evaluated(self, record: EvaluationRecord) -> None:
        workers, metrics = len(record.participants), _listed(record.metrics)
        logger.info("Evaluated round %d: %d workers%s.", record.round, workers, metrics)

    def _give_notice(self, now: float) -> None:
        """Say what holds the job up when that is news, and now and then in any case."""
        state = self._hub.state
        below_quorum = state.stuck_since is not None and state.stored_round is not None
        held_up = below_quorum or state.stored_round is None
        summary = state.summary(now)
        if now >= self._noticed_at + REMINDER_SECONDS or (held_up and summary != self._notice):
            self._notice, self._noticed_at = summary, now
            logger.log(logging.WARNING if below_quorum else logging.INFO, "%s", summary)
            for connection in self._hub.connections.values() if held_up else ():
                connection.send(pb.AggregatorMessage(notice=pb.Notice(text=summary)))


def _listed(metrics: Mapping[str, float], most: int = 6) -> str:
    return "".join(f", {name} {value:.4g}" for name, value in list(metrics.items())[:most])

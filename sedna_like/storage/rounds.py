"""Find a job's rounds: the last, the best, and those that can still be read."""

import logging
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Literal

from sedna_like.errors import DamagedError, InputError, SednaLikeError, printable
from sedna_like.storage.best import BestRound
from sedna_like.storage.records import Baselines, EvaluationRecord, Manifest
from sedna_like.storage.round_store import RoundStore
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)


def read_round(
    round_store: RoundStore, round: int | Literal["best"] | None
) -> tuple[Manifest, PackedModel]:
    """Read a round's model, by default the last one's."""
    while True:
        manifest = _find_manifest(round_store, round)
        try:
            return manifest, round_store.model(manifest)
        except DamagedError:
            # A running job may have pruned it since, in favour of a newer last or best.
            if _find_manifest(round_store, round) == manifest:
                raise


def no_rounds(round_store: RoundStore) -> InputError:
    jobs = ""
    # Keys that serve one job alone may not list the store.
    with suppress(SednaLikeError):
        jobs = printable(", ".join(round_store.jobs_in_store()), 200)
    remedy = (
        f"The jobs in that store are: {jobs}." if jobs else "Check the store and the job's name."
    )
    return InputError(f"There are no rounds in {round_store.url()}. {remedy}")


def _find_manifest(round_store: RoundStore, round: int | Literal["best"] | None) -> Manifest:
    generations = round_store.generations()
    if not generations:
        raise no_rounds(round_store)
    last = max(generations)
    wanted = last if round is None else round
    if wanted == "best":
        goal = round_store.manifest(last, generations[last]).settings.get("best_metric")
        best = find_best(round_store, str(goal), last).round if goal else None
        if best is None:
            raise InputError(
                f"{round_store.url()} has no best round. Give the aggregator a best_metric that "
                "the workers' evaluations report."
            )
        wanted = best
    if wanted not in generations:
        raise InputError(f"There is no round {round!r} in {round_store.url()}. The last is {last}.")
    return round_store.manifest(wanted, generations[wanted])


def find_best(round_store: RoundStore, goal: str, last: int) -> BestRound:
    """Judge the rounds as the job did. If that one's model is gone, judge those that are left."""
    stored = {manifest.round for manifest in loadable_manifests(round_store)}
    best = _best_of(round_store, goal, range(last + 1))
    if best.round is not None and best.round not in stored:
        best = _best_of(round_store, goal, {round for round in stored if round <= last})
    return best


def _best_of(round_store: RoundStore, goal: str, rounds: Container[int]) -> BestRound:
    best = BestRound(goal)
    for manifest in readable_manifests(round_store):
        if manifest.round in rounds and (evaluation := readable_evaluation(round_store, manifest)):
            best.consider(evaluation)
    return best


def loadable_manifests(round_store: RoundStore) -> Iterator[Manifest]:
    """Yield the manifests whose objects are still stored, one at a time: each can be large."""
    # The objects are listed second, so that those of a round committed meanwhile are among them.
    generations, present = round_store.generations(), round_store.object_keys()
    manifests = _intact_manifests(round_store, generations)
    return (m for m in manifests if all(stored.key in present for stored in m.objects))


def readable_manifests(round_store: RoundStore) -> Iterator[Manifest]:
    return _intact_manifests(round_store, round_store.generations())


def _intact_manifests(
    round_store: RoundStore, generations: Mapping[int, int]
) -> Iterator[Manifest]:
    for round, generation in generations.items():
        try:
            yield round_store.manifest(round, generation)
        except DamagedError as error:
            logger.warning("%s", error)


def readable_evaluation(round_store: RoundStore, manifest: Manifest) -> EvaluationRecord | None:
    """Damaged metrics are no reason to withhold a model that is intact."""
    try:
        return round_store.evaluation(manifest)
    except DamagedError as error:
        logger.warning("%s", error)
        return None


def readable_baselines(round_store: RoundStore, manifest: Manifest) -> Baselines:
    try:
        record = round_store.baselines(manifest)
    except DamagedError as error:
        logger.warning("%s", error)
        return {}
    return record.models if record else {}

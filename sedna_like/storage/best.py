"""Choose a job's best round by a metric, even if not every site evaluates every round."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

from sedna_like.errors import DamagedError
from sedna_like.metrics.statistics import class_of
from sedna_like.storage.records import Contribution, EvaluationRecord, Manifest
from sedna_like.storage.round_store import RoundStore, unless_damaged

ROUNDS_AWAITED = 2
"""How many rounds in a row the choice of a job's best round waits for a site that has stopped
evaluating. Those rounds cannot become the best. If the site stays away longer, later rounds are
compared without it."""
_CATCH_UP_ATTEMPTS = 100
_CATCH_UP_ROUNDS = 1_000


@dataclass
class BestRound:
    """A tracker of a job's best round so far, by one evaluation metric.

    Two rounds that were evaluated by the same sites are compared by the metric's overall value.
    Otherwise they are compared by the metric's weighted mean over the sites that evaluated both
    rounds, so that a round cannot win or lose merely because a site was absent.

    Where masks hide the sites' values, a change of sites is taken to change nothing: the first
    round with the new sites counts as equal to the round before, and later rounds gain or lose from
    there.
    """

    goal: str
    """The metric that decides the best round, with its direction: max:NAME or min:NAME."""
    round: int | None = None
    value: float = 0.0
    passed_over: int = 0
    """The number of rounds after the job's best round that do not count towards early stopping,
    because they were not evaluated or their evaluation could not be compared with the best."""
    _considered: int = -1
    _basis: tuple[bool, set[str]] | None = None
    """How the metric of the job's best round so far was computed, as a pair: whether it was
    computed exactly over all sites' rows (and not as a mean of their values), and the names of the
    sites that evaluated the round. Two rounds' overall values are comparable if their pairs are
    equal."""
    _by_site: dict[str, float | None] = field(default_factory=dict)
    """Each site's value, in the job's best round so far, of the metric that ranks the rounds, by
    site name. A site that missed the best round has its value from another round. None means that
    the metric is undefined (0 / 0) at the site, or that masks hide its value."""
    _unheard: set[str] = field(default_factory=set)
    """The names of the sites that were asked to evaluate the job's best round so far, but had not
    reported the metric that ranks the rounds, for that round or any earlier one."""
    _incomplete_in_a_row: int = 0
    _previous: tuple[object, float, float] = (None, 0.0, 0.0)
    """The last round that could be compared: its basis, its value, and how far it is behind the
    best round."""

    @property
    def metric(self) -> str:
        return self.goal.partition(":")[2]

    def rounds_without_gain(self, round: int) -> int:
        """Count the rounds since the job's best one, up to `round`, for early stopping.

        Rounds that were not evaluated, or could not be compared with the best one, do not count.
        """
        return 0 if self.round is None else round - self.round - self.passed_over

    def consider(self, record: EvaluationRecord) -> str | None:
        """Compare a round's evaluation with the best so far, and remember it if it is better.

        Return the reason if the two cannot be compared, and otherwise None.
        """
        if record.round <= self._considered:
            return None
        record = self._with_relayed_sites(record)
        self.passed_over += record.round - self._considered - 1  # These were never evaluated.
        self._considered, sites = record.round, self._values_in(record)
        if obstacle := self._obstacle(record, sites):
            self.passed_over += 1
            return obstacle
        lag = self._lag_of(record, sites)
        is_masked = any(answer.masked for answer in record.participants.values())
        if self.round is None or (lag < 0 if is_masked else self._is_beaten_by(record, sites)):
            lag = 0
            self.round, self.value, self.passed_over = record.round, record.metrics[self.metric], 0
            self._basis = self._basis_of(record, sites)
            self._by_site |= sites
            asked = {*record.absent, *record.rejected, *_answered(record)}
            self._unheard = asked - self._by_site.keys()
        else:
            self._by_site = sites | self._by_site
        self._previous = self._basis_of(record, sites), record.metrics[self.metric], lag
        return None

    @property
    def _sign(self) -> int:
        return 1 if self.goal.startswith("max:") else -1

    def _lag_of(self, record: EvaluationRecord, sites: dict[str, float | None]) -> float:
        """Return how far a round is behind the best, using only totals over the same sites."""
        basis, value = self._basis_of(record, sites), record.metrics[self.metric]
        if basis == self._basis:
            return self._sign * (self.value - value)
        previous_basis, previous_value, lag = self._previous
        return lag + (self._sign * (previous_value - value) if basis == previous_basis else 0)

    def _with_relayed_sites(self, record: EvaluationRecord) -> EvaluationRecord:
        """Return a round's evaluation record with one result per site, even behind a relay.

        A relay is an intermediate aggregator. Its combined result is replaced by its sites' own,
        under the names RELAY/SITE.
        """
        answers: dict[str, Contribution] = {}
        for name, answer in record.participants.items():
            # A relay that was stored without its sites has to be compared as one site throughout.
            is_split = answer.sites and name not in self._by_site
            sites = {f"{name}/{site}": each for site, each in answer.sites.items()}
            answers |= sites if is_split else {name: answer}
        return replace(record, participants=answers)

    def _values_in(self, record: EvaluationRecord) -> dict[str, float | None]:
        answers = {name: record.participants[name] for name in _answered(record)}
        whole, _ = class_of(self.metric, record.metrics) or (self.metric, None)
        return {
            name: answer.metrics.get(self.metric)
            for name, answer in answers.items()
            if self.metric in (*answer.metrics, *answer.undefined) or whole in answer.masked
        }

    def _obstacle(self, record: EvaluationRecord, sites: dict[str, float | None]) -> str | None:
        if self.metric not in record.metrics:
            return f"it lacks {self.metric}, and has {', '.join(record.metrics) or 'nothing'}"
        missing = self._by_site.keys() - sites.keys()
        self._incomplete_in_a_row = self._incomplete_in_a_row + 1 if missing else 0
        if record.statistics is None or not missing:
            return None
        # A site that replied without the metric got NaN, so the model is at fault: never ignore it.
        is_awaited = self._incomplete_in_a_row <= ROUNDS_AWAITED
        if is_awaited or missing & set(_answered(record)):
            names = sorted(missing)
            return (
                f"it has no {self.metric} from {', '.join(names[:5])}{', ...' * (len(names) > 5)}"
            )
        return None

    def _is_beaten_by(self, record: EvaluationRecord, sites: dict[str, float | None]) -> bool:
        sign = self._sign
        # Records without statistics are the first release's, which pruned by a direct comparison.
        if record.statistics is None or self._basis == self._basis_of(record, sites):
            return sign * record.metrics[self.metric] > sign * self.value
        heard = {*sites, *(name.partition("/")[0] for name in sites)}
        if self._unheard & heard and self._by_site.keys() <= sites.keys():
            return True
        gains = [
            sign * record.participants[name].samples * (value - before)
            for name, value in sites.items()
            if value is not None and (before := self._by_site.get(name)) is not None
        ]
        # With nothing in common, the sites that are here now decide from now on.
        return not gains or sum(gains) > 0

    def _basis_of(
        self, record: EvaluationRecord, sites: dict[str, float | None]
    ) -> tuple[bool, set[str]]:
        return self.metric in (record.statistics or {}), set(sites)


def find_best(round_store: RoundStore, goal: str, last: int) -> BestRound:
    """Find a job's best round up to round `last`, by reading its stored evaluations.

    `goal` is the metric to rank by, such as max:accuracy. If the best round's weights have been
    deleted from the store, return the best of the rounds that can still be loaded.
    """
    stored = {manifest.round for manifest in round_store.manifests(only_loadable=True)}
    best = best_of(round_store, goal, range(last + 1))
    if best.round is not None and best.round not in stored:
        best = best_of(round_store, goal, {round for round in stored if round <= last})
    return best


def follow_job(
    round_store: RoundStore, generations: dict[int, int], goal: str | None
) -> Iterator[Manifest]:
    """Yield a job's best round by `goal`, or its last if that is None, and then its successors.

    A running job may prune a round's weights before a reader gets them. That reader asks for the
    next manifest, which costs only the reading of the rounds stored since, so it catches up with
    the job. Nothing more is yielded once the answer stays the same. `generations` is the store's
    list of rounds, and gains the later ones.
    """
    best, previous = BestRound(goal or ""), None
    for _ in range(_CATCH_UP_ATTEMPTS):
        if goal:
            _consider_new(best, round_store, generations)
        wanted = best.round if goal else max(generations)
        if wanted is None or wanted == previous:
            break
        yield round_store.manifest(wanted, generations[wanted])
        previous, following = wanted, max(generations) + 1
        # One by one, since a long job stores several rounds while all its rounds are listed.
        with suppress(DamagedError):
            for round in range(following, following + _CATCH_UP_ROUNDS):
                generations[round] = round_store.manifest(round, 0).generation
    else:
        return
    if goal and (kept := find_best(round_store, goal, max(generations)).round) is not None:
        yield round_store.manifest(kept, generations[kept])


def _consider_new(best: BestRound, round_store: RoundStore, generations: dict[int, int]) -> None:
    """Show `best` the stored evaluations of the rounds after the last one that it has seen."""

    def read(round: int) -> EvaluationRecord | None:
        manifest = unless_damaged(round_store.manifest, round, generations[round])
        return unless_damaged(round_store.evaluation, manifest) if manifest else None

    gap: list[int] = []
    for round in range(best._considered + 1, max(generations) + 1):
        if round not in generations:
            continue
        if (found := read(round)) is None:
            gap.append(round)
            continue
        # Evaluations are stored in order, so only now is it certain which earlier ones exist.
        for record in chain(filter(None, map(read, gap)), [found]):
            best.consider(record)
        gap = []


def best_of(round_store: RoundStore, goal: str, rounds: Container[int]) -> BestRound:
    """Find the best of a job's `rounds` by `goal`, whether or not its weights are stored."""
    best = BestRound(goal)
    for manifest in round_store.manifests():
        if manifest.round in rounds and (found := unless_damaged(round_store.evaluation, manifest)):
            best.consider(found)
    return best


def _answered(record: EvaluationRecord) -> list[str]:
    return sorted(name for name, answer in record.participants.items() if answer.samples)

"""The synchronous training round."""

from collections import deque

from sedna_like.federated.logic.admission import Arrival
from sedna_like.federated.logic.responses import format_reasons
from sedna_like.federated.logic.roster import Roster
from sedna_like.federated.logic.rounds import Phase, Round, TaskKind
from sedna_like.settings.peers import AggregatorSettings, quorum_of
from sedna_like.strategies.sampling import sample


class TrainingRound(Round):
    """Has a sample of the workers train, and closes once it is settled and has its quorum."""

    kind, phase = TaskKind.TRAIN, Phase.TRAINING

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        super().__init__(number, roster, settings, now)
        self._reserves: deque[str] = deque()
        """Those whom the round asks next, if it needs more. Newcomers join at the end."""
        self._ask_at_first()

    def _ask_at_first(self) -> None:
        roster, settings = self._roster, self._settings
        if settings.sample_size is None:
            self._ask(roster.members)
            return
        # From the stored roster, so that a restarted aggregator draws the same.
        stored = {name for name, known in roster.recorded.items() if known.farewell is None}
        for names in (stored, roster.members.keys() - stored):
            self._reserves += sample(names, len(names), settings.seed, self.number)
        self._ask_reserves(settings.sample_size)

    def admit(self, name: str, arrival: Arrival) -> None:
        if arrival == Arrival.RECONNECTED:
            return
        if name in self.responses.asked:
            self.responses.forgive(name)
        else:
            self._reserves.append(name)

    def dismiss(self, name: str) -> None:
        if self._settings.sample_size and self.responses.expects(name):
            self._ask_reserves(1)

    def advance(self, now: float) -> bool:
        """If the round cannot reach its quorum, this asks more workers."""
        responses, shortfall = self.responses, self._quorum() - self._counted()
        if shortfall > 0 and (self._reserves or responses.retryable):
            self._ask_more(shortfall, now)
        settled = responses.is_settled(now)
        self.is_stuck = settled and shortfall > 0
        return settled and shortfall <= 0

    def is_hopeless(self, now: float) -> bool:
        is_short = self.is_stuck and self._counted() < self._quorum()
        return is_short and not self.responses.awaited(now)

    def summary(self, missing: dict[str, str]) -> str:
        given = self.responses
        gone = self._roster.departures.items() if self.is_stuck else ()
        missing = {
            n: f"left: {each.reason}" for n, each in gone if n not in given.answers
        } | missing
        missing |= {name: f"rejected: {why}" for name, why in given.rejected.items()}
        missing |= {name: "no samples" for name, each in given.answers.items() if not each.samples}
        return (
            f"Round {self.number} has {self._counted()} updates and needs {self._quorum()}. "
            f"Missing{format_reasons(missing) or ': workers that have yet to join'}."
        )

    def _counted(self) -> int:
        return sum(answer.samples > 0 for answer in self.responses.answers.values())

    def _quorum(self) -> int:
        return quorum_of(self._settings, len(self.responses.answers) - self._counted())

    def _ask_more(self, shortfall: int, now: float) -> None:
        responses = self.responses
        is_late = now >= responses.deadline
        if not is_late and len(responses.awaited(now)) >= shortfall:
            return
        self.newly_tasked |= responses.retry()
        if self._settings.sample_size is None:
            self._ask_reserves(len(self._reserves))
        elif is_late:
            self._ask(filter(self._roster.is_connected, self._reserves))
        else:
            # A restart would draw the same sample, so it must not be final.
            while self._reserves and (needed := shortfall - self._hoped_for(now)) > 0:
                self._ask_reserves(needed)

    def _hoped_for(self, now: float) -> int:
        """An explicit quorum asks for the same workers each time, so it waits for lost ones too."""
        if self._settings.quorum is None:
            return len(self.responses.awaited(now))
        return sum(name in self._roster.members for name in self.responses.unanswered())

    def _ask_reserves(self, count: int) -> None:
        asked = self.responses.asked
        wanted = len(asked) + count
        while self._reserves and len(asked) < wanted:
            if (name := self._reserves.popleft()) in self._roster.members:
                self._ask([name])

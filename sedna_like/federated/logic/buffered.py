"""Asynchronous rounds, which close after a fixed number of updates and wait for no slow worker.

After Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022.
"""

from dataclasses import replace

from sedna_like.federated.logic.roster import Arrival, Roster
from sedna_like.federated.logic.rounds import ClosedRound, Task, TrainingRound, sample
from sedna_like.settings.peers import AggregatorSettings


class BufferedRound(TrainingRound):
    """An asynchronous training round, which closes once it has `buffer_size` updates.

    A slower worker's update counts in a later round. A worker that has sent its update waits until
    the round is stored, and then trains from the new model. After the aggregator restarts, all
    workers train from the last stored model. No stored update was trained from that model, so no
    update can count twice.
    """

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        self._bases: dict[str, int] = {}
        """For each worker given a task, the round of the global model that it trains from."""
        self._too_stale: dict[str, str] = {}
        super().__init__(number, roster, settings, now)

    def task_for(self, name: str) -> Task | None:
        task = super().task_for(name)
        return task and task._replace(round=self._bases[name] + 1)

    def model_rounds(self) -> set[int]:
        return set(self._bases.values())

    def admit(self, name: str, arrival: Arrival) -> None:
        if arrival != Arrival.RECONNECTED and not self._excuse_evaluator(name):
            self.responses.forgive(name)

    def dismiss(self, name: str) -> None:
        """Do nothing when a worker leaves the job during an asynchronous round.

        No replacement need be chosen here, because `advance` gives training tasks to idle workers.
        """

    def advance(self, now: float) -> bool:
        assert self._settings.buffer_size
        self._ask_the_idle(now)
        if self._counted() >= self._settings.buffer_size:
            self.is_stuck = False
            return True
        return super().advance(now)

    def close(self, now: float) -> ClosedRound:
        closed = super().close(now)
        # A worker that is still training will count in a later round, so it is not absent.
        working = set(filter(self._roster.is_connected, closed.absent))
        absent = {name: why for name, why in closed.absent.items() if name not in working}
        return replace(closed, absent=self._too_stale_and_silent() | absent)

    def successor(self, now: float) -> "BufferedRound":
        following = BufferedRound(self.number + 1, self._roster, self._settings, now)
        limit = self._settings.max_staleness
        for name in self.responses.awaited(now):
            if self.number - self._bases[name] > limit:
                following._too_stale[name] = f"its update is over max_staleness, {limit} rounds"
            else:
                following._bases[name] = self._bases[name]
                following.responses.take_over(name, self.responses)
        return following

    def _ask_first_workers(self) -> None:
        """Do nothing when an asynchronous round opens: `advance` assigns its training tasks later.

        The tasks need the previous round's global model, which may not be stored yet.
        """

    def _too_stale_and_silent(self) -> dict[str, str]:
        answered = self.responses.answers.keys() | self.responses.rejected.keys()
        return {name: why for name, why in self._too_stale.items() if name not in answered}

    def _ask_the_idle(self, now: float) -> None:
        """Give a training task to every idle worker, or to enough to reach `sample_size`."""
        responses, settings = self.responses, self._settings
        members = self._roster.members
        idle = {name for name in members.keys() - responses.asked if members[name].trains}
        room = None
        if idle and settings.sample_size:
            idle = {name for name in idle if not self._roster.absence(name, now)}
            room = max(0, settings.sample_size - self._counted() - len(responses.awaited(now)))
        chosen = sample(idle, room, settings.seed, self.number)
        self._bases |= dict.fromkeys(chosen, self.number - 1)
        self._ask(chosen)

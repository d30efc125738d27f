"""A question put to some workers, and their answers so far."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from sedna_like.federated.logic.roster import Roster

Answer = TypeVar("Answer")

MAX_ATTEMPTS = 3


class Poll(Generic[Answer]):
    def __init__(self, round: int, chosen: Iterable[str], now: float, timeout: float) -> None:
        self.round = round
        self.chosen = set(chosen)
        self.opened_at = now
        self.deadline = now + timeout
        self.answers: dict[str, Answer] = {}
        self.rejected: dict[str, str] = {}
        self.attempts: Counter[str] = Counter()
        """How often each worker has been asked again."""
        self.may_recover: set[str] = set()

    def expects(self, name: str) -> bool:
        return name in self.chosen and name not in self.answers and name not in self.rejected

    def unanswered(self) -> set[str]:
        return self.chosen - self.answers.keys() - self.rejected.keys()

    def awaited(self, roster: Roster, now: float) -> list[str]:
        """List those who have not answered and are not lost."""
        return [name for name in self.unanswered() if not roster.absence(name, now)]

    def is_settled(self, roster: Roster, now: float) -> bool:
        """Say whether waiting longer is pointless, or no longer allowed."""
        return now >= self.deadline or all(roster.absence(n, now) for n in self.unanswered())

    def absent(self, roster: Roster, now: float) -> dict[str, str]:
        """Say why each worker that has not answered has not."""
        return {name: self._silence(name, roster, now) for name in sorted(self.unanswered())}

    def reject(self, name: str, reason: str, *, may_recover: bool) -> None:
        self.rejected[name] = reason
        if may_recover and self.attempts[name] + 1 < MAX_ATTEMPTS:
            self.may_recover.add(name)

    def forgive(self, name: str) -> None:
        """A worker that was restarted may have been mended too."""
        if name in self.rejected:
            self.may_recover.add(name)

    def ask_again(self) -> None:
        """Reopen the question for those whose failure might not repeat."""
        while self.may_recover:
            name = self.may_recover.pop()
            del self.rejected[name]
            self.attempts[name] += 1

    def _silence(self, name: str, roster: Roster, now: float) -> str:
        if absence := roster.absence(name, now):
            return absence
        if not roster.is_connected(name):
            return "disconnected"
        return "no answer by round_timeout" if now >= self.deadline else "working"


def named(reasons: Mapping[str, str], most: int = 8) -> str:
    """Return ': a (why), b (why)' for the end of a sentence, or nothing."""
    shown = [f"{name} ({reasons[name]})" for name in sorted(reasons)[:most]]
    if len(reasons) > most:
        shown.append(f"{len(reasons) - most} more")
    return f": {', '.join(shown)}" if shown else ""

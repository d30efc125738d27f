"""The workers that a round has asked, and their responses so far."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from sedna_like.federated.logic.roster import Roster
from sedna_like.storage.records import Contribution

MAX_ATTEMPTS = 3


class Responses:
    """Tracks who was asked, who has answered or was rejected, and who is still awaited."""

    def __init__(self, roster: Roster, now: float, timeout: float) -> None:
        self.asked: set[str] = set()
        self.opened_at = now
        self.asked_earlier: dict[str, float] = {}
        """When each worker was asked, if an earlier round did that."""
        self.deadline = now + timeout
        self.answers: dict[str, Contribution] = {}
        self.rejected: dict[str, str] = {}
        self.retries: Counter[str] = Counter()
        """How often each worker has been asked again."""
        self.retryable: set[str] = set()
        """The rejected workers whose failure might not repeat."""
        self._roster = roster

    def expects(self, name: str) -> bool:
        return name in self.asked and name not in self.answers and name not in self.rejected

    def unanswered(self) -> set[str]:
        return self.asked - self.answers.keys() - self.rejected.keys()

    def awaited(self, now: float) -> list[str]:
        """List those who have not answered and are not lost."""
        return [name for name in self.unanswered() if not self._roster.absence(name, now)]

    def is_settled(self, now: float) -> bool:
        """Say whether waiting longer is pointless, or no longer allowed."""
        return now >= self.deadline or all(self._roster.absence(n, now) for n in self.unanswered())

    def is_settled_and_quiet(self, now: float) -> bool:
        """Like `is_settled`, but a transfer that is under way outlasts the deadline."""
        return self.is_settled(now) and not any(
            self._roster.is_transferring(name, now) for name in self.awaited(now)
        )

    def absent(self, now: float) -> dict[str, str]:
        """Say why each worker that has not answered has not."""
        return {name: self._why_silent(name, now) for name in sorted(self.unanswered())}

    def asked_at(self, name: str) -> float:
        return self.asked_earlier.get(name, self.opened_at)

    def take_over(self, name: str, earlier: "Responses") -> None:
        """Go on waiting for a worker that an earlier round has asked."""
        self.asked.add(name)
        self.asked_earlier[name], self.retries[name] = earlier.asked_at(name), earlier.retries[name]

    def accept(self, name: str, answer: Contribution, now: float) -> None:
        self.answers[name] = replace(answer, seconds=round(now - self.asked_at(name), 3))

    def reject(self, name: str, reason: str, *, retryable: bool) -> None:
        self.rejected[name] = reason
        if retryable and self.retries[name] + 1 < MAX_ATTEMPTS:
            self.retryable.add(name)

    def retry(self) -> set[str]:
        """Take back the retryable rejections, and return whose they were."""
        names, self.retryable = self.retryable, set()
        for name in names:
            del self.rejected[name]
            self.retries[name] += 1
        return names

    def forgive(self, name: str) -> None:
        """Give a new process all its attempts: whoever restarted the worker may have fixed it."""
        self.rejected.pop(name, None)
        self.retryable.discard(name)
        del self.retries[name]

    def _why_silent(self, name: str, now: float) -> str:
        if absence := self._roster.absence(name, now):
            return absence
        if not self._roster.is_connected(name):
            return "disconnected"
        return "no answer by round_timeout" if now >= self.deadline else "working"


def format_reasons(reasons: Mapping[str, str], most: int = 8) -> str:
    """Return ': a (why), b (why)' for the end of a sentence, or nothing."""
    shown = [f"{name} ({reasons[name]})" for name in sorted(reasons)[:most]]
    if len(reasons) > most:
        shown.append(f"{len(reasons) - most} more")
    return f": {', '.join(shown)}" if shown else ""

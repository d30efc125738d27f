"""Model aliases such as `production`, each stored as an append-only log of its changes.

Each change is a numbered log entry (a `Move`), which is created atomically and only if its number
is unused. If two writers try to add the same entry, only one succeeds, and a reader never sees a
partly written entry.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from sedna_like.errors import DamagedError, SetupError
from sedna_like.settings.checks import check_name
from sedna_like.storage.records import encode, read_record
from sedna_like.storage.store import Store

LATEST = "latest"
_KEY = re.compile(r".*/(?P<alias>[^/@]+)@(?P<number>[0-9]{8})\.json")


@dataclass(frozen=True, kw_only=True)
class Move:
    """One entry in a model alias's log, pointing the alias at a version. The latest one counts."""

    format_version: int = 1
    number: int
    version: int
    moved_at: datetime
    undo: int | None
    """The log entry that a rollback of the model alias would return to, as its sequence number in
    the alias's log. None if there is nothing to roll back to."""


def is_alias(label: str) -> bool:
    """Return whether `label`, the part after the @ in a model reference, names an alias.

    Any label does, except an empty one, a version number and "latest".
    """
    return label not in ("", LATEST) and not label.isdecimal()


def check_alias(alias: str) -> None:
    check_name(alias, "model's alias")
    if not is_alias(alias):
        raise SetupError(
            f"'{alias}' cannot be an alias, because it names a version already. "
            "Choose a word such as production."
        )


def last_moves(store: Store, name: str) -> dict[str, int]:
    """Map each alias of the model `name` to the sequence number of its latest log entry."""
    matches = map(_KEY.fullmatch, store.keys(f"{name}/aliases"))
    return {match["alias"]: int(match["number"]) for match in matches if match}


class Alias:
    """A movable name, such as "production", for one version of a model. It can be rolled back."""

    def __init__(self, store: Store, name: str, alias: str) -> None:
        check_alias(alias)
        self._store = store
        self._name = name
        self._alias = alias

    def last_move(self) -> Move | None:
        number = self.last_number()
        return self._read(number) if number else None

    def point_at(
        self,
        version: int,
        undoes: Callable[[int], bool] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Point the model alias at `version`, retrying if another writer changes it meanwhile.

        `undoes` optionally marks earlier versions as rolled back, so that a later rollback skips
        them. It is called with each version number in the alias's history, newest first. Versions
        are marked until it first returns False.

        `check` may raise to prevent the move. The alias moves only if no other writer has moved it
        since `check` was last called.
        """
        while True:
            number = self.last_number()
            check()
            try:
                last = self._read(number) if number else None
                if last and last.version != version and undoes and undoes(last.version):
                    kept = (move for move in self._standing(last) if not undoes(move.version))
                    undo = next((move.number for move in kept), None)
                    moved = self._append(last.number + 1, version, undo)
                else:
                    moved = self.point_at_after(last, version)
            except DamagedError:
                # Log entries are never replaced, so a damaged one can only be superseded.
                moved = self._append(number + 1, version, undo=None)
            if moved:
                return

    def point_at_after(self, last: Move | None, version: int) -> bool:
        """Point the model alias at `version`, provided that `last` is still its latest log entry.

        Return False if another writer has added an entry first, and otherwise True. If `last`
        points at `version` already, nothing is written.
        """
        if last is None:
            return self._append(1, version, undo=None)
        return last.version == version or self._append(last.number + 1, version, last.number)

    def roll_back(self) -> int:
        """Point the model alias back at its previous version, and return that version's number.

        Versions that were rolled back earlier are skipped.
        """
        while True:
            last = self.last_move()
            earlier = next((move for move in self._standing(last) if move != last), None)
            if last is None or earlier is None:
                raise SetupError(
                    f"{self._name}@{self._alias} has no earlier version to return to. "
                    "Promote the version that you want instead."
                )
            if self._append(last.number + 1, earlier.version, earlier.undo):
                return earlier.version

    def has_rolled_back(self, version: int) -> bool:
        """Return whether this alias was rolled back from `version`, and has not returned to it."""
        history = self._history(self.last_move())
        return next((is_undone for move, is_undone in history if move.version == version), False)

    def has_rolled_back_since(self, number: int) -> bool:
        """Return whether any entry of the alias's log after entry `number` is a rollback."""
        # A promotion can be undone by returning to the entry just before it, and a rollback not.
        later = range(max(number, 1) + 1, self.last_number() + 1)
        return any(self._read(each).undo != each - 1 for each in later)

    def _standing(self, last: Move | None) -> Iterator[Move]:
        return (move for move, is_undone in self._history(last) if not is_undone)

    def _history(self, last: Move | None) -> Iterator[tuple[Move, bool]]:
        """Yield the alias's latest log entry for each model version, newest first.

        Each comes with whether that version was rolled back.
        """
        seen, in_force = set(), last and last.number
        for number in range(last.number if last else 0, 0, -1):
            try:
                move = self._read(number)
            except DamagedError:
                if number == in_force:
                    raise
                continue
            if move.version not in seen:
                seen.add(move.version)
                yield move, number != in_force
            if number == in_force:
                in_force = move.undo

    def last_number(self) -> int:
        """Return the number of the latest entry in the alias's log, or 0 if it has none."""
        return last_moves(self._store, self._name).get(self._alias, 0)

    def _append(self, number: int, version: int, undo: int | None) -> bool:
        move = Move(number=number, version=version, moved_at=datetime.now(UTC), undo=undo)
        return self._store.create(self._key(number), encode(move))

    def _read(self, number: int) -> Move:
        url = self._store.url(self._key(number))
        try:
            if (move := read_record(self._store, self._key(number), Move)) is None:
                raise DamagedError(f"{url} is missing.")
            if move.number != number:
                raise DamagedError(f"{url} is damaged: it holds move {move.number}.")
        except DamagedError as error:
            raise DamagedError(f"{error} Promote the version that you want.") from error
        return move

    def _key(self, number: int) -> str:
        return f"{self._name}/aliases/{self._alias}@{number:08d}.json"

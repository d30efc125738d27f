"""Aliases such as `production`, each stored as an append-only log of its moves between versions.

Each move is created only if its number is free. Of two writers that saw the same last move, one
therefore loses, and a reader never sees half a move.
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
    """One move of an alias. The alias points where its last move says."""

    format_version: int = 1
    number: int
    version: int
    moved_at: datetime
    undo: int | None
    """The number of the earlier move that a rollback of this one restores."""


def is_alias(label: str) -> bool:
    """Return whether the part of a reference after its @ is an alias."""
    return label not in ("", LATEST) and not label.isdecimal()


def check_alias(alias: str) -> None:
    check_name(alias, "model's alias")
    if not is_alias(alias):
        raise SetupError(
            f"'{alias}' cannot be an alias, because it names a version already. "
            "Choose a word such as production."
        )


def last_moves(store: Store, name: str) -> dict[str, int]:
    """Return the number of each alias's last move."""
    matches = map(_KEY.fullmatch, store.keys(f"{name}/aliases"))
    return {match["alias"]: int(match["number"]) for match in matches if match}


class Alias:
    """A name for one version of a model, which can be moved and rolled back."""

    def __init__(self, store: Store, name: str, alias: str) -> None:
        check_alias(alias)
        self._store = store
        self._name = name
        self._alias = alias

    def last_move(self) -> Move | None:
        number = self._last_number()
        return self._read(number) if number else None

    def point_at(self, version: int, undoes: Callable[[int], bool] | None = None) -> None:
        """Point the alias at `version`, and try again if another writer moves it meanwhile.

        The most recent versions for which `undoes(number)` is true then count as rolled back.
        """
        while True:
            try:
                last = self.last_move()
                if last and last.version != version and undoes and undoes(last.version):
                    kept = (move for move in self._standing(last) if not undoes(move.version))
                    undo = next((move.number for move in kept), None)
                    moved = self._append(last.number + 1, version, undo)
                else:
                    moved = self.point_at_after(last, version)
            except DamagedError:
                # A move is never replaced, so a new one is the only way past it.
                moved = self._append(self._last_number() + 1, version, undo=None)
            if moved:
                return

    def point_at_after(self, last: Move | None, version: int) -> bool:
        """Move the alias if it is still at `last`. Return whether it now points at `version`."""
        if last is None:
            return self._append(1, version, undo=None)
        return last.version == version or self._append(last.number + 1, version, last.number)

    def roll_back(self) -> int:
        """Move the alias to the last version that was not rolled back, and return its number."""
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
        """Return whether a version was rolled back and has not been promoted again since."""
        history = self._history(self.last_move())
        return next((is_undone for move, is_undone in history if move.version == version), False)

    def _standing(self, last: Move | None) -> Iterator[Move]:
        return (move for move, is_undone in self._history(last) if not is_undone)

    def _history(self, last: Move | None) -> Iterator[tuple[Move, bool]]:
        """Yield the last move to each version, newest first, with whether it was rolled back."""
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

    def _last_number(self) -> int:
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

"""An alias, as a log of moves that is only ever added to.

Each move is created only if its number is free. Of two writers that saw the same last move, one
therefore loses, and a reader never sees half a move.
"""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from sedna_like.errors import DamagedError, InputError
from sedna_like.models.records import Move, check_alias
from sedna_like.storage.store import Store
from sedna_like.storage.versioned import decode, encode

_KEY = re.compile(r".*/(?P<alias>[^/@]+)@(?P<number>[0-9]{8})\.json")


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
        """Promote a version. The same move rolls back the last ones for which `undoes` holds."""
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
        """Return to the last version before this one that is not rolled back, and return it."""
        while True:
            last = self.last_move()
            earlier = next((move for move in self._standing(last) if move != last), None)
            if last is None or earlier is None:
                raise InputError(
                    f"{self._name}@{self._alias} has no earlier version to return to. "
                    "Promote the version that you want instead."
                )
            if self._append(last.number + 1, earlier.version, earlier.undo):
                return earlier.version

    def has_rolled_back(self, version: int) -> bool:
        """Say whether a version has been rolled back, and not been promoted since."""
        history = self._history(self.last_move())
        return next((is_undone for move, is_undone in history if move.version == version), False)

    def _standing(self, last: Move | None) -> Iterator[Move]:
        return (move for move, is_undone in self._history(last) if not is_undone)

    def _history(self, last: Move | None) -> Iterator[tuple[Move, bool]]:
        """Yield the last move to each version, newest first, and whether it has been undone."""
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
        url, content = self._store.url(self._key(number)), self._store.read(self._key(number))
        try:
            if content is None:
                raise DamagedError(f"{url} is missing.")
            move = decode(content.tobytes(), Move, url)
            if move.number != number:
                raise DamagedError(f"{url} is damaged: it holds move {move.number}.")
        except DamagedError as error:
            raise DamagedError(f"{error} Promote the version that you want.") from error
        return move

    def _key(self, number: int) -> str:
        return f"{self._name}/aliases/{self._alias}@{number:08d}.json"

"""What a site must never forget of masked rounds: its secret, and with whom it was summed."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sedna_like.durable import DiskFullError, is_full, write_file
from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.edge.state import StateError
from sedna_like.federated.masking.keys import KEY_BYTES
from sedna_like.storage import versioned


@dataclass(frozen=True, kw_only=True)
class _Secret:
    """The site's secret, from which that of each update follows."""

    format_version: int = 1
    secret: bytes


@dataclass(frozen=True, kw_only=True)
class _Seal:
    """The only members with whom the site's update for one round may be unmasked."""

    format_version: int = 1
    names: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Terms:
    """The only `secure_range` and `clip_norm` under which the site masks in a job."""

    format_version: int = 1
    range: float
    clip_norm: float


class Seals:
    """A folder of small files, each written once. Unlike the state file, none may be lost."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def site_secret(self) -> bytes:
        fresh = _Secret(secret=secrets.token_bytes(KEY_BYTES))
        secret = (self._read("secret", _Secret) or self._create("secret", fresh)).secret
        if len(secret) != KEY_BYTES:
            raise self._error("its secret is damaged")
        return secret

    def pin(self, range: float, clip_norm: float) -> bool:
        """Keep the job's first terms for good. Return whether they are these.

        Two sums with different clipping would differ by the largest update alone. And a range
        that could be varied would measure an update, by whether it fits.
        """
        terms = _Terms(range=range, clip_norm=clip_norm)
        return (self._read("terms", _Terms) or self._create("terms", terms)) == terms

    def names(self, round: bytes) -> tuple[str, ...] | None:
        """Return the names that a round is sealed to. `round` is a digest that identifies it."""
        seal = self._read(round.hex(), _Seal)
        return seal.names if seal else None

    def seal(self, round: bytes, names: tuple[str, ...]) -> bool:
        """Seal a round durably, unless it is sealed. Return whether its seal has these names."""
        return self._create(round.hex(), _Seal(names=names)).names == names

    def _create(self, name: str, record: versioned.Record) -> versioned.Record:
        """Write a record unless there is one, and return whichever is there."""
        path = self._folder / f"{name}.json"
        try:
            with suppress(FileExistsError):
                write_file(path, [versioned.encode(record)], overwrite=False, mode=0o600)
        except OSError as error:
            if is_full(error):
                raise DiskFullError(f"Cannot write {path}: its disk is full.") from error
            raise self._error(error.strerror) from error
        if (stored := self._read(name, type(record))) is None:
            raise self._error(f"{path.name} has vanished")
        return stored

    def _read(self, name: str, kind: type[versioned.Record]) -> versioned.Record | None:
        path = self._folder / f"{name}.json"
        try:
            return versioned.decode(path.read_bytes(), kind, path.name)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._error(error.strerror) from error
        except (DamagedError, InputError) as error:
            raise self._error(str(error).removesuffix(".")) from error

    def _error(self, cause: str | None) -> StateError:
        return StateError(
            f"Cannot use the seals in {self._folder}: {cause}. Without them, this site's update "
            "could be unmasked. Repair the folder, or delete it once the job is past this round."
        )

"""The files in which a site records what it has committed to in secure aggregation."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sedna_like.durable import DiskFullError, is_full, write_file
from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.edge.state import StateError
from sedna_like.federated.masking.keys import KEY_BYTES
from sedna_like.storage import records


@dataclass(frozen=True, kw_only=True)
class _Secret:
    """The content of the file with the secret behind a site's secure aggregation keys."""

    format_version: int = 1
    secret: bytes


@dataclass(frozen=True, kw_only=True)
class _Seal:
    """The content of the file that commits a site to one secure aggregation group for a round.

    It names the group's members. The site's update may be summed with theirs, and with no others.
    """

    format_version: int = 1
    names: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Terms:
    """The content of the file that fixes a site's secure aggregation settings for a job.

    They are the largest weight change that can be encoded (`secure_range`), and `clip_norm`. The
    site refuses to mask an update with any other values.
    """

    format_version: int = 1
    range: float
    clip_norm: float


@dataclass(frozen=True, kw_only=True)
class _Question:
    """The content of the file that records for which model a site has given a round's metrics."""

    format_version: int = 1
    digest: bytes


class Seals:
    """The folder in which a site records its secure aggregation commitments, in write-once files.

    The files hold the secret behind the site's masks, the `secure_range` and `clip_norm` that it
    has accepted, the members of its group in each round, and the model whose metrics it has given
    in each round. They keep the aggregator from isolating the site's numbers by comparing two
    different sums that include them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def site_secret(self) -> bytes:
        fresh = _Secret(secret=secrets.token_bytes(KEY_BYTES))
        secret = (self._read("secret", _Secret) or self._create("secret", fresh)).secret
        if len(secret) != KEY_BYTES:
            raise self._error("its secret is damaged")
        return secret

    def pin(self, range: float, clip_norm: float) -> bool:
        """Save the secure aggregation `range` and `clip_norm` once, and return whether they match.

        The first call writes both values to disk, and later calls compare theirs with those.
        `range` is the largest weight change that can be encoded. An aggregator that could change
        `clip_norm` could isolate the largest update, by comparing two sums with different clipping.
        One that could change `range` could measure an update, by shrinking the range until the
        update no longer fits.
        """
        terms = _Terms(range=range, clip_norm=clip_norm)
        return (self._read("terms", _Terms) or self._create("terms", terms)) == terms

    def names(self, round: bytes) -> tuple[str, ...] | None:
        """Return the members of the masking group this site committed to for a round, or None."""
        seal = self._read(round.hex(), _Seal)
        return seal.names if seal else None

    def seal(self, round: bytes, names: tuple[str, ...]) -> bool:
        """Record on disk that the site's update for `round` may be summed only with `names`.

        `names` are the members of a secure aggregation group. Return false if the site has already
        committed to a different group for that round.
        """
        return self._create(round.hex(), _Seal(names=names)).names == names

    def may_answer(self, turn: bytes, question: bytes) -> bool:
        """Return whether the site has given no metrics in this `turn`, or only for this `question`.

        `turn` identifies the training or the evaluation of one round, whatever the model, and
        `question` is a digest of the model and the settings.
        """
        answered = self._read(f"metrics-{turn.hex()}", _Question)
        return answered is None or answered.digest == question

    def note_answer(self, turn: bytes, question: bytes) -> bool:
        """Record on disk that `turn` is used for `question`. Return false if it is for another."""
        return self._create(f"metrics-{turn.hex()}", _Question(digest=question)).digest == question

    def _create(self, name: str, record: records.Record) -> records.Record:
        """Write a JSON record to a file unless the file exists, and return the record on disk."""
        path = self._folder / f"{name}.json"
        try:
            with suppress(FileExistsError):
                write_file(path, [records.encode(record)], overwrite=False, mode=0o600)
        except OSError as error:
            if is_full(error):
                raise DiskFullError(f"Cannot write {path}: its disk is full.") from error
            raise self._error(error.strerror) from error
        if (stored := self._read(name, type(record))) is None:
            raise self._error(f"{path.name} has vanished")
        return stored

    def _read(self, name: str, kind: type[records.Record]) -> records.Record | None:
        path = self._folder / f"{name}.json"
        try:
            return records.decode(path.read_bytes(), kind, path.name)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._error(error.strerror) from error
        except (DamagedError, InputError) as error:
            raise self._error(str(error).removesuffix(".")) from error

    def _error(self, cause: str | None) -> StateError:
        return StateError(
            f"Cannot use the seals in {self._folder}: {cause}. Without them, this site's update "
            "could be unmasked. Repair the folder. Or, once the job is past this round, delete it "
            "and give --start-afresh state."
        )

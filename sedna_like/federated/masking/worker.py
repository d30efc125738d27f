"""The worker's part of secure aggregation.

In each round the worker sends a signed "statement" of its public key and sample count, uploads its
masked update, and then reveals the key of its own mask. Before revealing the key, it writes its
group's members to a file, the "seal", and from then on refuses any other group in that round.
"""

import hashlib
import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from sedna_like.durable import DiskFullError, is_full, write_file
from sedna_like.errors import DamagedError, InputError, SetupError
from sedna_like.federated.edge.state import StateError
from sedna_like.federated.edge.trainer import LocalTrainer, TrainRequest
from sedna_like.federated.masking.keys import (
    KEY_BYTES,
    GroupRefusedError,
    Membership,
    UpdateKeys,
    labelled_sha256,
)
from sedna_like.federated.masking.ring import Ring
from sedna_like.federated.queries import (
    SUM_BYTES,
    ColumnQuery,
    MaskedQuery,
    add_sums,
    pack_sums,
    unpack_sums,
)
from sedna_like.federated.results import Result
from sedna_like.settings.peers import WorkerSettings
from sedna_like.storage import records
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Bytes, Payload


class MaskedAnswer(NamedTuple):
    """A worker's reply to one step of a secure aggregation round. It has no unmasked weights."""

    masking: pb.MaskingAnswer
    result: Result = Result(0, {})
    payload: Payload | None = None


@dataclass(frozen=True)
class _Trained:
    """A locally trained update that is ready for secure aggregation, with its masking keys."""

    result: Result
    weights: Bytes
    base: Bytes
    ring: Ring
    clip_factor: float
    keys: UpdateKeys
    statement: pb.Statement
    round: bytes
    """A digest that identifies the round, made from the job, round number and global model. It is
    the name of the file in which the site records its secure aggregation group for that round."""


class Masker:
    """Performs a worker's steps of a secure aggregation round, on the estimator's thread.

    A restarted worker can resume at any step, because the aggregator's message for a step has all
    of that step's inputs, and the trained update is saved in the worker's state folder.
    """

    def __init__(self, settings: WorkerSettings, trainer: LocalTrainer) -> None:
        trainer.site_state.is_masked = True
        self._settings = settings
        self._trainer = trainer
        self._membership = Membership(settings)
        self._last: tuple[object, _Trained | Result] | None = None

    @property
    def _seals(self) -> "Seals":
        return Seals(self._trainer.site_state.seals_folder)

    def answer(self, task: pb.Task, request: TrainRequest) -> MaskedAnswer:
        trained = self._trained(task, request)
        if task.kind == pb.Task.TRAIN_MASKED:
            return self._statement(trained)
        if isinstance(trained, Result):
            raise GroupRefusedError("This site has no samples, so it is in no group.")
        members = task.masking.members
        digest = self._membership.check(members, trained.statement)
        names = tuple(member.name for member in members)
        if task.kind == pb.Task.MASK and self._seals.names(trained.round) in (None, names):
            return MaskedAnswer(pb.MaskingAnswer(), payload=_masked(trained, task.masking, digest))
        if task.kind == pb.Task.UNMASK and self._seals.seal(trained.round, names):
            return MaskedAnswer(pb.MaskingAnswer(self_key=trained.keys.self_key(digest)))
        raise GroupRefusedError(
            f"Round {task.round} is sealed to other members. The difference between two sums "
            "would give an update away."
        )

    def _statement(self, trained: _Trained | Result) -> MaskedAnswer:
        if isinstance(trained, Result):
            return MaskedAnswer(pb.MaskingAnswer(), trained)
        sealed = self._seals.names(trained.round)
        answer = pb.MaskingAnswer(statement=trained.statement, sealed_to=sealed)
        self._membership.sign(answer.statement)
        return MaskedAnswer(answer, trained.result)

    def _trained(self, task: pb.Task, request: TrainRequest) -> _Trained | Result:
        """Train locally for a secure aggregation round, and return the update and its mask keys.

        The round's later steps get the cached update, as long as the model and settings are the
        same. If the site has no samples, return only the training `Result`.
        """
        terms, model = task.masking, request.model
        if not (0 < terms.range < math.inf and 0 <= terms.clip_norm < math.inf):
            raise SetupError("The aggregator's secure_range or clip_norm is not a positive number.")
        if not self._seals.pin(terms.range, terms.clip_norm):
            raise GroupRefusedError(
                "The aggregator has changed secure_range or clip_norm, which could give an update "
                "away. If this site agrees, delete terms.json from the seals in its state folder.",
                private=f"They are in {self._trainer.site_state.seals_folder}.",
            )
        job = self._settings.job, task.job_id, task.round
        # The tensors' names are left out, because sites that fit together may differ in them.
        layout = model.packings.layout
        tensors = [(each.shape, each.dtype, each.role) for each in layout.tensors]
        schema = msgspec.json.encode((self._trainer.schema, tensors, layout.framework))
        settings = schema, task.hyperparameters, terms.range, terms.clip_norm
        # Payloads compare by identity, since their digests are not cryptographic.
        inputs = job, settings, task.seed, model.changing, model.frozen
        if self._last is None or self._last[0] != inputs:
            self._last = None
            base = [hashlib.sha256(part.data.data).digest() for part in inputs[-2:]]
            round = labelled_sha256("round", job, base)
            context = labelled_sha256("context", round, settings)
            self._last = inputs, self._train(request, terms, round, context)
        return self._last[1]

    def _train(
        self, request: TrainRequest, terms: pb.Masking, round: bytes, context: bytes
    ) -> _Trained | Result:
        result, update = self._trainer.train(replace(request, compression="", context=context))
        if update is None:
            return result
        ring = Ring(request.model.packings.changing, terms.range)
        weights, base = update.data, request.model.changing.data
        with np.errstate(all="ignore"):
            clip_factor = ring.clip_factor(weights, base, terms.clip_norm)
            if not ring.fits(weights, base, clip_factor):
                # This text leaves the site, so it must not give the size of the change.
                raise SetupError(
                    f"A weight is not finite, or has changed by more than {terms.range:g}. Lower "
                    "the learning rate, or give the aggregator clip_norm or a larger secure_range. "
                    "Each site agrees to such a change by deleting terms.json from its seals."
                )
        keys = UpdateKeys(self._seals.site_secret(), context, weights.data)
        statement = pb.Statement(
            name=self._settings.name,
            samples=result.samples,
            public_key=keys.public_key,
            context=context,
        )
        return _Trained(result, weights, base, ring, clip_factor, keys, statement, round)


def _masked(trained: _Trained, group: pb.Masking, digest: bytes) -> Payload:
    """Return a site's update, encoded as integers and masked for secure aggregation.

    The site adds a mask of its own, and one mask that it shares with each other group member. Of
    each pair, the site whose name sorts first adds the shared mask, and the other subtracts it.
    """
    own, keys = trained.statement, trained.keys
    added, subtracted = [keys.self_key(digest)], list[bytes]()
    for other in group.members:
        if other.name != own.name:
            try:
                key = keys.pair_key(digest, (own.name, other.name), other.public_key)
            except ValueError:
                raise GroupRefusedError("A member's public key cannot be used.") from None
            (added if own.name < other.name else subtracted).append(key)
    share = own.samples / sum(member.samples for member in group.members)
    data = trained.ring.integers(trained.weights, trained.base, trained.clip_factor, share)
    trained.ring.mask(data, added, subtracted)
    return Payload.of(data)


class QueryMasker:
    """Masks a site's column sums for secure aggregation, with a new key for each query.

    The constructor's `answer` function computes the unmasked sums.
    """

    def __init__(self, settings: WorkerSettings, answer: Callable[[ColumnQuery], object]) -> None:
        self._settings = settings
        self._plain_answer = answer
        self._membership = Membership(settings)
        self._stated: tuple[ColumnQuery, UpdateKeys, pb.Statement] | None = None

    def answer(self, masked: MaskedQuery) -> bytes:
        """Answer one of the two steps of a securely aggregated query for the site's column sums.

        In the first step, return a new, signed public key. In the second, the query lists the keys
        of all sites in the group: return the site's column sums, masked with those keys.
        """
        query, stated, self._stated = masked.query, self._stated, None
        if not masked.members:
            context = labelled_sha256("query", self._settings.job, query)
            keys = UpdateKeys(secrets.token_bytes(KEY_BYTES), context, memoryview(b""))
            own = pb.Statement(
                name=self._settings.name, samples=1, public_key=keys.public_key, context=context
            )
            self._membership.sign(own)
            self._stated = query, keys, own
            return own.SerializeToString()
        if stated is None or stated[0] != query:
            raise GroupRefusedError("The aggregator asks for masked sums without a new key.")
        (_, keys, own), digest = stated, labelled_sha256("query members", masked.members)
        masks = []
        try:
            members = [pb.Statement.FromString(member) for member in masked.members]
            for other in (member for member in members if member.name != own.name):
                key = keys.pair_key(digest, (own.name, other.name), other.public_key)
                mask = unpack_sums(hashlib.shake_256(key).digest(query.length * SUM_BYTES))
                masks.append(mask if own.name < other.name else tuple(-each for each in mask))
        except (DecodeError, ValueError):
            raise GroupRefusedError("A member's public key cannot be used.") from None
        self._membership.check(members, own)
        return pack_sums(add_sums([self._plain_answer(query), *masks]))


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


class Seals:
    """The folder in which a site records its secure aggregation commitments, in write-once files.

    The files hold the secret behind the site's masks, the `secure_range` and `clip_norm` that it
    has accepted, and the members of its group in each round. They keep the aggregator from
    isolating the site's update by comparing two different sums that include it.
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

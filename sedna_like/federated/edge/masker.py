"""A worker's side of a masked round: it states, masks, and at last gives its self key."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from sedna_like.errors import InputError, SetupError
from sedna_like.federated.edge.requests import Trainer, TrainRequest
from sedna_like.federated.masking.keys import UpdateKeys, labelled_sha256
from sedna_like.federated.masking.members import GroupRefusedError, Membership
from sedna_like.federated.masking.ring import Ring
from sedna_like.federated.masking.seals import Seals
from sedna_like.federated.results import Result
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Bytes, Payload


class OutOfRangeError(InputError):
    """A change cannot be masked. The text leaves the site, so it gives no value."""


class MaskedAnswer(NamedTuple):
    """What a worker offers for one task of a masked round. It holds no plain update."""

    masking: pb.MaskingAnswer
    result: Result = Result(0, {})
    payload: Payload | None = None


@dataclass(frozen=True)
class _Trained:
    """An update that fits the ring, with all that masking it takes."""

    result: Result
    weights: Bytes
    base: Bytes
    ring: Ring
    shortening: float
    keys: UpdateKeys
    statement: pb.Statement
    round: bytes
    """The digest of what a seal holds for: the job's id, the round and its base model."""


class Masker:
    """Answers the tasks of masked rounds, on the trainer's thread.

    Each task has all that it needs, so a restarted worker can go on at any step. The trainer then
    recalls its update from `state_dir`.
    """

    def __init__(self, settings: WorkerSettings, trainer: Trainer) -> None:
        if (state := trainer.site_state) is None:
            raise SetupError("A relay cannot take part in a job with secure aggregation.")
        state.is_masked = True
        self._settings = settings
        self._trainer = trainer
        self._membership = Membership(settings)
        self._seals = Seals(state.folder / f"{settings.name}.seals")
        self._last: tuple[object, _Trained | Result] | None = None

    def answer(self, task: pb.Task, request: TrainRequest) -> MaskedAnswer:
        trained = self._trained(task, request)
        if task.kind == pb.Task.TRAIN_MASKED:
            return self._state(trained)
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

    def _state(self, trained: _Trained | Result) -> MaskedAnswer:
        if isinstance(trained, Result):
            return MaskedAnswer(pb.MaskingAnswer(), trained)
        sealed = self._seals.names(trained.round)
        answer = pb.MaskingAnswer(statement=trained.statement, sealed_to=sealed)
        self._membership.sign(answer.statement)
        return MaskedAnswer(answer, trained.result)

    def _trained(self, task: pb.Task, request: TrainRequest) -> _Trained | Result:
        """Train, unless the last task had the same inputs. A site without samples has no update."""
        terms, model = task.masking, request.model
        if not (0 < terms.range < math.inf and 0 <= terms.clip_norm < math.inf):
            raise InputError("The aggregator's secure_range or clip_norm is not a positive number.")
        if not self._seals.pin(terms.range, terms.clip_norm):
            raise GroupRefusedError(
                "The aggregator has changed secure_range or clip_norm, which could give an update "
                "away. If this site agrees, delete terms.json from the seals in its state_dir."
            )
        job = self._settings.job, task.job_id, task.round
        schema = msgspec.json.encode((self._trainer.schema, model.packings.layout))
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
            shortening = ring.shortening(weights, base, terms.clip_norm)
            if not ring.fits(weights, base, shortening):
                raise OutOfRangeError(
                    f"A weight is not finite, or has changed by more than {terms.range:g}. Lower "
                    "the learning rate, or give the aggregator clip_norm or a larger secure_range. "
                    "Each site agrees to such a change by deleting terms.json from its state_dir."
                )
        keys = UpdateKeys(self._seals.site_secret(), context, weights.data)
        statement = pb.Statement(
            name=self._settings.name,
            samples=result.samples,
            public_key=keys.public_key,
            context=context,
        )
        return _Trained(result, weights, base, ring, shortening, keys, statement, round)


def _masked(trained: _Trained, group: pb.Masking, digest: bytes) -> Payload:
    """Of each pair, the first name adds their mask, and the second subtracts it."""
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
    data = trained.ring.integers(trained.weights, trained.base, trained.shortening, share)
    trained.ring.mask(data, added, subtracted)
    return Payload.of(data)

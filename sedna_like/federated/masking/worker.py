"""The worker's part of secure aggregation.

For each round's training, and for its evaluation, the worker sends a signed "statement" of its
public key and sample count, uploads its masked numbers, and then reveals the key of its own mask.
Before revealing the key, it writes its group's members to a file, the "seal", and from then on
refuses any other group for that answer.
"""

import hashlib
import logging
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from sedna_like.errors import SetupError
from sedna_like.federated.edge.trainer import LocalTrainer, TrainRequest
from sedna_like.federated.masking.keys import (
    KEY_BYTES,
    GroupRefusedError,
    Membership,
    UpdateKeys,
    labelled_sha256,
)
from sedna_like.federated.masking.metric_sums import NUMBER_BYTES, MetricLayout, StatedMetrics
from sedna_like.federated.masking.ring import Ring, mask_sums
from sedna_like.federated.masking.seals import Seals
from sedna_like.federated.queries import SUM_BYTES, ColumnQuery, MaskedQuery, pack_sums
from sedna_like.federated.results import Result
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import demands_masking
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Bytes, PackedModel, Payload

logger = logging.getLogger(__name__)


class MaskedAnswer(NamedTuple):
    """A worker's reply to one step of secure aggregation. It has no unmasked weights.

    The site's outbound filter removes the metrics from `result`, unless the site discloses them.
    """

    masking: pb.MaskingAnswer
    result: Result = Result(0, {})
    payload: Payload | None = None


class _Update(NamedTuple):
    """Locally trained weights, with what is needed to encode their change as integers."""

    weights: Bytes
    base: Bytes
    ring: Ring
    clip_factor: float


@dataclass(frozen=True)
class _Prepared:
    """The outcome of local training or evaluation, ready to be masked, with its keys."""

    result: Result
    permitted: Result
    """The part of `result` that the site's policy lets into a masked sum."""
    stated: StatedMetrics
    update: _Update | None
    keys: UpdateKeys
    statement: pb.Statement
    seal: bytes
    """A digest of the job, the round and the global model. It names the file in which the site
    records its group."""
    turn: bytes
    """A digest of the job and the round, without the model. Metrics are given once for each."""
    question: bytes
    """A digest of everything that the aggregator has chosen: the model, settings and seed."""


class Masker:
    """Performs a worker's steps of secure aggregation, on the estimator's thread.

    A restarted worker can resume at any step, because the aggregator's message for a step has all
    of that step's inputs, and the trained update is saved in the worker's state folder.
    """

    def __init__(self, settings: WorkerSettings, trainer: LocalTrainer) -> None:
        trainer.site_state.is_masked = True
        self._settings = settings
        self._trainer = trainer
        self._membership = Membership(settings)
        self._last: dict[int, tuple[tuple[object, ...], _Prepared | Result]] = {}
        """The inputs and the outcome of the last training and of the last evaluation."""

    @property
    def _seals(self) -> Seals:
        return Seals(self._trainer.site_state.seals_folder)

    def answer(self, task: pb.Task, request: TrainRequest) -> MaskedAnswer:
        own, stage, seals = self._prepared(task, request), task.masking.stage, self._seals
        if stage == pb.Masking.SIGN:
            return self._statement(own)
        if isinstance(own, Result):
            raise GroupRefusedError("This site has nothing to add to a sum, so it is in no group.")
        members = task.masking.members
        digest = self._membership.check(members, own.statement)
        names = tuple(member.name for member in members)
        if stage == pb.Masking.MASK and seals.names(own.seal) in (None, names):
            return _masked(own, members, digest)
        if stage == pb.Masking.UNMASK and seals.seal(own.seal, names):
            if own.stated.forms and not seals.note_answer(own.turn, own.question):
                raise GroupRefusedError(f"Round {task.round} was answered for another model.")
            return MaskedAnswer(pb.MaskingAnswer(self_key=own.keys.self_key(digest)))
        raise GroupRefusedError(
            f"Round {task.round} is sealed to other members. The difference between two sums "
            "would give a site's own numbers away."
        )

    def keep_only(self, model: PackedModel) -> None:
        """Free the outcomes for other global models than `model`, which hold those models."""
        self._last = {kind: last for kind, last in self._last.items() if model.changing in last[0]}

    def _statement(self, own: _Prepared | Result) -> MaskedAnswer:
        if isinstance(own, Result):
            return MaskedAnswer(pb.MaskingAnswer(), own)
        answer = pb.MaskingAnswer(statement=own.statement, sealed_to=self._seals.names(own.seal))
        self._membership.sign(answer.statement)
        return MaskedAnswer(answer, own.result)

    def _prepared(self, task: pb.Task, request: TrainRequest) -> _Prepared | Result:
        """Train or evaluate for a masked round, and return the outcome with its keys.

        The later steps get the cached outcome, as long as the model and settings are the same. If
        the site has nothing to add to a sum, return only the `Result`.
        """
        terms, model = task.masking, request.model
        job = self._settings.job, task.job_id, task.round
        # The tensors' names are left out, because sites that fit together may differ in them.
        layout = model.packings.layout
        tensors = [(each.shape, each.dtype, each.role) for each in layout.tensors]
        schema = msgspec.json.encode((self._trainer.schema, tensors, layout.framework))
        settings = schema, task.hyperparameters, terms.range, terms.clip_norm
        # Payloads compare by identity, since their digests are not cryptographic.
        inputs = job, settings, task.seed, model.changing, model.frozen
        if task.kind not in self._last or self._last[task.kind][0] != inputs:
            self._last.pop(task.kind, None)
            self.keep_only(model)
            purpose = "round" if task.kind == pb.Task.TRAIN else "evaluation"
            base = [hashlib.sha256(part.data.data).digest() for part in inputs[-2:]]
            seal, turn = labelled_sha256(purpose, job, base), labelled_sha256(purpose, job)
            context = labelled_sha256("context", seal, settings)
            self._last[task.kind] = inputs, self._prepare(task, request, seal, turn, context)
        return self._last[task.kind][1]

    def _prepare(
        self, task: pb.Task, request: TrainRequest, seal: bytes, turn: bytes, context: bytes
    ) -> _Prepared | Result:
        if task.kind == pb.Task.TRAIN:
            result, update = self._train(request, task.masking, context)
        else:
            result, update = self._trainer.evaluate(request.model, task.round), None
        policy, question = self._trainer.policy, labelled_sha256("question", context, task.seed)
        stated, permitted = StatedMetrics.of(result, policy), result.permitted_by(policy)
        if not self._seals.may_answer(turn, question):
            logger.warning(
                "This site has given the metrics of round %d for other weights or settings, and "
                "does not give them again.",
                task.round,
            )
            stated = StatedMetrics()
        if not (result.samples and (update or stated.forms)):
            return result
        # The keys follow from all that they hide, so that no mask is used on two different values.
        hidden = labelled_sha256("metrics", context, stated, permitted)
        weights = update.weights.data if update else memoryview(b"")
        keys = UpdateKeys(self._seals.site_secret(), hidden, weights)
        statement = pb.Statement(
            name=self._settings.name,
            samples=result.samples,
            public_key=keys.public_key,
            context=context,
            metric_forms=msgspec.json.encode(stated),
        )
        return _Prepared(result, permitted, stated, update, keys, statement, seal, turn, question)

    def _train(
        self, request: TrainRequest, terms: pb.Masking, context: bytes
    ) -> tuple[Result, _Update | None]:
        if not (0 < terms.range < math.inf and 0 <= terms.clip_norm < math.inf):
            raise SetupError("The aggregator's secure_range or clip_norm is not a positive number.")
        if not self._seals.pin(terms.range, terms.clip_norm):
            raise GroupRefusedError(
                "The aggregator has changed secure_range or clip_norm, which could give an update "
                "away. If this site agrees, delete terms.json from the seals in its state folder.",
                private=f"They are in {self._trainer.site_state.seals_folder}.",
            )
        result, update = self._trainer.train(replace(request, compression="", context=context))
        if update is None:
            return result, None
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
        return result, _Update(weights, base, ring, clip_factor)


def _masked(own: _Prepared, members: Sequence[pb.Statement], digest: bytes) -> MaskedAnswer:
    """Return a site's metrics and update, encoded as integers and masked for its group.

    The site adds a mask of its own, and one mask that it shares with each other member.
    """
    added, subtracted = _pair_keys(own.keys, own.statement.name, members, digest)
    added.append(own.keys.self_key(digest))
    try:
        layout = MetricLayout([StatedMetrics.parse(member.metric_forms) for member in members])
    except ValueError:
        raise GroupRefusedError("A member's list of metrics is malformed.") from None
    sums = mask_sums(layout.sums(own.permitted, own.stated), NUMBER_BYTES, added, subtracted)
    answer = MaskedAnswer(pb.MaskingAnswer(metric_sums=pack_sums(sums, NUMBER_BYTES)))
    if own.update is None:
        return answer
    weights, base, ring, clip_factor = own.update
    share = own.statement.samples / sum(member.samples for member in members)
    data = ring.integers(weights, base, clip_factor, share)
    ring.mask(data, added, subtracted)
    return answer._replace(payload=Payload.of(data))


def _pair_keys(
    keys: UpdateKeys, name: str, members: Sequence[pb.Statement], digest: bytes
) -> tuple[list[bytes], list[bytes]]:
    """Return the keys of the shared masks that the site `name` adds, and of those it subtracts.

    Of each pair of members, the one whose name sorts first adds their mask.
    """
    added, subtracted = list[bytes](), list[bytes]()
    for other in members:
        if other.name != name:
            try:
                key = keys.pair_key(digest, (name, other.name), other.public_key)
            except ValueError:
                raise GroupRefusedError("A member's public key cannot be used.") from None
            (added if name < other.name else subtracted).append(key)
    return added, subtracted


class QueryKeys:
    """Agrees with a group of sites on the keys that mask answers to queries, in two steps.

    The keys are random and are never stored, so a restarted worker cannot use a mask twice.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self.names: tuple[str, ...] = ()
        """The members of the group with which the keys were last agreed."""
        self.added: list[bytes] = []
        self.subtracted: list[bytes] = []
        self._settings = settings
        self._membership = Membership(settings)
        self._stated: tuple[object, UpdateKeys, pb.Statement] | None = None

    def state(self, question: object) -> bytes:
        """Return a new, signed public key for a `question`, which every member must be asked."""
        context = labelled_sha256("query", self._settings.job, question)
        keys = UpdateKeys(secrets.token_bytes(KEY_BYTES), context, memoryview(b""))
        own = pb.Statement(
            name=self._settings.name, samples=1, public_key=keys.public_key, context=context
        )
        self._membership.sign(own)
        self._stated = question, keys, own
        return own.SerializeToString()

    def agree(self, question: object, statements: Sequence[bytes]) -> None:
        """Check the group's signed keys, and derive the keys of the masks that this site shares."""
        stated, self._stated = self._stated, None
        if stated is None or stated[0] != question:
            raise GroupRefusedError("The aggregator asks for masked sums without a new key.")
        _, keys, own = stated
        try:
            members = [pb.Statement.FromString(member) for member in statements]
        except DecodeError:
            raise GroupRefusedError("A member's statement is malformed.") from None
        digest = self._membership.check(members, own)
        self.added, self.subtracted = _pair_keys(keys, own.name, members, digest)
        self.names = tuple(member.name for member in members)


class QueryMasker:
    """Masks a site's column sums for secure aggregation, with a new key for each query.

    The constructor's `answer` function computes the unmasked sums.
    """

    def __init__(self, settings: WorkerSettings, answer: Callable[[ColumnQuery], Any]) -> None:
        self._settings = settings
        self._plain_answer = answer
        self._keys = QueryKeys(settings)
        self._group: tuple[str, ...] = ()
        """The members for whom the site has last masked its sums."""

    def answer(self, masked: MaskedQuery) -> bytes:
        """Answer one of the two steps of a securely aggregated query for the site's column sums.

        In the first step, return a new, signed public key. In the second, the query lists the keys
        of all sites in the group: return the site's column sums, masked with those keys.
        """
        query, keys = masked.query, self._keys
        if not masked.members:
            return keys.state(query)
        keys.agree(query, masked.members)
        if demands_masking(self._settings) and self._group not in ((), keys.names):
            raise GroupRefusedError(
                "The aggregator asks for this site's statistics again, with other sites. The "
                "difference between the two totals could give a site's own away. If the job's "
                "sites have really changed, start the worker again."
            )
        self._group = keys.names
        sums = self._plain_answer(query)
        return pack_sums(mask_sums(sums, SUM_BYTES, keys.added, keys.subtracted))

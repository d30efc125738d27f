"""The terms of a job that a site has approved, against which its worker checks each request.

A plain worker does what its aggregator asks, within the site's policy. The worker of a hub's job
does only what the approved job says. Every field of a request is either compared with the job, or
listed in `FREE_FIELDS`. A field that is neither is refused, so a new field fails closed.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import DecodeError, Message

from sedna_like.data import Schema
from sedna_like.data.schema.encoding import differing_parts
from sedna_like.durable import write_file
from sedna_like.errors import SetupError, printable
from sedna_like.federated.messages import from_json, query_from
from sedna_like.federated.queries import (
    AnalysisQuery,
    ColumnQuery,
    DescriptionQuery,
    MaskedQuery,
    SumsQuery,
)
from sedna_like.settings.peers import AggregatorSettings, seed_for
from sedna_like.settings.policy import LARGEST_GROUP
from sedna_like.storage import records
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel

FREE_FIELDS = {
    "Welcome": "job_id declares_categories frozen_positions mixes_rounds",
    "Task": "kind changing frozen changes final job_id start_digest state_round spent_epsilon",
    "Masking": "stage step",
}
"""The fields whose values a job's settings do not fix, by message. They carry the global model, or
the course of the job, or can only make the worker stop."""


@dataclass(frozen=True, kw_only=True)
class Answered:
    """The stored record of the latest global model that a site has worked on in a job.

    With it, a site takes one model for each round, in order, also across restarts. An aggregator
    could otherwise get any number of rounds by repeating their numbers.
    """

    format_version: int = 1
    job_id: str
    schema: str
    """The SHA-256 of the job's schema."""
    round: int
    model: str
    """The SHA-256 of the global model, since the protocol's digests are not cryptographic."""


def read_answered(path: Path) -> Answered | None:
    with suppress(FileNotFoundError):
        return records.decode(path.read_bytes(), Answered, str(path))
    return None


@dataclass(kw_only=True)
class Terms:
    """What an approved job lets its aggregator ask of one site. A check raises `SetupError`."""

    settings: AggregatorSettings
    site: str
    sites: tuple[str, ...]
    sums_all_sites: bool
    """Whether every sum over training rows needs every site, so that no group may lack one."""
    hyperparameters: Mapping[str, Any]
    """All that the aggregator sends with a round, including those of its strategy."""
    clip_norm: float = 0.0
    schema: Schema
    """The parts of the schema that the job declares."""
    epsilon: float = math.inf
    """The most that the job may spend of the site's privacy budget."""
    answered_file: Path

    def __post_init__(self) -> None:
        self._answered = read_answered(self.answered_file)
        self._schema_digest = ""

    def check_query(self, asked: pb.Query) -> None:
        settings, query = self.settings, query_from(asked)
        if isinstance(query, MaskedQuery | AnalysisQuery):
            try:
                members = [pb.Statement.FromString(each) for each in query.members]
            except DecodeError:
                raise _breach("a group whose members cannot be read") from None
            self._check_members(members, needs_all=isinstance(query, AnalysisQuery))
        if isinstance(query, AnalysisQuery):
            # `AnalysisTrainer` checks the analysis's name and settings, and counts its requests.
            self._check_schema(query.schema)
            # Too few sites for masks may have rows to sum. This site must then disclose its sums.
            is_allowed = bool(settings.analysis) and (
                query.is_masked or not (settings.secure_aggregation and self.sums_all_sites)
            )
        elif isinstance(query, SumsQuery):
            is_allowed = bool(settings.analysis)
        elif isinstance(query, ColumnQuery | MaskedQuery):
            is_allowed = settings.standardize
        else:
            is_allowed = isinstance(query, DescriptionQuery)
        if self._answered or not is_allowed:
            raise _breach("a query")

    def check_welcome(self, welcome: pb.Welcome) -> None:
        settings, schema = self.settings, from_json(welcome.schema, Schema)
        self._check_schema(schema)
        content = msgspec.json.encode(schema, order="sorted")
        self._schema_digest = hashlib.sha256(content).hexdigest()
        if self._answered and self._answered.schema != self._schema_digest:
            raise _breach("a second schema")
        _check_fields(
            welcome,
            schema=True,
            result_layout=welcome.HasField("result_layout") == bool(settings.analysis),
            seed=welcome.seed == seed_for(settings.seed, 0, ""),
            is_masked=welcome.is_masked == settings.secure_aggregation,
            required_hyperparameters=self.hyperparameters.keys()
            >= set(welcome.required_hyperparameters),
        )

    def check_task(self, task: pb.Task) -> None:
        settings, trains = self.settings, task.kind == pb.Task.TRAIN
        if task.kind == pb.Task.INITIALIZE and (settings.initial_model or self._answered):
            raise _breach("a request for this site's starting weights")
        step = settings.compression_step if settings.compression else 0
        _check_fields(
            task,
            round=int(trains) <= task.round <= settings.rounds,
            last_round=task.last_round == (settings.rounds if trains else 0),
            seed=task.seed == seed_for(settings.seed, task.round, self.site),
            hyperparameters=_is_encoding_of(
                task.hyperparameters, self.hyperparameters if trains else {}
            ),
            compression=task.compression == (settings.compression or ""),
            compression_step=task.compression_step == step,
            masking=settings.secure_aggregation or not task.HasField("masking"),
        )
        if task.HasField("masking"):
            masking = task.masking
            self._check_members(masking.members, needs_all=trains)
            _check_fields(
                masking,
                range=masking.range == settings.secure_range,
                clip_norm=masking.clip_norm == self.clip_norm,
                members=True,
            )

    def check_model(self, job_id: str, round: int, model: PackedModel) -> None:
        """Check that `model` is the only one of its round, and record it before any work on it."""
        last = self._answered
        if last and last.job_id != job_id:
            raise _breach("a second start of the job")
        if last and round < last.round:
            raise _breach(f"round {round} again, after round {last.round}")
        digest = hashlib.sha256(model.changing.data.data)
        digest.update(model.frozen.data.data)
        now = Answered(
            job_id=job_id, schema=self._schema_digest, round=round, model=digest.hexdigest()
        )
        if last and round == last.round and now != last:
            raise _breach(f"a second model for round {round}")
        if now != last:
            write_file(self.answered_file, [records.encode(now)], mode=0o600)
            self._answered = now

    def _check_schema(self, schema: Schema) -> None:
        settings = self.settings
        if parts := differing_parts(self.schema, schema):
            raise _breach(f"a schema with other {parts}")
        if schema.mean and not (settings.standardize or self.schema.mean or settings.initial_model):
            raise _breach("a schema that scales the columns")

    def _check_members(self, members: Sequence[pb.Statement], *, needs_all: bool) -> None:
        if strangers := {member.name for member in members} - set(self.sites):
            raise _breach(f"a group with the member '{printable(min(strangers), 80)}'")
        if (
            needs_all
            and self.sums_all_sites
            and 0 < len(members) < len(self.sites) <= LARGEST_GROUP
        ):
            raise _breach("a group without one of the job's sites")


def _check_fields(message: Message, **is_right: bool) -> None:
    """Raise unless each field of `message` is as approved, by `is_right`, or is free, or unset."""
    kind = message.DESCRIPTOR.name
    unlisted = {field.name for field, _ in message.ListFields()} - {*FREE_FIELDS[kind].split()}
    for name in sorted(unlisted | is_right.keys()):
        if not is_right.get(name):
            raise _breach(f"another value of {kind}.{name}")


def _is_encoding_of(content: bytes, hyperparameters: Mapping[str, Any]) -> bool:
    """Return whether MessagePack `content` holds these values, and with the same types."""
    try:
        sent = msgspec.msgpack.decode(content) if content else {}
        encoded = [msgspec.msgpack.encode(each, order="sorted") for each in (sent, hyperparameters)]
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return False
    return encoded[0] == encoded[1]


def _breach(what: str) -> SetupError:
    return SetupError(
        f"The hub has sent {what}, which the job that this site approved does not allow. The "
        "worker has stopped without answering. Tell the hub's owner."
    )

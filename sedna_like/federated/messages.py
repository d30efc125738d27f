"""Conversions between the protobuf messages on the wire and the framework's Python types."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from sedna_like.data import Schema
from sedna_like.data.schema.description import MAX_DESCRIPTION_BYTES, Description, too_large
from sedna_like.errors import InputError, SetupError, printable
from sedna_like.federated.logic.rounds import TaskKind
from sedna_like.federated.masking import MAX_STATEMENT_BYTES
from sedna_like.federated.queries import (
    SUM_BYTES,
    AnalysisQuery,
    AnalysisTerms,
    Answer,
    Choice,
    ColumnQuery,
    MaskedQuery,
    Query,
    SumsQuery,
    Vote,
    pack_sums,
    unpack_sums,
)
from sedna_like.settings.peers import MAX_WORKERS
from sedna_like.storage.job_record import SiteRecord
from sedna_like.transport.chunks import INLINE_BYTES, Download, describe
from sedna_like.transport.endpoints import MAX_MESSAGE_BYTES
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import AdaptedLayer, Layout, Role, TensorSpec, check_tensor_count
from sedna_like.weights.packing import Payload

TASK_KINDS = {
    TaskKind.INITIALIZE: pb.Task.INITIALIZE,
    TaskKind.EVALUATE: pb.Task.EVALUATE,
    TaskKind.TRAIN: pb.Task.TRAIN,
    TaskKind.FINISH: pb.Task.FINISH,
}

MAX_SITE_RECORD_BYTES = 2**17

Json = TypeVar("Json", AnalysisTerms, Description, Schema, SiteRecord)


def from_json(content: bytes, kind: type[Json]) -> Json:
    try:
        return msgspec.json.decode(content or b"{}", type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The {kind.__name__} is malformed: {printable(str(error))}.") from error


def query_from(message: pb.Query) -> Query:
    try:
        query: Query = msgspec.json.decode(message.request, type=Query)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise SetupError("The aggregator's query is malformed. Tell the job's owner.") from error
    return query


def answer_message(number: int, answer: Answer) -> pb.Answer:
    if isinstance(answer, Description):
        return pb.Answer(number=number, data_description=msgspec.json.encode(answer))
    if isinstance(answer, list):
        return pb.Answer(number=number, votes=vote_messages(answer))
    if isinstance(answer, Payload):
        message = pb.Answer(number=number)
        describe(answer, message.packed_sums, INLINE_BYTES)
        return message
    if isinstance(answer, bytes):
        return pb.Answer(number=number, masked=answer)
    return pb.Answer(number=number, sums=pack_sums(answer))


def answer_from(message: pb.Answer, query: Query, *, from_relay: bool = False) -> Answer | Download:
    """Decode a worker's answer to a data query. Raise `InputError` if it does not fit the query.

    An analysis's sums are returned as a download, since their chunks may be still to come.
    """
    if isinstance(query, SumsQuery) and query.size:
        packed = message.packed_sums
        if packed.size == query.size and len(packed.data) in (0, packed.size):
            download = Download(packed.digest, packed.size)
            download.append(packed.data)
            return download
    elif isinstance(query, AnalysisQuery | SumsQuery):
        if len(message.masked) <= MAX_STATEMENT_BYTES:
            return message.masked
    elif isinstance(query, MaskedQuery):
        size = len(message.masked)
        is_sums = size == query.query.length * SUM_BYTES
        if is_sums if query.members else size <= MAX_STATEMENT_BYTES:
            return message.masked
    elif not isinstance(query, ColumnQuery):
        if from_relay and not message.votes:
            return []  # All its sites only evaluate.
        if from_relay:
            return votes_from(message.votes, lambda vote: description_from(vote.data_description))
        return description_from(message.data_description)
    elif query.is_possible(sums := unpack_sums(message.sums)):
        return sums
    raise InputError("its answer to a query is malformed.")


def vote_messages(votes: Iterable[Vote[Description] | Vote[Layout]]) -> list[pb.Vote]:
    """Encode a relay's votes. If they overflow one message, leave out those of the fewest sites."""
    messages: list[pb.Vote] = []
    room = MAX_MESSAGE_BYTES - 2**17  # The margin is for each vote's framing.
    for vote in sorted(votes, key=lambda vote: -vote.sites):
        message = pb.Vote(first_site=vote.first_site, sites=vote.sites)
        if isinstance(vote.choice, Layout):
            message.layout.CopyFrom(layout_message(vote.choice))
        else:
            message.data_description = msgspec.json.encode(vote.choice)
        if message.ByteSize() <= room or not messages:
            room -= message.ByteSize()
            messages.append(message)
    return messages


def votes_from(
    messages: Sequence[pb.Vote], decode: Callable[[pb.Vote], Choice]
) -> list[Vote[Choice]]:
    """Decode a relay's votes. Raise `InputError` if they count more sites than a relay can have."""
    counts = [message.sites for message in messages]
    if not (all(counts) and 0 < sum(counts) <= MAX_WORKERS):
        raise InputError("its count of its sites is malformed.")
    return [Vote(printable(each.first_site, 80), each.sites, decode(each)) for each in messages]


def description_from(content: bytes) -> Description:
    if len(content) > MAX_DESCRIPTION_BYTES:
        raise InputError(too_large("its columns and labels take", len(content)))
    return from_json(content, Description)


def site_record_from(content: bytes) -> SiteRecord:
    if len(content) > MAX_SITE_RECORD_BYTES:
        raise InputError(f"its record takes more than {MAX_SITE_RECORD_BYTES:,} bytes.")
    site = from_json(content, SiteRecord)
    # Deep nesting would decode here, and then fail in whoever stores or reads the job's record.
    for value in site.hyperparameters.values():
        items = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list) and any(isinstance(x, dict | list) for x in items):
            raise InputError("its record has nested hyperparameters.")
    return site


def layout_message(layout: Layout) -> pb.Ready:
    """Return the `Ready` message with which a worker tells the aggregator its model's layout."""
    return pb.Ready(
        layout=[pb.Tensor(**vars(tensor)) for tensor in layout.tensors],
        framework=layout.framework,
        adapted=[pb.AdaptedLayer(**vars(layer)) for layer in layout.adapted or ()],
    )


def layout_from(ready: pb.Ready) -> Layout:
    """Return the layout in a worker's `Ready` message. Raise `InputError` if it is malformed."""
    check_tensor_count(len(ready.layout))
    try:
        specs = [
            TensorSpec(tuple(t.shape), t.dtype, Role(t.role), t.name, t.digest)
            for t in ready.layout
        ]
    except ValueError as error:
        raise InputError(f"The layout is malformed: {printable(str(error))}.") from error
    adapted = tuple(AdaptedLayer(layer.name, layer.digest) for layer in ready.adapted)
    return Layout(tuple(specs), ready.framework, adapted)

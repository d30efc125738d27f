"""The filter that every message passes before it leaves a site."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from google.protobuf.message import Message
from msgspec import inspect

from sedna_like.data.schema.description import Description
from sedna_like.errors import SetupError, printable
from sedna_like.federated.edge.audit import AuditLog
from sedna_like.federated.edge.outbound_table import Row, field_names
from sedna_like.federated.masking.metric_sums import StatedMetrics
from sedna_like.federated.messages import from_json
from sedna_like.federated.queries import AnalysisTerms
from sedna_like.federated.results import Result, decode_statistics, encode_statistics
from sedna_like.metrics.statistics import Statistics
from sedna_like.settings.policy import SitePolicy
from sedna_like.storage.job_record import SiteRecord
from sedna_like.transport.chunks import Chunk, parse
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

STOPPED = "it was stopped"
"""The text that a worker sends as its reason for leaving the job when it is interrupted. The site's
privacy filter, which redacts error messages, lets this text through."""

JSON_CONTENTS = {
    "data_description": inspect.type_info(Description),
    "statistics": inspect.type_info(dict[str, Statistics]),
    "analysis": inspect.type_info(AnalysisTerms),
    "site_record": inspect.type_info(SiteRecord),
    "metric_forms": inspect.type_info(StatedMetrics),
}
"""The type of the JSON in each protobuf field that holds some, by the field's name."""


class OutboundFilter:
    """Removes what a site's privacy policy forbids from each message to the aggregator.

    It then blocks the message if a field is left that the site's `table`, and so its dry run, does
    not list as leaving. The values in an answer to a data query are filtered earlier, by
    `SiteData`, since only it knows how many rows each comes from.
    """

    def __init__(self, policy: SitePolicy, table: Sequence[Row]) -> None:
        self._policy = policy
        self._listed = field_names(row for row in table if row.leaves)
        self._known = field_names(table)
        self._held_metrics: set[str] = set()
        log = policy.settings.audit_log
        self.audit_log = AuditLog(log) if log else None

    async def let_out(self, message: pb.WorkerMessage | bytes, cause: Exception | None) -> None:
        """Strip what the site's policy forbids from an outgoing message, and log it for audit.

        `message` is changed in place, unless it is a chunk of weights, which comes serialised.
        `cause` is the error that it reports, if any. Raise `SetupError` if it must not be sent.
        """
        if isinstance(message, bytes):
            sent = parse(pb.WorkerMessage, message)
            if not isinstance(sent, Chunk):
                raise _blocked("a message that is already serialised")
        else:
            self._filter(sent := message, cause)
            message.DiscardUnknownFields()
            if unlisted := set(self._fields_in(message)) - self._listed:
                raise _blocked(printable(", ".join(sorted(unlisted))))
        if self.audit_log:
            await self.audit_log.record_sent(sent)

    def _filter(self, message: pb.WorkerMessage, cause: Exception | None) -> None:
        kind = message.WhichOneof("kind")
        body = getattr(message, str(kind))
        match kind:
            case "hello" if body.data_description:
                told = from_json(body.data_description, Description).with_texts()
                body.data_description = msgspec.json.encode(told)
            case "offer" | "evaluation":
                self._filter_metrics(body)
            case "failure" | "goodbye" if body.reason not in ("", STOPPED):
                body.reason = printable(self._policy.text_of(cause))

    def _filter_metrics(self, report: pb.Offer | pb.Evaluation) -> None:
        metrics = dict(report.metrics)
        result = Result(report.samples, metrics, decode_statistics(report.statistics, metrics))
        permitted = result.permitted_by(self._policy, in_the_clear=True)
        report.statistics = encode_statistics(permitted)
        held = metrics.keys() - permitted.metrics.keys()
        for name in held:
            del report.metrics[name]
        for name, statistics in permitted.statistics.items():
            if statistics.is_below_floor:
                report.metrics[name] = math.nan  # Only its confusion cells leave, to be pooled.
        rare = held and held - result.permitted_by(self._policy).metrics.keys()
        if (new := rare - self._held_metrics) and "metrics" not in self._policy.withheld:
            self._held_metrics |= new
            logger.warning(
                "This site holds back %s: each rests on fewer than %d rows. See min_count.",
                *(printable(", ".join(map(repr, sorted(new))), 2000), self._policy.floor),
            )

    def _fields_in(self, message: Message) -> Iterator[str]:
        """Yield the full name of each field that is set in `message`, at any depth."""
        kind = message.DESCRIPTOR.name
        for field, value in message.ListFields():
            yield f"{kind}.{field.name}"
            if field.message_type:
                for each in _items_of(value):
                    if isinstance(each, Message):
                        yield from self._fields_in(each)
            elif value and field.name in JSON_CONTENTS:
                yield from self._fields_in_json(
                    msgspec.json.decode(value), JSON_CONTENTS[field.name]
                )

    def _fields_in_json(self, value: Any, kind: inspect.Type) -> Iterator[str]:
        """Yield the full name of each field that is set in decoded JSON of the type `kind`."""
        match kind, value:
            case inspect.DataclassType() | inspect.StructType(), dict():
                types = {field.encode_name: field.type for field in kind.fields}
                for key, each in value.items():
                    name = f"{kind.cls.__name__}.{key}"
                    # JSON has empty fields too. One without any row could tell something by that.
                    if each or name not in self._known:
                        yield name
                    yield from self._fields_in_json(each, types.get(key, inspect.AnyType()))
            case inspect.UnionType(), _:
                for choice in kind.types:
                    yield from self._fields_in_json(value, choice)
            case inspect.DictType(), dict():
                for each in value.values():
                    yield from self._fields_in_json(each, kind.value_type)
            case inspect.CollectionType(), [dict() | list(), *_]:
                for each in value:
                    yield from self._fields_in_json(each, kind.item_type)


def _items_of(value: Any) -> Any:
    """Return the items of a protobuf field that is a map or is repeated, or else its one value."""
    if isinstance(value, Message):
        return (value,)
    return value.values() if isinstance(value, Mapping) else value


def _blocked(what: str) -> SetupError:
    return SetupError(
        f"This site was about to send {what}, which its dry run does not list, so it has sent "
        "nothing of that message. Tell the job's owner, and report it as a fault in sedna_like."
    )

"""Filter and audit every message that leaves a site, and preview what a site would send."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import Message

from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, SetupError, printable
from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.messages import from_json
from sedna_like.federated.queries import as_floats, unpack_sums
from sedna_like.federated.results import Result, decode_statistics, encode_statistics
from sedna_like.settings.policy import PolicySettings, SitePolicy, demands_masking
from sedna_like.transport.chunks import Chunk, parse
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

STOPPED = "it was stopped"
"""The text that a worker sends as its reason for leaving the job when it is interrupted. The site's
privacy filter, which redacts error messages, lets this text through."""


class OutboundFilter:
    """Removes what a site's privacy policy forbids from each message to the aggregator.

    It writes what is sent to the site's audit log, if there is one. Answers to data queries pass
    unchanged: `SiteData` filters them, since only it knows how many rows each value comes from.
    """

    def __init__(self, policy: SitePolicy) -> None:
        self._policy = policy
        self._held_metrics: set[str] = set()
        log = policy.settings.audit_log
        self._audit_log = Path(log).expanduser() if log else None
        self._record(b"")  # so that a log that cannot be written is found at the start

    async def let_out(self, message: pb.WorkerMessage | bytes, cause: Exception | None) -> None:
        """Strip what the site's policy forbids from an outgoing message, and log it for audit.

        `message` is changed in place. `cause` is the error that it reports, if any.
        """
        if not isinstance(message, bytes):
            self._filter(message, cause)
        if self._audit_log:
            entry = {"time": datetime.now(UTC), **_audit_entry(message)}
            await in_background(self._record, msgspec.json.encode(entry) + b"\n")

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
        permitted = result.permitted_by(self._policy)
        report.statistics = encode_statistics(permitted)
        held = metrics.keys() - permitted.metrics.keys()
        for name in held:
            del report.metrics[name]
        for name, statistics in permitted.statistics.items():
            if statistics.is_below_floor:
                report.metrics[name] = math.nan  # Only its confusion cells leave, to be pooled.
        if (new := held - self._held_metrics) and "metrics" not in self._policy.withheld:
            self._held_metrics |= new
            logger.warning(
                "This site holds back %s: each rests on fewer than %d rows. See min_count.",
                *(_quoted(sorted(new)), self._policy.floor),
            )

    def _record(self, line: bytes) -> None:
        if self._audit_log is None:
            return
        try:
            self._audit_log.parent.mkdir(parents=True, exist_ok=True)
            with open(self._audit_log, "ab", opener=_open_for_owner) as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise SetupError(
                f"Cannot write the audit log {self._audit_log}: {error.strerror}. Nothing leaves "
                "without it. Free some space, or give another --audit-log."
            ) from error


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _audit_entry(message: pb.WorkerMessage | bytes) -> dict[str, Any]:
    parsed = parse(pb.WorkerMessage, message) if isinstance(message, bytes) else message
    if isinstance(parsed, Chunk):
        return {"chunk": {"offset": parsed.offset, "data": _readable(bytes(parsed.data))}}
    return {field.name: _readable(value) for field, value in parsed.ListFields()}


def _readable(value: Any, name: str = "") -> Any:
    """Convert a protobuf field to plain values for the audit log. Weights and keys become sizes."""
    if isinstance(value, Message):
        return {field.name: _readable(each, field.name) for field, each in value.ListFields()}
    if isinstance(value, bytes) and name == "sums":
        return as_floats(unpack_sums(value))
    if isinstance(value, bytes):
        is_json = name in ("data_description", "statistics")
        return msgspec.Raw(value) if is_json else f"{len(value)} bytes"
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "items"):
        return {key: _readable(each) for key, each in value.items()}
    return [_readable(each) for each in value]


def outbound_summary(policy: SitePolicy, told: Description) -> str:
    """Say in one line what leaves the site besides weights, for its log."""
    withheld = policy.withheld
    counts = {
        "column names": len(told.columns),
        "classes if asked": len(told.labels),
        "categories if asked": sum(map(len, told.categories.values())),
    }
    parts = ["its name", "sample counts", *(f"{n:,} {what}" for what, n in counts.items() if n)]
    optional = {
        "statistics of its columns if asked": "statistics" not in withheld,
        "metrics": "metrics" not in withheld,
        "their histograms": not withheld & {"metrics", "histograms"},
        "the texts of errors": "errors" in policy.settings.disclose,
    }
    return ", ".join(parts + [what for what, leaves in optional.items() if leaves])


def dry_run_lines(settings: PolicySettings, train_data: Any, valid_data: Any) -> Iterator[str]:
    """Yield the lines of a report of everything that this site would send to the aggregator."""
    policy = SitePolicy(settings)
    data = SiteData(policy, train_data, valid_data)
    told, withheld = data.description, policy.withheld
    yield "This site would send the following, and nothing else."
    yield "When it joins:"
    yield "  - its name and certificate, the job's name, and whether it has validation data"
    if told.columns:
        yield f"  - the names of its columns: {_quoted(told.columns)}"
    elif told.width or told.images:
        yield f"  - the form of its inputs: {told.images or f'{told.width} numbers wide'}"
    if told.label_columns:
        yield f"  - the name of its label: {_quoted(told.label_columns)}"
    yield "  - the shape and type of each tensor of its model"
    yield "If the aggregator asks:"
    if told.text_labels:
        yield f"  - its classes: {_with_rest(told.labels, data.whole.labels)}"
    for name, texts in data.whole.categories.items():
        yield f"  - the values in {_quoted([name])}: {_with_rest(told.categories[name], texts)}"
    yield "  - as the starting model, the weights that it holds before it trains"
    yield from _moment_lines(data)
    yield "In each round:"
    if demands_masking(settings):
        yield f"  - its trained weights, masked: only their sum with {settings.min_peers} or more"
        yield "    other sites can be read. Those sites see its name, certificate and row count."
    else:
        yield "  - its trained weights, which the aggregator can read unless the job masks them"
    if settings.epsilon:
        yield "  - they are trained with noise, which gives each row differential privacy within"
        yield f"    epsilon {settings.epsilon:g}. How much of that the job has spent leaves too."
    yield "  - how many rows it has trained and evaluated on"
    if "metrics" not in withheld:
        yield "  - its estimator's metrics, and the sums and counts by class behind them" + (
            f", if of {policy.floor:,} rows or more" if policy.floor > 1 else ""
        )
        if "histograms" not in withheld:
            yield "  - confusion matrices, and the histograms of scores behind metrics such as AUC"
    yield "If something fails:"
    if "errors" in settings.disclose:
        yield "  - the text of the exception, which can quote rows"
    else:
        yield "  - the type of the exception, without its text"
        if "errors" not in withheld:
            yield "  - sedna_like's own message, if it quotes no data"


def _moment_lines(data: SiteData) -> Iterator[str]:
    names: Sequence[str | int] = data.whole.columns or range(data.whole.width or 0)
    with suppress(InputError):  # images, for one, have no statistics
        told = [pair for pair in zip(names, data.moments(names), strict=True) if pair[1][0]]
        if told:
            rows = told[0][1][0]
            yield f"  - for standardize, the mean and variance of each column, over {rows:,} rows:"
        for name, (_, mean, variance) in told:
            yield f"      {_quoted([str(name)])}: {mean:.6g} and {variance:.6g}"


def _quoted(texts: Sequence[str]) -> str:
    return ", ".join(printable(repr(text), 2**20) for text in texts)


def _with_rest(told: Sequence[str], all_texts: Sequence[str]) -> str:
    held = len(all_texts) - len(told)
    return (_quoted(told) or "none") + (f" ({held:,} held back)" if held else "")

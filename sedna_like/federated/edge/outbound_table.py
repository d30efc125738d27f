"""The table of everything that a site can send to the aggregator, and the dry run that prints it.

`OutboundFilter` lets a field leave only if a row of this table lists it. So whoever adds a field to
a worker's message must add it here, in words for the person who answers for the site's data.
"""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial

from sedna_like.analyses.base import Analysis, in_words
from sedna_like.data.schema.agreement import agree
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, printable
from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.edge.site_record import shows_own_numbers
from sedna_like.federated.results import MAX_METRIC_NAME
from sedna_like.metrics.statistics import MAX_METRICS, MAX_SUMS
from sedna_like.settings.policy import PolicySettings, SitePolicy, demands_masking

_WIDTH = 100


class When(Enum):
    """The occasions on which something leaves a site. They are the dry run's headings."""

    JOINING = "When it joins"
    ASKED = "If the aggregator asks"
    ROUND = "In each round"
    FAILURE = "If something fails"
    ALWAYS = "Throughout"
    NEVER = "It never sends"


@dataclass(frozen=True)
class Row:
    """One kind of information that can leave a site, with the fields that carry it."""

    when: When
    what: str
    """A few words that name it. The worker's log has only these."""
    details: str | Callable[[], str]
    """What the dry run adds to `what`. A function is called only for the dry run."""
    fields: Sequence[str]
    """Entries such as "Offer: round samples", each with a type's name and some of its fields.

    The type is a protobuf message, or a class that is sent as JSON. A field that holds another type
    does not cover that type's fields. A field may be in several rows, and leaves if any does.
    """
    leaves: bool = True
    """Whether the row applies to this site, given its policy and its data."""


def field_names(rows: Iterable[Row]) -> frozenset[str]:
    """Return the full name of each of the rows' fields, such as "Offer.round"."""
    return _names_in(tuple(entry for row in rows for entry in row.fields))


@lru_cache  # A simulation's thousands of workers have the same few tables.
def _names_in(entries: tuple[str, ...]) -> frozenset[str]:
    split = (entry.split(":") for entry in entries)
    return frozenset(f"{kind}.{name}" for kind, names in split for name in names.split())


def outbound_table(
    policy: SitePolicy, data: SiteData | None, *, evaluates: bool, analysis: Analysis | None = None
) -> list[Row]:
    """Return all rows, as they hold for one site. `data` is None for a relay, which has none.

    The rows depend on nothing that the aggregator sends, so the dry run holds for every job. A
    site that has named an `analysis` sends its sums, and nothing that training would.
    """
    settings, withheld, is_relay = policy.settings, policy.withheld, data is None
    sums = analysis is not None and data is not None and data.trains
    trains = analysis is None and (data is None or data.trains)
    has_rounds = analysis is None or evaluates
    if not has_rounds:
        withheld = withheld | {"metrics"}
    never_unmasked = withheld | policy.masked_only
    whole, told = (data.whole, data.description) if data else (Description(), Description())
    if_enough = f", if of {policy.floor:,} rows or more" if policy.floor > 1 else ""
    classes = f"{len(whole.labels):,}" if whole.labels else "n"
    values = sum(map(len, told.categories.values()))
    summed = f"the aggregator reads only the total, with {settings.min_peers} or more other sites,"
    moments = partial(_moments_of, data)
    return [
        Row(
            When.JOINING,
            "its name",
            "with the job's name, its network address, and its TLS certificate if it has one",
            ["Hello: name job"],
        ),
        Row(
            When.JOINING,
            "its terms",
            "whether it has training and validation data to use, requires masks, and discloses "
            "or withholds its metrics and statistics; and its min_peers",
            ["Hello: evaluates only_evaluates requires_masking disclosed withheld min_peers"],
        ),
        Row(
            When.JOINING,
            "the form of its data",
            lambda: _form_of(told),
            [
                "Hello: data_description",
                "Answer: data_description",
                "Description: columns categories width channels_may_come_first images",
                "Description: label_columns text_labels numeric_labels",
                "ImageFormat: shape pixel_range masks",
            ],
        ),
        Row(
            When.JOINING,
            "the form of its model",
            "that of the result, which it repeats as the aggregator has sent it"
            if analysis
            else "the framework; each tensor's name, shape, type and role; whether it has loaded a "
            "stored model; and each preprocessing layer's name, with a hash of its vocabulary or "
            "statistics, by which a guess at those can be confirmed, as can one at a frozen "
            "tensor, whose hash is sent with upload_frozen = False",
            [
                "Ready: framework layout roles_assumed has_loaded_model adapted",
                "Tensor: name shape dtype role digest",
                "AdaptedLayer: name digest",
            ],
        ),
        Row(
            When.JOINING,
            "its code and versions",
            "its estimator's name, and the SHA-256 of the estimator's file, by which a guess at "
            "that file can be confirmed; the versions of sedna_like, Python, NumPy and its "
            "frameworks",
            ["Ready: site_record", "SiteRecord: estimator sha256 versions"],
        ),
        Row(
            When.JOINING,
            "its settings",
            "whether it trains; its privacy settings, without any path or key; the names of its "
            "hyperparameters, and which are locked; and the values of "
            + (
                "those"
                if shows_own_numbers(policy)
                else "epochs, batch_size, learning_rate, proximal_mu, shuffle and the estimator's "
                "defaults"
            )
            + " that are numbers, or choices that the estimator lists. No other text or object "
            "leaves, nor a value under a name such as seed, key or token",
            ["SiteRecord: trains protections hyperparameters locked takes_any"],
        ),
        Row(
            When.JOINING,
            "its sites' code, versions and settings",
            "as each has sent them, with its name",
            ["WorkerMessage: relayed_record", "RelayedRecord: name site_record"],
            leaves=is_relay,
        ),
        Row(
            When.ASKED,
            f"its classes ({len(told.labels):,})" if data else "its sites' classes",
            lambda: "\n" + _with_rest(told.labels, whole.labels),
            ["Description: labels"],
            leaves="categories" not in withheld and (is_relay or whole.text_labels),
        ),
        Row(
            When.ASKED,
            f"the values of its text columns ({values:,})" if data else "its sites' text values",
            lambda: "".join(
                f"\n{_quoted([name])}: {_with_rest(told.categories[name], texts)}"
                for name, texts in whole.categories.items()
            ),
            ["Description: categories"],
            leaves="categories" not in withheld and (is_relay or bool(whole.categories)),
        ),
        Row(
            When.ASKED,
            "statistics of its columns",
            lambda: "each one's count, mean and variance, for standardize" + moments(),
            ["Answer: sums masked"],
            leaves=trains and "statistics" not in never_unmasked,
        ),
        Row(
            When.ASKED,
            "statistics of its columns, masked",
            lambda: f"for standardize, {summed} of each one's count, mean and variance{moments()}",
            ["Answer: masked"],
            leaves=trains and "statistics" in policy.masked_only,
        ),
        Row(
            When.ASKED,
            "zeros in place of its columns' statistics",
            "",
            ["Answer: sums"],
            leaves=trains and "statistics" in withheld,
        ),
        Row(
            When.JOINING,
            "its analysis",
            lambda: (
                f"the name and the settings, {analysis and in_words(analysis)}; its min_count; and "
                "a random tag, which changes if its rows do"
            ),
            ["Hello: analysis", "AnalysisTerms: name settings min_count tag"],
            leaves=analysis is not None,
        ),
        Row(
            When.ASKED,
            "sums over its rows" + ("" if "statistics" in settings.disclose else ", masked"),
            lambda: _sums_of(analysis, settings, whole),
            ["Answer: packed_sums masked", "Payload: data", "Chunk: data"],
            leaves=sums,
        ),
        Row(
            When.ASKED,
            "its weights before training",
            "as the job's starting model, without masks or noise. Under masks or epsilon, it "
            "refuses if it has loaded or trained them",
            _WEIGHTS,
            leaves=trains,
        ),
        Row(
            When.ROUND,
            "its trained weights",
            "the aggregator can read them, unless the job masks them",
            _WEIGHTS,
            leaves=trains and not demands_masking(settings),
        ),
        Row(
            When.ROUND,
            "its trained weights, masked",
            f"the aggregator reads their sum with those of {settings.min_peers} or more other "
            "sites. Unless every site's min_peers counts all the others, it can still get this "
            "site's own, by subtracting two jobs or rounds that differ by this site"
            + ("" if settings.peers else ". Without peers, it may also make up the other sites"),
            _WEIGHTS,
            leaves=trains and demands_masking(settings),
        ),
        Row(
            When.ROUND,
            "in a masked job, its keys",
            "a signed public key, with its name, certificate, row count and a hash of the round's "
            "settings, which the other sites see too, as they do its min_peers and what it "
            "discloses; its group's names; its masks for the group's metrics; and the key of its "
            "own mask",
            [
                "Offer: masking",
                "Evaluation: masking step",
                "MaskingAnswer: statement sealed_to self_key metric_sums",
                "Statement: metric_forms",
                "StatedMetrics: disclosed min_peers",
                "Statement: name samples public_key context signature certificates",
            ],
            leaves=has_rounds and not is_relay,
        ),
        Row(
            When.ROUND,
            "the privacy budget that it has spent",
            "its weights are trained with noise, which gives each training row differential "
            f"privacy within epsilon {settings.epsilon}. The noise covers nothing else here",
            ["Offer: epsilon delta"],
            leaves=is_relay or (trains and bool(settings.epsilon)),
        ),
        Row(When.ROUND, "how many rows it has trained on", "", ["Offer: samples"], leaves=trains),
        Row(
            When.ROUND,
            "how many rows it has evaluated on",
            "",
            ["WorkerMessage: evaluation", "Evaluation: round samples"],
            leaves=evaluates,
        ),
        Row(
            When.ROUND,
            "metrics",
            f"each name and number that its estimator returns{if_enough}, with the formula, and "
            "the sums and counts for each class or output, from which it is pooled, and whether "
            "its rows may have weights. A count can be of a single row. The estimator chooses the "
            f"names as it runs, so only the audit log shows them: at most {MAX_METRICS} names of "
            f"up to {MAX_METRIC_NAME} characters, with {MAX_SUMS:,} sums in all",
            [
                "Offer: metrics statistics",
                "Evaluation: metrics statistics",
                "Statistics: formula parameter average class_weights is_weighted",
                "Statistics: shape sums class_rows true_rows is_multi_label floor",
            ],
            leaves="metrics" not in never_unmasked,
        ),
        Row(
            When.ROUND,
            "histograms",
            f"confusion matrices of {classes} x {classes} classes, and for metrics such as AUC, "
            "each class's rows in each band of scores",
            ["Statistics: shape sums"],
            leaves=not never_unmasked & {"metrics", "histograms"},
        ),
        Row(
            When.ROUND,
            "in a masked job, its metrics, masked",
            f"{summed} of each metric{'' if 'histograms' in withheld else ' and histogram'}. The "
            "aggregator and the other sites see the name, formula and shape of each metric that it "
            f"has{if_enough}, and whether its rows may have weights: at most {MAX_METRICS} names, "
            "which its estimator chooses",
            [
                "MaskingAnswer: metric_sums",
                "StatedMetrics: forms",
                "Statistics: formula parameter average class_weights shape floor is_weighted",
            ],
            leaves="metrics" not in withheld and not is_relay,
        ),
        Row(
            When.ROUND,
            "the exact row count behind each metric",
            "",
            ["Statistics: rows"],
            leaves=False,  # `Statistics.with_floor` removes it.
        ),
        Row(
            When.ROUND,
            "its sites' votes and absences",
            "each form of their data and model, with a count of sites and one site's name; the "
            "sites that it leaves out, and why; and each site's value of the job's best_metric",
            [
                "Hello: is_relay",
                "Answer: votes",
                "Ready: votes",
                "Vote: first_site sites data_description layout",
                "Offer: sites",
                "Evaluation: sites",
                "RelayedSites: rejected absent scores has_no_evaluators metric_samples",
                "SiteScore: name samples value",
            ],
            leaves=is_relay,
        ),
        Row(
            When.FAILURE,
            "the texts of errors" if "errors" in settings.disclose else "the types of errors",
            _error_details(policy) + ". It says which task failed, or that it leaves the job",
            ["WorkerMessage: failure", "Failure: kind round step reason", "Goodbye: reason"],
        ),
        Row(
            When.ALWAYS,
            "its progress",
            "whether it is downloading, training, evaluating or uploading, and a transfer's size "
            "and speed. The time of each message shows how long it works",
            ["WorkerMessage: progress", "Progress: activity size done bytes_per_second"],
        ),
        Row(
            When.ALWAYS,
            "the protocol's bookkeeping",
            "the versions of the protocol and of gRPC; the job's id, and a random id of this run; "
            "the numbers of rounds, steps and queries; the last round that it has saved; which "
            "model it fetches; checksums; and signs of life",
            [
                "WorkerMessage: hello answer ready fetch offer chunk probe goodbye",
                "Hello: protocol_version job_id instance",
                "Answer: number",
                "Offer: round step state_round",
                "Fetch: digest offset",
                "Payload: size digest",
                "Chunk: offset checksum",
            ],
        ),
        Row(
            When.NEVER,
            "its free text",
            "it reaches only the estimator, and neither these columns' names nor their cells enter "
            "the job's schema. A model can still learn a sentence by heart\n"
            + _quoted(data.text if data else ()),
            [],
            leaves=bool(data and data.text),
        ),
    ]


_WEIGHTS = ("Offer: payload", "Payload: data", "Chunk: data")


def outbound_summary(table: Sequence[Row]) -> str:
    """Say in one line what leaves a site, for its log."""
    return "; ".join(row.what for row in table if row.leaves and row.when is not When.NEVER)


def dry_run_lines(table: Sequence[Row]) -> Iterator[str]:
    """Yield the lines of a report of everything that a site would send to the aggregator."""
    yield "This site would send the aggregator the following. The worker blocks any other field."
    for when in When:
        if rows := [row for row in table if row.leaves and row.when is when]:
            yield f"{when.value}:"
        for row in rows:
            details = row.details if isinstance(row.details, str) else row.details()
            # The lines after the first hold the site's own values, which must not be rewrapped.
            text, *values = f"{row.what}: {details}".removesuffix(": ").split("\n")
            yield from textwrap.wrap(text, _WIDTH, initial_indent="  - ", subsequent_indent=" " * 4)
            yield from (f"      {line}" for line in values)
    yield "Weights and metrics can reveal the rows behind them, as can a sum over several sites."
    yield "Nothing checks what the estimator's own code puts in them, or sends by itself."


def _form_of(told: Description) -> str:
    lines = []
    if told.columns:
        lines.append(f"the names of its columns: {_quoted(told.columns)}")
    if told.categories:
        lines.append(f"which of them hold text: {_quoted(list(told.categories))}")
    if told.images:
        lines.append(f"that its inputs are images of {told.images}")
    if told.images and told.images.masks:
        lines.append(f"that its masks are read as {told.images.masks}")
    if told.width and not told.columns:
        lines.append(f"that its inputs are {told.width:,} numbers wide")
    if told.channels_may_come_first:
        lines.append("that their shape leaves open which axis holds the channels")
    if told.label_columns:
        lines.append(f"the name of its label: {_quoted(told.label_columns)}")
    kind = "text" if told.text_labels else "numbers" if told.numeric_labels else "absent"
    return "".join(f"\n{line}" for line in (*lines, f"that its labels are {kind}"))


def _sums_of(analysis: Analysis | None, settings: PolicySettings, whole: Description) -> str:
    assert analysis is not None
    most = analysis.max_queries(agree({"": whole}))
    unmasked = " With fewer than three sites, or if it cheats, it reads this site's own sums."
    return (
        f"{analysis.summed}, for at most {most:,} distinct queries, which it counts across "
        "restarts. The aggregator chooses each query, and reads the total with "
        f"{settings.min_peers} or more other sites.{unmasked * ('statistics' in settings.disclose)}"
        " A total can rest on a single row: min_count holds for the result, and not for the totals."
        " For the masks, the other sites get its name, certificate and a signed public key"
    )


def _moments_of(data: SiteData | None) -> str:
    with suppress(InputError):  # Images, for one, have no statistics.
        if data:
            names: Sequence[str | int] = data.whole.columns or range(data.whole.width or 0)
            moments = zip(map(str, names), data.moments(names), strict=True)
            lines = (
                f"\n{_quoted([name])}: {count:,}, {mean:.6g} and {variance:.6g}"
                for name, (count, mean, variance) in moments
                if count
            )
            return "".join(lines) or "\nnone"
    return "\nnone"


def _error_details(policy: SitePolicy) -> str:
    if "errors" in policy.settings.disclose:
        return "the text of the exception, which can quote rows"
    own = (
        "" if "errors" in policy.withheld else ", or sedna_like's own message if it quotes no data"
    )
    return f"the type of the exception without its text{own}"


def _quoted(texts: Sequence[str]) -> str:
    return ", ".join(printable(repr(text), 2**20) for text in texts)


def _with_rest(told: Sequence[str], all_texts: Sequence[str]) -> str:
    held = len(all_texts) - len(told)
    return (_quoted(told) or "none") + (f" ({held:,} held back)" if held else "")

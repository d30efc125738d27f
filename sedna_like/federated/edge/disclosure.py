"""What a site will send, in plain words: for its log, and for `worker --dry-run`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from sedna_like.data.schema.description import Description, describe
from sedna_like.errors import InputError, printable
from sedna_like.federated.edge.policy import SitePolicy
from sedna_like.settings.policy import PolicySettings, demands_masking


def disclosure_summary(policy: SitePolicy, description: Description) -> str:
    """Say in one line what leaves besides weights."""
    told, withheld = policy.permitted(description), policy.withheld
    counts = {
        "column names": len(told.columns),
        "classes": len(told.labels),
        "categories": sum(map(len, told.categories.values())),
    }
    parts = ["its name", "sample counts", *(f"{n:,} {what}" for what, n in counts.items() if n)]
    optional = {
        "statistics of its columns if asked": policy.allows("statistics", policy.rows),
        "metrics": "metrics" not in withheld,
        "their histograms": not withheld & {"metrics", "histograms"},
        "the texts of errors": "errors" not in withheld,
    }
    return ", ".join(parts + [what for what, leaves in optional.items() if leaves])


def dry_run_lines(settings: PolicySettings, train_data: Any, valid_data: Any) -> Iterator[str]:
    """Yield all that would leave, with every name and value, a line at a time."""
    policy, description = (
        SitePolicy(settings, train_data, valid_data),
        describe(train_data, valid_data),
    )
    policy.check_identities()
    with suppress(InputError):  # images, for one, have no statistics
        description = describe(train_data, valid_data, statistics=True)
    told, withheld = policy.permitted(description), policy.withheld
    yield "This site would send the following, and nothing else."
    yield "When it joins:"
    yield "  - its name and certificate, the job's name, and whether it has validation data"
    if told.columns:
        yield f"  - the names of its columns: {_quoted(told.columns)}"
    elif told.width or told.images:
        yield f"  - the form of its inputs: {told.images or f'{told.width} numbers wide'}"
    if description.labels:
        yield f"  - its classes: {_with_rest(told.labels, description.labels)}"
    for name, texts in description.categories.items():
        yield f"  - the values in {_quoted([name])}: {_with_rest(told.categories[name], texts)}"
    yield "  - the shape and type of each tensor of its model"
    yield "If the aggregator asks:"
    yield "  - as the starting model, the weights that it holds before it trains"
    if told.statistics and told.statistics.count:
        count, means, variances = vars(told.statistics).values()
        yield f"  - for standardize, the mean and variance of each column, over {count:,} rows:"
        for index, (mean, variance) in enumerate(zip(means, variances, strict=True)):
            name = told.columns[index] if told.columns else str(index)
            if name not in told.categories:
                yield f"      {_quoted([name])}: {mean:.6g} and {variance:.6g}"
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
        least = policy.settings.min_count
        yield "  - its estimator's metrics, and the sums and counts by class behind them" + (
            f", if of {least:,} rows or more" if least else ""
        )
        if "histograms" not in withheld:
            yield "  - confusion matrices, and the histograms of scores behind metrics such as AUC"
    yield "If something fails:"
    if "errors" in withheld:
        yield "  - the type of the exception, without its text"
    else:
        yield "  - the text of the exception, which can quote rows"


def _quoted(texts: Sequence[str]) -> str:
    return ", ".join(printable(repr(text), 2**20) for text in texts)


def _with_rest(told: Sequence[str], all_texts: Sequence[str]) -> str:
    held = len(all_texts) - len(told)
    return (_quoted(told) or "none") + (f" ({held:,} held back)" if held else "")

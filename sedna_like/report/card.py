"""The model card with which a report opens: what a job predicts, who took part, and how well."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from sedna_like.metrics.formulas import FORMULAS, Counts
from sedna_like.metrics.reporting import class_names, with_interval
from sedna_like.metrics.statistics import marked
from sedna_like.privacy.accounting import rounded_up
from sedna_like.report import charts
from sedna_like.report.markup import element, figure, legend, omitted, spans, table
from sedna_like.report.summary import JobSummary
from sedna_like.storage.checkpoints import EACH_SITE, Checkpoint, privacy_spent
from sedna_like.storage.job_record import JobRecord, SiteRecord
from sedna_like.storage.records import Contribution

MAX_RESULTS = 16
MAX_SITES = 12
MAX_SITE_METRICS = 3
MAX_NAMES = 24
MAX_GROUPS = 4
SHOWN_DIGEST_LENGTH = 12

_SITE_PROTECTIONS = {
    "tls": "mutual TLS",
    "min_count": "minimum count {}",
    "withhold": "withholds {}",
    "disclose": "discloses {}",
    "lock_params": "locked hyperparameters",
    "audit_log": "audit log",
    "require_secure_aggregation": "requires secure aggregation",
    "epsilon": "DP-SGD with a budget of ε = {}",
}
"""The words for each setting in a site's record that the card shows. `history` has them all."""


def card(job: JobSummary, heading: str = "") -> Element:
    """Return a job's model card, which describes the model of its chosen round."""
    facts = [
        (element("dt", name), element("dd", *(element("div", line) for line in lines)))
        for name, lines in _facts(job).items()
        if lines
    ]
    return element(
        "section",
        element("h2", heading) if heading else "",
        element("dl", *(part for pair in facts for part in pair)),
        *(element("p", text, class_="alert") for text in _alerts(job)),
        element("div", element("div", *_results(job)), *_curves(job.chosen), class_="results"),
        *_sites(job),
        class_="card",
    )


def own_value(answer: Contribution | None, name: str) -> str:
    """Format one site's value of the metric `name`, with its interval if it has one."""
    if answer is None:
        return ""
    if name not in answer.metrics:
        return "masked" if name in answer.masked else "too few rows" * (name in answer.undefined)
    value = with_interval(answer.metrics[name], answer.intervals.get(name))
    return marked(value, name in answer.means_of_sites)


def _facts(job: JobSummary) -> dict[str, list[str]]:
    entry, last = job.chosen, job.history[-1]
    record = entry.record
    label = _names(record.label) or "A label that the data does not name"
    inputs = f"{len(record.inputs)} column{'s' * (len(record.inputs) > 1)}: {_names(record.inputs)}"
    unnamed = "Images" if entry._schema.get("images") else "Inputs that the data does not name"
    status = "Stored" if record.status == "unknown" else record.status.capitalize()
    rounds = last.settings.get("rounds")
    event = f"Round {last.round} of {rounds} closed" if rounds else "It began"
    method = entry.strategy.removesuffix("()") if rounds else "It only validates a given model."
    release = record.versions.get("sedna_like")
    return {
        "Predicts": [f"{label} ({_names(entry.classes)})" if entry.classes else label],
        "From": [inputs if record.inputs else unnamed],
        "Job": [
            f"{status}. {event} on {last.closed_at:%Y-%m-%d at %H:%M} UTC"
            + (f", with sedna_like {release}." if release else "."),
        ],
        "Method": [method],
        "Code": _grouped(record, _code),
        "Protections": [_job_protections(job), *_grouped(record, _site_protections)],
    }


def _grouped(record: JobRecord, describe: Callable[[SiteRecord], str]) -> list[str]:
    """Return a line for each distinct description of a site, which names the sites that share it.

    A site that was started again with other code or settings is in a line for each.
    """
    groups: dict[str, dict[str, None]] = {}
    for name, site in record.sites.items():
        now = describe(site)
        groups.setdefault(now, {})[name] = None
        for before in dict.fromkeys(map(describe, record.earlier.get(name, ()))):
            if before != now:
                groups.setdefault(before, {})[f"{name} (before a restart)"] = None
    lines = [
        f"{_names(names) if len(groups) > 1 else 'All sites'}: {text}"
        for text, names in groups.items()
    ]
    if len(lines) > MAX_GROUPS:
        lines[MAX_GROUPS:] = [f"{len(lines) - MAX_GROUPS} more are in sedna-like history."]
    return lines


def _code(site: SiteRecord) -> str:
    if not site.sha256:
        return f"{site.estimator}, which has no file to compare"
    return f"{site.estimator}, SHA-256 {site.sha256[:SHOWN_DIGEST_LENGTH]}"


def _site_protections(site: SiteRecord) -> str:
    def text(value: Any) -> str:
        return " and ".join(value) if isinstance(value, list) else str(value)

    given = site.protections
    words = [form.format(text(given[n])) for n, form in _SITE_PROTECTIONS.items() if given.get(n)]
    return ", ".join(words) or "none"


def _job_protections(job: JobSummary) -> str:
    """Say whether updates were masked, and what differential privacy the whole job has spent."""
    is_masked = job.chosen.settings.get("secure_aggregation")
    parts = ["Secure aggregation." if is_masked else "No secure aggregation."]
    spent = privacy_spent(job.history)
    if not spent:
        parts.append("No differential privacy.")
    if whole := spent.pop(EACH_SITE, None):
        parts.append(
            f"Differential privacy for each site: ε = {rounded_up(whole.epsilon)}, "
            f"δ = {whole.delta:g}."
        )
    if spent:
        trained = sum(any(u.samples for u in site.updates) for site in job.sites.values())
        parts.append(
            f"Differential privacy for each row, at {len(spent)} of {trained} training sites: "
            f"at most ε = {rounded_up(max(each.epsilon for each in spent.values()))}, "
            f"δ = {max(each.delta for each in spent.values()):g}."
        )
    return " ".join(parts)


def _alerts(job: JobSummary) -> Iterator[str]:
    if len(job.chosen.record.code) > 1:
        yield "The sites did not all run the same code."
    if rounds := [entry.round for entry in job.history if entry.is_unchanged]:
        yield f"In these rounds, no site changed any weight: {spans(rounds)}."


def _results(job: JobSummary) -> Iterator[Element]:
    entry, results = job.chosen, job.results
    yield element("h3", f"Results of round {entry.round}")
    if not results:
        yield element("p", "No site has evaluated a model of this job.")
        return
    rows = [(name, text, _between_sites(entry, name)) for name, text in results.items()]
    is_partly_masked = any(site.masked and not site.metrics for site in entry.evaluations.values())
    sites = "Range of the sites that disclose it" if is_partly_masked else "Range of the sites"
    yield table(("Metric", "All rows (95% interval)", sites), rows[:MAX_RESULTS])
    if len(rows) > MAX_RESULTS:
        yield omitted(len(rows) - MAX_RESULTS, "metrics")
    choice = "This is the last round that was evaluated."
    if job.best and len(job.history) > 1:
        goal = str(job.history[-1].settings.get("best_metric")).partition(":")[2]
        choice = f"This round has the best {goal} on these rows, so new rows may score worse."
    yield element(
        "p",
        f"{choice} An interval covers chance in the rows at these sites, "
        "and says nothing of other sites.",
        class_="note",
    )


def _between_sites(entry: Checkpoint, name: str) -> str:
    """Format the range of the sites' values of a metric, and name a clearly worst site."""
    own = [values[name] for values in entry.site_eval_metrics.values() if name in values]
    text = f"{min(own):.3g} to {max(own):.3g}" if len(own) > 1 else ""
    return f"{text}, worst at {entry.worst_sites[name]}" if name in entry.worst_sites else text


def _curves(entry: Checkpoint) -> Iterator[Element]:
    """Yield the ROC curve and the calibration curve, if the round has a histogram of scores."""
    valid = {name: each for name, each in entry.statistics.items() if each.is_valid()}
    names = [name for name, each in valid.items() if FORMULAS[each.formula].is_curve]
    if not names:
        return
    name = max(names, key=lambda name: valid[name].formula == "roc_auc")
    counts, classes = Counts.of(valid[name].table), valid[name].shape[-1]
    keys = [legend(class_names(classes, entry.classes), charts.JOB_COLOURS)] * (classes > 1)
    with np.errstate(invalid="ignore"):
        yield figure("ROC curve", charts.roc(1 - counts.specificity, counts.recall), *keys)
    known = entry.calibration
    if name in known:
        yield figure("Calibration", charts.calibration([known[name]]))
    elif any(curves := [known.get(f"{name}/{index}", []) for index in range(classes)]):
        yield figure("Calibration", charts.calibration(curves), *keys)


def _sites(job: JobSummary) -> Iterator[Element]:
    """Yield the table of the sites' parts in the chosen round's model, and of their results."""
    entry = job.chosen
    training = {
        name: update.samples
        for earlier in job.trained
        for name, update in earlier.updates.items()
        if earlier.round <= entry.round and update.samples
    }
    validation = {name: each.samples for name, each in entry.evaluations.items() if each.samples}
    # Sites that did not train come first, so that a long table never leaves them out.
    names = sorted({*training, *validation}, key=lambda name: (name in training, name))
    metrics = list(job.results)[:MAX_SITE_METRICS]

    def count(rows: int | None) -> str:
        # Site-level privacy stores only whether a site had any rows.
        return (
            "" if not rows else "not stored" if entry.settings.get("site_epsilon") else f"{rows:,}"
        )

    rows = [
        (
            name,
            "Trained" if name in training else "Only validated",
            count(training.get(name)),
            count(validation.get(name)),
            *(own_value(entry.evaluations.get(name), metric) for metric in metrics),
        )
        for name in names[:MAX_SITES]
    ]
    if len(names) > 1:
        totals = (count(sum(part.values())) for part in (training, validation))
        rows.append(
            (f"All {len(names):,} sites", "", *totals, *(job.results[name] for name in metrics))
        )
    if rows:
        yield element("h3", "Sites")
        yield table(("Site", "Part", "Training rows", "Validation rows", *metrics), rows)
    if len(names) > MAX_SITES:
        yield omitted(len(names) - MAX_SITES, "sites")


def _names(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - MAX_NAMES:,} more" if len(listed) > MAX_NAMES else ""
    return ", ".join(listed[:MAX_NAMES]) + more

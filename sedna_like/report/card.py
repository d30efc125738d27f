"""The model card with which a report opens: what a job predicts, who took part, and how well."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from sedna_like.errors import printable
from sedna_like.metrics.formulas import FORMULAS, Counts
from sedna_like.metrics.reporting import class_names, with_interval
from sedna_like.metrics.statistics import marked
from sedna_like.privacy.accounting import rounded_up
from sedna_like.report import analysis, charts
from sedna_like.report.markup import element, figure, legend, omitted, spans, table
from sedna_like.report.summary import NOT_STORED, JobSummary
from sedna_like.storage.analysis_record import described
from sedna_like.storage.checkpoints import EACH_SITE, Checkpoint, privacy_spent, rows_of
from sedna_like.storage.job_record import JobRecord, SiteRecord
from sedna_like.storage.records import Contribution

MAX_RESULTS = 16
MAX_SITES = 12
MAX_SITE_METRICS = 3
MAX_LIST_LENGTH = 240
MAX_NAME_LENGTH = 80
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
    found = job.chosen._analysis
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
        *(analysis.result_of(found, job.chosen._schema) if found else ()),
        element("div", element("div", *_results(job)), *_curves(job.chosen), class_="results")
        if job.results or not found
        else "",
        *_sites(job),
        class_="card",
    )


def own_value(answer: Contribution | None, name: str) -> str:
    """Format one site's value of the metric `name`, with its interval if it has one."""
    if answer is None:
        return ""
    if name in answer.undefined:
        return "too few rows"
    if name not in answer.metrics:
        return "masked" if name in answer.masked else "not reported"
    value = with_interval(answer.metrics[name], answer.intervals.get(name))
    return marked(value, name in answer.means_of_sites)


def _facts(job: JobSummary) -> dict[str, list[str]]:
    entry, last = job.chosen, job.history[-1]
    record = entry.record
    label = _names(record.label) or "A label whose name is not recorded"
    label = f"{label} ({_names(entry.classes)})" if entry.classes else label
    inputs = f"{len(record.inputs)} column{'s' * (len(record.inputs) > 1)}: {_names(record.inputs)}"
    unnamed = "Images" if entry._schema.get("images") else "Inputs whose names are not recorded"
    status = "Stored" if record.status == "unknown" else record.status.capitalize()
    rounds = last.settings.get("rounds")
    event = f"Round {last.round} of {rounds} closed" if rounds else "It began"
    method = [entry.strategy.removesuffix("()")] if rounds else []
    if found := entry._analysis:
        event = "It ended"
        method = [
            f"The analysis {described(found.name, found.settings)}, over {_names(found.sites)}"
        ]
    elif not job.history[0].updates:  # No site has sent the starting model.
        use = "starts from" if rounds else "only validates"
        method.append(f"It {use} a given model. This card does not cover how that was trained.")
    release = record.versions.get("sedna_like")
    return {
        "Outcome" if found else "Predicts": [label] * bool(record.label or not found),
        "From": [inputs if record.inputs else unnamed],
        "Job": [
            f"{status}. {event} on {last.closed_at:%Y-%m-%d at %H:%M} UTC"
            + (f", with sedna_like {release}." if release else "."),
        ],
        "Method": method,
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
    parts = ["No secure aggregation."]
    # A job can turn masks on when it is started again, but never off.
    if masked := [entry.round for entry in job.history if entry.settings.get("secure_aggregation")]:
        parts = [f"Secure aggregation{f' only from round {masked[0]} on' * (masked[0] > 1)}."]
    if found := job.chosen._analysis:
        sums = "masked sums" if found.is_masked else "their own sums, without masks"
        parts = [
            f"The sites answered {found.queries:,} queries with {sums}. The minimum count of the "
            f"result is {found.min_count:,}."
        ]
    spent = privacy_spent(job.history)
    if not spent:
        parts.append("No differential privacy.")
    if whole := spent.pop(EACH_SITE, None):
        parts.append(
            f"Differential privacy for each site: ε = {rounded_up(whole.epsilon)}, "
            f"δ = {whole.delta:g}."
        )
    if spent:
        behind = [name for name, site in job.history[-1].record.sites.items() if site.trains]
        trained = [name for name, site in job.sites.items() if any(u.samples for u in site.updates)]
        private = [name for name in trained if rows_of(name) in spent]
        parts.append(
            f"Differential privacy for each row, at {_site_count(private, behind)} of "
            f"{_site_count(trained, behind)} training sites: "
            f"at most ε = {rounded_up(max(each.epsilon for each in spent.values()))}, "
            f"δ = {max(each.delta for each in spent.values()):g}."
        )
    if (whole or spent) and job.results:
        parts.append("It covers training, and not the results below.")
    return " ".join(parts)


def _alerts(job: JobSummary) -> Iterator[str]:
    if len(job.chosen.record.code) > 1:
        yield "The sites did not all run the same code."
    if silent := sorted(job.chosen._rejected_in_evaluation | job.chosen._absent_in_evaluation):
        yield f"These sites were asked to evaluate the model, and gave no result: {_names(silent)}."
    if rounds := [entry.round for entry in job.history if entry.is_unchanged]:
        yield f"In these rounds, no site changed any weight: {spans(rounds)}."


def _results(job: JobSummary) -> Iterator[Element]:
    entry, results = job.chosen, job.results
    subject = f"of round {entry.round or '0, the starting model'}"
    yield element("h3", f"Results {'on the validation rows' if entry._analysis else subject}")
    if not results:
        yield element("p", "No site has evaluated a model of this job.")
        return
    rows = [(name, text, _between_sites(entry, name)) for name, text in results.items()]
    is_partly_hidden = any(site.samples and not site.metrics for site in entry.evaluations.values())
    has_intervals = any(name in entry.intervals for name in results)
    header = (
        "Metric",
        "All rows (95% interval)" if has_intervals else "All rows",
        "Range of the sites that disclose it" if is_partly_hidden else "Range of the sites",
    )
    width = 3 if any(row[2] for row in rows) else 2
    yield table(header[:width], [row[:width] for row in rows[:MAX_RESULTS]])
    if len(rows) > MAX_RESULTS:
        yield omitted(len(rows) - MAX_RESULTS, "metrics")
    choice = "" if entry._analysis else "This is the last round that was evaluated."
    if job.best and len(job.history) > 1:
        goal = str(job.history[-1].settings.get("best_metric")).partition(":")[2]
        choice = f"This round has the best {goal} on these rows, so new rows may score worse."
    caveat = " An interval covers chance in the rows at these sites, and says nothing of others."
    yield element("p", choice + caveat * has_intervals, class_="note")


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
    # Only a metric of all rows has a calibration curve, so this passes over one of a subgroup.
    known = entry.calibration
    name = max(
        names, key=lambda n: (n in known or f"{n}/0" in known, valid[n].formula == "roc_auc")
    )
    notes = [element("p", f"From {name}")] * (len(names) > 1)
    counts, classes, keys = Counts.of(valid[name].table), valid[name].shape[-1], []
    if classes > 1:
        keys.append(legend(class_names(classes, entry.classes), charts.JOB_COLOURS))
    if classes > len(charts.JOB_COLOURS):
        keys.append(element("p", f"The first {len(charts.JOB_COLOURS)} of {classes:,} classes"))
    with np.errstate(invalid="ignore"):
        yield figure("ROC curve", charts.roc(1 - counts.specificity, counts.recall), *keys, *notes)
    if name in known:
        yield figure("Calibration", charts.calibration([known[name]]), *notes)
    elif any(curves := [known.get(f"{name}/{index}", []) for index in range(classes)]):
        yield figure("Calibration", charts.calibration(curves), *keys, *notes)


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

    relayed = Counter(name.partition("/")[0] for name in entry.record.sites if "/" in name)

    def stored(text: str) -> str:
        return text if job.stores_site_figures or not text else NOT_STORED

    def count(rows: int | None) -> str:
        return stored(f"{rows:,}" if rows else "")

    rows = [
        (
            f"{name} (relay of {relayed[name]:,})" if relayed[name] else name,
            _part(job, name, name in training),
            count(training.get(name)),
            count(validation.get(name)),
            *(stored(own_value(entry.evaluations.get(name), metric)) for metric in metrics),
        )
        for name in names[:MAX_SITES]
    ]
    if len(names) > 1:
        everyone = f"All {_site_count(names, entry.record.sites):,} sites"
        totals = (count(sum(part.values())) for part in (training, validation))
        rows.append((everyone, "", *totals, *(job.results[name] for name in metrics)))
    if rows:
        yield element("h3", "Sites")
        rows.insert(0, ("Site", "Part", "Training rows", "Validation rows", *metrics))
        if entry._analysis:  # A site's own number of rows stays under its mask.
            rows = [row[:2] + row[3:] for row in rows]
        yield table(rows[0], rows[1:])
    if len(names) > MAX_SITES:
        yield omitted(len(names) - MAX_SITES, "sites")


def _part(job: JobSummary, name: str, has_trained: bool) -> str:
    """Say what a site has done for the chosen round's model. `has_trained` is up to that round."""
    if has_trained or (job.chosen._analysis and name in job.chosen._analysis.sites):
        return "Trained"
    later = job.sites[name].updates if name in job.sites else []
    return "Trained only later" if any(update.samples for update in later) else "Only validated"


def _site_count(workers: Iterable[str], recorded: Iterable[str]) -> int:
    """Count the sites that `workers` stand for, with each relay as its `recorded` sites."""
    relayed = Counter(name.partition("/")[0] for name in recorded)
    return sum(relayed[worker] or 1 for worker in workers)


def _names(names: Iterable[str]) -> str:
    """List as many names as leave room for the rest of a line, and count the others."""
    listed = [printable(name, MAX_NAME_LENGTH) for name in names]
    shown = sum(end <= MAX_LIST_LENGTH for end in accumulate(len(name) + 2 for name in listed))
    more = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + more

"""Write the HTML report of one or more jobs, section by section."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import accumulate, groupby
from pathlib import Path
from statistics import median
from xml.etree.ElementTree import Element

import numpy as np
from rich.filesize import decimal

from sedna_like.durable import write_file
from sedna_like.errors import InputError
from sedna_like.metrics.formulas import FORMULAS, Counts, Floats
from sedna_like.metrics.reporting import by_class, class_names, direction
from sedna_like.metrics.statistics import Statistics, marked, without_class_values
from sedna_like.privacy.accounting import rounded_up
from sedna_like.report import charts
from sedna_like.report.markup import Content, document, element, figure, key, number, omitted, table
from sedna_like.report.summary import JobSummary, Metric, Participation, metrics_of
from sedna_like.storage.checkpoints import Checkpoint, privacy_spent, read_history
from sedna_like.storage.records import Contribution

MAX_JOBS = len(charts.JOB_COLOURS)
MAX_METRICS = 16
MAX_METRIC_COLUMNS = 4
MAX_LISTED_SPANS = 12

Jobs = Sequence[JobSummary]


def write_report(store: str | Path, jobs: str | Sequence[str], *, output: str | Path) -> None:
    """Write an HTML report on one job, or on several side by side, as `sedna-like report` does.

    Each of `jobs` is the name of a job in the checkpoint store `store`. For a job in another store,
    give that store's location, a slash and the name.
    """
    jobs, output = [jobs] if isinstance(jobs, str) else jobs, Path(output).expanduser()
    if not 1 <= len(jobs) <= MAX_JOBS:
        raise InputError(f"A report cannot show {len(jobs)} jobs. Give 1 to {MAX_JOBS}.")
    summaries = []
    for job in jobs:
        elsewhere, slash, name = job.rstrip("/").rpartition("/")
        summaries.append(JobSummary(job, read_history(elsewhere + slash or store, name)))
    page = render(summaries)
    try:
        if output.exists() and not output.is_file():
            output.write_text(page, encoding="utf-8")  # such as /dev/stdout
        else:
            write_file(output.resolve(), [page.encode()])
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {output}: {error.strerror}. Give another --output."
        ) from error


def render(jobs: Jobs) -> str:
    metrics = metrics_of(jobs)
    shown = sorted(metrics[:MAX_METRICS])
    body = [
        _overview(jobs, shown[:MAX_METRIC_COLUMNS]),
        *_unchanged(jobs),
        *_metrics(jobs, shown, len(metrics) - len(shown)),
        *_last_models(jobs),
        *_spread(jobs, shown),
        *_attendance(jobs, shown[:MAX_METRIC_COLUMNS]),
        *_costs(jobs),
        *_privacy(jobs),
    ]
    return document(f"Report on {', '.join(job.label for job in jobs)}", body)


def _overview(jobs: Jobs, metrics: Sequence[Metric]) -> Element:
    rows: list[list[Content]] = []
    for job, colour in zip(jobs, charts.JOB_COLOURS, strict=False):
        last = job.history[-1]
        latest = {metric: values[max(values)] for metric, values in job.values.items()}
        rows.append(
            [
                key(job.label, colour),
                last.strategy,
                f"{last.round} of {last.settings.get('rounds')}",
                str(len(job.sites)),
                *(number(latest.get(metric)) for metric in metrics),
                _duration(sum(job.seconds.values())),
                decimal(int(sum(job.uploaded_bytes.values()))),
            ]
        )
    titles = [_title(jobs, metric) for metric in metrics]
    return table(["Job", "Strategy", "Round", "Workers", *titles, "Time", "Uploaded"], rows)


def _unchanged(jobs: Jobs) -> Iterator[Element]:
    for job in jobs:
        if rounds := [entry.round for entry in job.history if entry.is_unchanged]:
            text = f"In these rounds of {job.label}, no site changed any weight: {_spans(rounds)}."
            yield element("p", element("strong", text))


def _title(jobs: Jobs, metric: Metric) -> str:
    return marked(str(metric), any(metric in job.means_of_sites for job in jobs))


def _metrics(jobs: Jobs, metrics: Sequence[Metric], more: int) -> Iterator[Element]:
    yield from _section(
        "Metrics",
        "Each is that of all sites' rows together, or else says that it is a mean of the sites' "
        "values, weighted by their samples.",
        [
            figure(_title(jobs, m), charts.lines([job.values.get(m, {}) for job in jobs]))
            for m in metrics
        ],
        otherwise="No worker has reported a metric.",
    )
    if more:
        yield omitted(more, "metrics")


def _last_models(jobs: Jobs) -> Iterator[Element]:
    """Yield the report's HTML sections on each job's most recently evaluated global model.

    A section shows each overall metric beside that of the worst site, per-class results and charts,
    and any comparison with non-federated baselines.
    """
    for job in jobs:
        if evaluated := [entry for entry in job.history if entry.eval_metrics]:
            entry = evaluated[-1]
            yield element("h2", f"Round {entry.round} of {job.label}")
            yield _beside_the_worst_site(entry)
            header, *rows = by_class(entry.eval_metrics, entry.classes)
            if rows:
                yield table(header, rows)
            yield element("div", *_figures(entry), class_="wide")
            if entry.baselines:
                yield from _worth_it(job.label, entry)


def _beside_the_worst_site(entry: Checkpoint) -> Element:
    rows = []
    for name, value in without_class_values(entry.eval_metrics).items():
        own = [a.metrics[name] for a in entry.evaluations.values() if name in a.metrics]
        worst = entry.worst_sites.get(name)
        rows.append(
            (
                name,
                number(value),
                "Mean of sites" if name in entry.eval_means_of_sites else "Pooled rows",
                f"{worst}: {_own_value(entry.evaluations[worst], name)}" if worst else "",
                f"{number(min(own))} to {number(max(own))}" if own else "",
            )
        )
    if any(site.masked and not site.metrics for site in entry.evaluations.values()):
        return table(("Metric", "Value", "From", "Worst disclosed", "All disclosed"), rows)
    return table(("Metric", "Value", "From", "Worst site", "All sites"), rows)


def _own_value(answer: Contribution | None, name: str) -> str:
    if answer is None:
        return ""
    if name not in answer.metrics:
        return "masked"
    return marked(number(answer.metrics[name]), name in answer.means_of_sites)


def _figures(entry: Checkpoint) -> Iterator[Element]:
    statistics = {name: each for name, each in entry.statistics.items() if each.is_valid()}
    if (matrix := _confusion_matrix(statistics)) is not None:
        names = class_names(len(matrix), entry.classes)
        yield figure("Confusion matrix", charts.confusion(matrix, names))
    curves = [name for name, each in statistics.items() if FORMULAS[each.formula].is_curve]
    if curves:
        name = max(curves, key=lambda name: statistics[name].formula == "roc_auc")
        counts = Counts.of(statistics[name].table)
        with np.errstate(invalid="ignore"):
            drawn = figure(
                f"ROC curve of {name}", charts.roc(1 - counts.specificity, counts.recall)
            )
        if (classes := counts.true_positives.shape[1]) > 1:
            names = class_names(classes, entry.classes)
            drawn.append(element("p", *map(key, names, charts.JOB_COLOURS)))
        yield drawn


def _confusion_matrix(statistics: Mapping[str, Statistics]) -> Floats | None:
    """Return the confusion matrix in a round's metric statistics, or None if there is none.

    If no metric holds a whole matrix, one is built from Keras's counts of true and false positives
    and negatives, provided that all four are there.
    """
    for each in statistics.values():
        if each.is_matrix:
            return each.table
    cells = {each.formula: each.table for each in statistics.values() if each.shape == (2, 2, 1)}
    if cells.keys() >= set(Counts._fields):
        matrix: Floats = np.sum([cells[name] for name in Counts._fields], axis=0)[..., 0]
        return matrix
    return None


def _worth_it(label: str, entry: Checkpoint) -> Iterator[Element]:
    alone, federated, pooled = (
        entry.baselines.get(m, {}) for m in ("alone", "federated", "pooled")
    )
    goal = entry.settings.get("best_metric") or ""
    ways = {
        n: direction(n, entry.statistics, goal) for n in without_class_values(entry.eval_metrics)
    }
    if not ways:
        return
    # The job's own goal, or else a score, or else a loss.
    name = max(ways, key=lambda n: (n == goal.partition(":")[2], abs(ways[n]), ways[n]))
    rows, wins = [], 0
    for site in federated:
        values = [model.get(site, {}).get(name) for model in (alone, federated, pooled)]
        verdict = ""
        if ways[name] and values[0] is not None and values[1] is not None:
            gain = ways[name] * (values[1] - values[0])
            verdict = (
                f"Yes, by {gain:.3g}" if gain > 0 else f"No, by {-gain:.3g}" if gain else "Equal"
            )
            wins += gain > 0
        rows.append((site, *map(number, values), verdict))
    yield element("h2", f"Was federating worth it in {label}?")
    yield element(
        "p",
        f"Each model's {name} on the site's validation rows, after {entry.round} rounds. ",
        f"The federated model beats training alone at {wins} of {len(rows)} sites."
        if ways[name]
        else "Give the job a best_metric, to say which way is better.",
    )
    yield table(("Site", "Alone", "Federated", "All rows pooled", "Worth it"), rows)


def _spread(jobs: Jobs, metrics: Sequence[Metric]) -> Iterator[Element]:
    spreads = {metric: [job.spread(metric) for job in jobs] for metric in metrics}
    return _section(
        "Spread between sites",
        "The line is the median site. The band reaches from the lowest to the highest. A site "
        "whose values are masked is not shown.",
        [figure(str(m), charts.bands(series)) for m, series in spreads.items() if any(series)],
        otherwise="No two sites have reported the same metric unmasked.",
    )


def _attendance(jobs: Jobs, metrics: Sequence[Metric]) -> Iterator[Element]:
    yield element("h2", "Who took part")
    yield element("p", *(key(o.label, colour) for o, colour in charts.OUTCOME_COLOURS.items()))
    trained = [job for job in jobs if job.sites]
    yield element("div", *(figure(j.label, charts.attendance(j)) for j in trained), class_="wide")
    left_out = [
        (job.label, name, outcome.label, _spans(rounds), reason)
        for job in jobs
        for (name, outcome, reason), rounds in job.left_out.items()
    ]
    if left_out:
        yield table(("Job", "Worker", "Left out as", "Rounds", "Reason"), left_out)
    else:
        yield element("p", "No worker was rejected or absent.")
    for job in trained:
        yield element("details", element("summary", f"Sites of {job.label}"), _sites(job, metrics))


def _sites(job: JobSummary, metrics: Sequence[Metric]) -> Element:
    latest = {metric: job.latest(metric) for metric in metrics}
    is_buffered = any(site.staleness for site in job.sites.values())
    rows = [
        (
            name,
            str(list(site.outcomes.values()).count(Participation.COUNTED)),
            f"{site.updates[-1].samples:,}" if site.updates else "",
            *(_own_value(latest[metric].get(name), metric.name) for metric in metrics),
            _duration(median(u.seconds for u in site.updates)) if site.updates else "",
            decimal(sum(update.uploaded_bytes for update in site.updates)),
            *[f"{median(site.staleness):g}" if site.staleness else ""] * is_buffered,
        )
        for name, site in job.sites.items()
    ]
    header = ("Worker", "Rounds", "Samples", *map(str, metrics), "Median answer time", "Uploaded")
    return table([*header, *["Median staleness"] * is_buffered], rows)


def _costs(jobs: Jobs) -> Iterator[Element]:
    uploads = [job.uploaded_bytes for job in jobs]
    totals = [dict(zip(each, accumulate(each.values()), strict=True)) for each in uploads]
    costs = (
        ("Time of a round", [job.seconds for job in jobs], "s"),
        ("Uploaded in a round", uploads, "B"),
        ("Uploaded so far", totals, "B"),
    )
    return _section(
        "Time and bytes",
        "The bytes are those of the updates that counted.",
        [figure(title, charts.lines(series, unit)) for title, series, unit in costs if any(series)],
        otherwise="No round has been trained.",
    )


def _privacy(jobs: Jobs) -> Iterator[Element]:
    rows = [
        (job.label, subject, rounded_up(spent.epsilon), f"{spent.delta:g}")
        for job in jobs
        for subject, spent in privacy_spent(job.history).items()
    ]
    if rows:
        yield element("h2", "Differential privacy")
        yield element("p", "What each job has spent. A figure for rows is as their site gives it.")
        yield table(("Job", "Protects", "Epsilon", "Delta"), rows)


def _section(title: str, note: str, figures: list[Element], otherwise: str) -> Iterator[Element]:
    yield element("h2", title)
    yield element("p", note if figures else otherwise)
    yield element("div", *figures, class_="charts")


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def _spans(rounds: Sequence[int]) -> str:
    """Format a list of round numbers as ranges, such as 1, 2, 3, 7 as "1-3, 7"."""
    spans = []
    for _, run in groupby(enumerate(rounds), lambda pair: pair[1] - pair[0]):
        first, *rest = (round for _, round in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(spans) > MAX_LISTED_SPANS:
        spans[MAX_LISTED_SPANS:] = [f"... ({len(rounds)} in all)"]
    return ", ".join(spans)

"""Write the HTML report of one or more jobs, section by section."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from statistics import median
from xml.etree.ElementTree import Element

import numpy as np
from rich.filesize import decimal

from sedna_like.durable import write_file
from sedna_like.errors import InputError
from sedna_like.metrics.formulas import Counts, Floats
from sedna_like.metrics.reporting import by_class, class_names, direction
from sedna_like.metrics.statistics import Statistics, marked, without_class_values
from sedna_like.privacy.accounting import rounded_up
from sedna_like.report import charts
from sedna_like.report.card import card, own_value
from sedna_like.report.markup import (
    Content,
    document,
    element,
    figure,
    key,
    legend,
    number,
    omitted,
    spans,
    table,
)
from sedna_like.report.summary import NOT_STORED, JobSummary, Metric, Participation, metrics_of
from sedna_like.storage.checkpoints import Checkpoint, privacy_spent

MAX_JOBS = len(charts.JOB_COLOURS)
MAX_METRICS = 16
MAX_METRIC_COLUMNS = 4
MAX_SHARING_A_CHART = 5

Jobs = Sequence[JobSummary]


def write_report(store: str | Path, jobs: str | Sequence[str], *, output: str | Path) -> None:
    """Write an HTML report on one job, or on several side by side, as `sedna-like report` does.

    Each of `jobs` is the name of a job in the checkpoint store `store`. For a job in another store,
    give that store's location, a slash and the name.
    """
    jobs, output = [jobs] if isinstance(jobs, str) else jobs, Path(output).expanduser()
    if not 1 <= len(jobs) <= MAX_JOBS:
        raise InputError(f"A report cannot show {len(jobs)} jobs. Give 1 to {MAX_JOBS}.")
    page = render([JobSummary.read(store, job) for job in jobs])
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
    """Return the report as a page that needs no other file."""
    return document(*contents(jobs))


def contents(jobs: Jobs) -> tuple[str, list[Element]]:
    """Return the report's title and body: each job's model card, and how the training went."""
    shown = sorted(metrics_of(jobs)[:MAX_METRICS])
    titles = [f"{'Analysis' if j.chosen._analysis else 'Model card'}: {j.label}" for j in jobs]
    if len(jobs) == 1:
        title, cards = titles[0], [card(jobs[0])]
    else:
        title = f"Report on {', '.join(job.label for job in jobs)}"
        cards = [_comparison(jobs), *map(card, jobs, titles)]
    if all(job.chosen._analysis for job in jobs):  # An analysis has no rounds to show.
        return title, cards
    sections = [
        training(jobs),
        *map(_by_class, jobs),
        *(_worth_it(job.label, e) for job in jobs for e in job.history if e.baselines),
        _spread(jobs, shown),
        _attendance(jobs, shown[:MAX_METRIC_COLUMNS]),
        _costs(jobs),
        _privacy(jobs),
    ]
    return title, [*cards, *(element("section", *each) for each in sections)]


def _comparison(jobs: Jobs) -> Element:
    """Return a table of the jobs' results, each for the round that its model card shows."""
    names = list(dict.fromkeys(name for job in jobs for name in job.results))[:MAX_METRIC_COLUMNS]
    rows: list[list[Content]] = [
        [
            key(job.label, colour),
            job.chosen._analysis.name if job.chosen._analysis else job.chosen.strategy,
            f"{job.chosen.round} of {job.history[-1].settings.get('rounds')}",
            str(
                len(
                    {
                        *job.sites,
                        *job.chosen.evaluations,
                        *getattr(job.chosen._analysis, "sites", ()),
                    }
                )
            ),
            *(job.results.get(name, "") for name in names),
            _duration(sum(job.seconds.values())),
            decimal(int(sum(job.uploaded_bytes.values())))
            if job.stores_site_figures
            else NOT_STORED,
        ]
        for job, colour in zip(jobs, charts.JOB_COLOURS, strict=False)
    ]
    return table(["Job", "Strategy", "Round", "Workers", *names, "Time", "Uploaded"], rows)


def training(jobs: Jobs) -> Iterator[Element]:
    """Yield the section with each metric's curve over the rounds."""
    recorded = metrics_of(jobs)
    metrics = sorted(recorded[:MAX_METRICS])
    heading, *rest = _section(
        "Training",
        "Solid lines are on all sites' validation rows, and dashed ones on their training rows.",
        [_curves(jobs, related) for related in _related(jobs, metrics)],
        otherwise="No worker has reported a metric.",
    )
    yield heading
    if len(jobs) > 1:
        yield legend((job.label for job in jobs), charts.JOB_COLOURS)
    yield from rest
    if more := len(recorded) - len(metrics):
        yield omitted(more, "metrics")


def _related(jobs: Jobs, metrics: Sequence[Metric]) -> list[list[Metric]]:
    """Group the metrics that share a chart.

    A metric's training and evaluation values always do. So do a single job's scores from 0 to 1,
    such as accuracy and recall, since no colours are then needed to tell jobs apart.
    """
    by_name: dict[str, list[Metric]] = {}
    for metric in metrics:
        by_name.setdefault(metric.name, []).append(metric)
    job = jobs[0]
    scores = [
        name
        for name, stages in by_name.items()
        if len(jobs) == 1
        and direction(name, job.chosen.statistics) > 0
        and all(0 <= value <= 1 for stage in stages for value in job.values[stage].values())
    ][:MAX_SHARING_A_CHART]
    shared = [metric for name in scores for metric in by_name.pop(name)]
    return list(filter(None, [shared, *by_name.values()]))


def _curves(jobs: Jobs, metrics: Sequence[Metric]) -> Element:
    series, labels = [], dict[str, str]()
    for metric in metrics:
        is_mean = any(metric in job.means_of_sites for job in jobs)
        # Evaluation comes first, so a label is qualified if only the training value is a mean.
        if metric.name not in labels:
            labels[metric.name] = marked(metric.name, is_mean)
        elif is_mean and labels[metric.name] == metric.name:
            labels[metric.name] += " (in training, mean of sites)"
        colours = charts.JOB_COLOURS[list(labels).index(metric.name) :]
        series += [
            charts.Line(job.values.get(metric, {}), colour, metric.stage == "Training")
            for job, colour in zip(jobs, colours, strict=False)
        ]
    if len(labels) > 1:
        return figure("Scores", charts.lines(series), legend(labels.values(), charts.JOB_COLOURS))
    return figure(labels[metrics[0].name], charts.lines(series))


def _by_class(job: JobSummary) -> Iterator[Element]:
    """Yield the section with the per-class values and the confusion matrix of the chosen round."""
    entry, parts = job.chosen, []
    header, *rows = by_class(entry.eval_metrics, entry.classes, entry.intervals)
    if rows:
        parts.append(table(header, rows))
    statistics = {name: each for name, each in entry.statistics.items() if each.is_valid()}
    if (matrix := _confusion_matrix(statistics)) is not None:
        drawn = charts.confusion(matrix, class_names(len(matrix), entry.classes))
        parts.append(element("div", figure("Confusion matrix", drawn), class_="wide"))
    if parts:
        yield element("h2", f"Results by class in round {entry.round} of {job.label}")
        yield from parts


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
    spreads: dict[str, Element] = {}
    for metric in metrics:
        # Evaluation comes first, and a training value is drawn only in its absence.
        if metric.name not in spreads and any(series := [job.spread(metric) for job in jobs]):
            spreads[metric.name] = figure(str(metric), charts.bands(series))
    return _section(
        "Spread between sites",
        "The line is the median site. The band reaches from the lowest to the highest. A site "
        "whose values are masked is not shown.",
        list(spreads.values()),
        otherwise="No two sites have reported the same metric unmasked.",
    )


def _attendance(jobs: Jobs, metrics: Sequence[Metric]) -> Iterator[Element]:
    yield element("h2", "Who took part")
    yield element("p", *(key(o.label, colour) for o, colour in charts.OUTCOME_COLOURS.items()))
    trained = [job for job in jobs if job.sites]
    yield element("div", *(figure(j.label, charts.attendance(j)) for j in trained), class_="wide")
    left_out = [
        (job.label, name, outcome.label, spans(rounds), reason)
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
            *(own_value(latest[metric].get(name), metric.name) for metric in metrics),
            _duration(median(u.seconds for u in site.updates)) if site.updates else "",
            decimal(sum(update.uploaded_bytes for update in site.updates)),
            *[f"{median(site.staleness):g}" if site.staleness else ""] * is_buffered,
        )
        for name, site in job.sites.items()
    ]
    header = ("Worker", "Rounds", "Samples", *map(str, metrics), "Median answer time", "Uploaded")
    if not job.stores_site_figures:
        return table(header[:2], [row[:2] for row in rows])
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
        [
            figure(title, charts.lines(list(map(charts.Line, series, charts.JOB_COLOURS)), unit))
            for title, series, unit in costs
            if any(series)
        ],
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

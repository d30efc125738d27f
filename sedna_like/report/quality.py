"""The report's sections on the last model: by site, by class, and against its baselines."""

from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from sedna_like.metrics.formulas import Counts, Floats
from sedna_like.metrics.statistics import Statistics, without_class_values
from sedna_like.metrics.tables import by_class, class_names
from sedna_like.metrics.worst import direction
from sedna_like.report import charts
from sedna_like.report.markup import element, figure, key, number, table
from sedna_like.report.summary import JobSummary
from sedna_like.storage.checkpoints import Checkpoint


def last_models(jobs: Sequence[JobSummary]) -> Iterator[Element]:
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
        own = {site: a.metrics[name] for site, a in entry.evaluations.items() if name in a.metrics}
        worst = entry.worst_sites.get(name)
        rows.append(
            (
                name,
                number(value),
                "Mean of sites" if name in entry.eval_means_of_sites else "Pooled rows",
                f"{worst}: {number(own[worst])}" if worst else "",
                f"{number(min(own.values()))} to {number(max(own.values()))}" if own else "",
            )
        )
    return table(("Metric", "Value", "From", "Worst site", "All sites"), rows)


def _figures(entry: Checkpoint) -> Iterator[Element]:
    statistics = {name: each for name, each in entry.statistics.items() if each.is_valid()}
    if (matrix := _confusion_matrix(statistics)) is not None:
        names = class_names(len(matrix), entry.classes)
        yield figure("Confusion matrix", charts.confusion(matrix, names))
    curves = [name for name, each in statistics.items() if each.is_histogram and not each.is_matrix]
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
    """Return a metric's confusion matrix, or else build one from Keras's four binary counts."""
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

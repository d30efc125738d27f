"""The command `history`, which prints a job's stored rounds and their metrics."""

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

from sedna_like.cli.output import (
    check_formats,
    print_json,
    print_result,
    print_table,
    result_fields,
)
from sedna_like.errors import printable
from sedna_like.settings.peers import DEFAULT_STORE

if TYPE_CHECKING:
    from sedna_like.storage.analysis_record import AnalysisRecord
    from sedna_like.storage.checkpoints import Checkpoint
    from sedna_like.storage.job_record import JobRecord, SiteRecord
    from sedna_like.storage.records import Contribution

JSON_FIELDS = (
    *("round", "started_at", "closed_at", "workers", "rejected", "absent", "train_metrics"),
    *("eval_metrics", "updates", "evaluations", "settings", "strategy", "hyperparameters"),
    *("worst_sites", "train_means_of_sites", "eval_means_of_sites", "site_privacy"),
    *("baselines", "classes", "statistics", "is_unchanged", "intervals", "calibration"),
)
"""The attributes of each round's `Checkpoint` that `sedna-like history --json` prints."""


def history(*, job: str, store: str = DEFAULT_STORE, json: bool = False, csv: bool = False) -> None:
    """Print a job's rounds, their metrics, who contributed what, and the record of what was run.

    For an analysis, its table takes the place of the rounds.

    Args:
        job: The job's name.
        store: A folder, file:// or s3://bucket/prefix.
        json: Print JSON, with the whole audit trail.
        csv: Print only the table of an analysis, as CSV.
    """
    from sedna_like.storage.checkpoints import read_history

    rounds = read_history(store, job)
    result = rounds[-1]._analysis
    check_formats(json=json, csv=csv, is_analysis=result is not None)
    if json:
        entries = [{name: getattr(entry, name) for name in JSON_FIELDS} for entry in rounds]
        entries[-1]["record"] = rounds[-1].record  # Only once, since it lists every site.
        entries[-1] |= result_fields(rounds[-1])
        print_json(entries)
        return
    if result:
        print_result(rounds[-1], csv=csv)
        if not csv:
            _print_sites(rounds[-1])
            _print_record(rounds[-1].record, result)
        return
    print_table(
        ("Round", "Closed (UTC)", "Training", "Evaluation", "Samples", "Left out"),
        (
            (
                str(entry.round),
                f"{entry.closed_at:%Y-%m-%d %H:%M:%S}",
                _metrics(entry.train_metrics, entry.train_means_of_sites),
                _metrics(entry.eval_metrics, entry.eval_means_of_sites, _worst(entry)),
                _listed(entry.workers, "{} {}" if entry.round else "starting model from {}"),
                _listed(entry.rejected | entry.absent, "{} ({})"),
            )
            for entry in rounds
        ),
    )
    if any(entry.train_means_of_sites or entry.eval_means_of_sites for entry in rounds):
        print("* A mean of the sites' values, weighted by their samples. The rest are of all rows.")
    if unchanged := [str(entry.round) for entry in rounds if entry.is_unchanged]:
        print(f"No site changed any weight in these rounds: {', '.join(unchanged)}.")
    last = ([entry for entry in rounds if entry.round and entry.evaluations] or rounds)[-1]
    _print_sites(last)
    _print_record(rounds[-1].record)


def _print_sites(last: "Checkpoint") -> None:
    """Print each site's metrics in a round, and then those of all sites together."""
    stages = last.updates, last.evaluations
    if last.round or last.evaluations:
        print()
        print_table(
            (f"Site in round {last.round}", "Training", "Evaluation"),
            (
                (name, *(_metrics_of(stage.get(name)) for stage in stages))
                for name in sorted({*last.updates, *last.evaluations})
            ),
        )
        _print_all_sites(last)


def _print_all_sites(entry: "Checkpoint") -> None:
    """Print a round's pooled metrics with their intervals, and its first calibration curve."""
    from sedna_like.metrics.reporting import with_interval
    from sedna_like.metrics.statistics import without_class_values

    values = without_class_values(entry.eval_metrics)
    if entry.intervals:
        print()
        print_table(
            (f"All sites in round {entry.round}", "Evaluation (95% interval)"),
            (
                (printable(name), with_interval(entry.eval_metrics[name], ends))
                for name, ends in entry.intervals.items()
            ),
        )
    for name, curve in [each for each in entry.calibration.items() if each[0] in values][:1]:
        print()
        print_table(
            (f"Calibration of {printable(name)}: predicted", "Observed (95% interval)", "Rows"),
            (
                (f"{p.predicted:.3g}", with_interval(p.observed, p.interval), str(p.rows))
                for p in curve
            ),
        )


def _print_record(record: "JobRecord", result: "AnalysisRecord | None" = None) -> None:
    facts = {
        "Status": record.status + (f", with round {record.last_round} as the last" * (not result)),
        "Analysis": result.in_words() if result else "",
        "Label": ", ".join(record.label),
        "Inputs": ", ".join(record.inputs),
        "Initial model": _listed(record.initial_model, "{} {}"),
        "Protections": _settings(record.protections),
        "Aggregator": _listed(record.versions, "{} {}"),
    }
    print()
    for name, text in facts.items():
        if text:
            print(f"{name}: {printable(text, 2000)}")
    if len(record.code) > 1:
        print("The sites' code differs:")
        for code, names in record.code.items():
            print(f"  {printable(code)} at {printable(', '.join(names))}")
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, site in record.sites.items():
        for earlier in record.earlier.get(name, ()):
            alike.setdefault(_facts_of(earlier, bool(result)), []).append(
                f"{name} (before a restart)"
            )
        alike.setdefault(_facts_of(site, bool(result)), []).append(name)
    for lines, sites in alike.items():
        print(f"\n{printable(', '.join(sites), 2000)}:", *lines, sep="\n  ")


def _facts_of(site: "SiteRecord", is_analysis: bool) -> tuple[str, ...]:
    digest = f"SHA-256 {site.sha256}" if site.sha256 else "which has no file to compare"
    role = ("Sums for" if is_analysis else "Trains") if site.trains else "Only evaluates"
    facts = (
        f"{role} {printable(site.estimator)}, {digest}",
        f"Versions: {_listed(site.versions, '{} {}')}",
        f"Protections: {_settings(site.protections) or 'none'}",
        f"Hyperparameters: {_listed(site.hyperparameters, '{}={}') or 'none'}",
    )
    return facts[:-1] if is_analysis else facts


def _settings(values: Mapping[str, object]) -> str:
    """Format settings as a list, in which a switch that is on appears by its name alone."""
    shown = {
        name: "" if x is True else f" {' '.join(x) if isinstance(x, list) else x}"
        for name, x in values.items()
    }
    return _listed(shown, "{}{}")


def _worst(entry: "Checkpoint") -> dict[str, str]:
    notes = {}
    is_partly_hidden = any(site.samples and not site.metrics for site in entry.evaluations.values())
    for name, site in entry.worst_sites.items():
        own = entry.evaluations[site]
        value = f"{own.metrics[name]:.4g}{'*' * (name in own.means_of_sites)}"
        notes[name] = f" (worst{' disclosed' * is_partly_hidden}: {site} {value})"
    return notes


def _metrics_of(site: "Contribution | None") -> str:
    if site is None:
        return ""
    notes = {n: f" ({low:.3f} to {high:.3f})" for n, (low, high) in site.intervals.items()}
    return _metrics(site.metrics, site.means_of_sites, notes) or ("masked" if site.masked else "")


def _metrics(
    values: Mapping[str, float], means: Container[str] = (), notes: Mapping[str, str] = {}
) -> str:
    from sedna_like.metrics.statistics import without_class_values

    shown = {
        name: f"{value:.4g}{'*' * (name in means)}{notes.get(name, '')}"
        for name, value in without_class_values(values).items()
    }
    return _listed(shown, "{} {}")


def _listed(values: Mapping[str, object], form: str) -> str:
    return ", ".join(printable(form.format(*item)) for item in values.items())

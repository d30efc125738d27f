"""The command `simulate`, which runs a whole job on this machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sedna_like.cli.commands.aggregator import aggregator_from
from sedna_like.cli.flags import Flags, Pairs, check_one_given, parse_pairs
from sedna_like.cli.output import check_formats, print_json, print_result, print_table
from sedna_like.errors import printable
from sedna_like.settings.peers import MAX_WORKERS, AggregatorSettings
from sedna_like.settings.reading import ReadingSettings

_NO_FLAG = Parameter(parse=False)

_JSON_FIELDS = (
    *("round", "workers", "rejected", "train_metrics", "eval_metrics", "site_train_metrics"),
    *("site_eval_metrics", "worst_sites", "train_means_of_sites", "eval_means_of_sites"),
    *("intervals", "baselines"),
)


@dataclass(frozen=True, kw_only=True)
class _Settings(AggregatorSettings):
    """The aggregator's settings that the `simulate` command offers as flags.

    The fields that the simulation decides itself, such as `listen`, are redeclared to hide them.
    """

    listen: Annotated[str, _NO_FLAG] = "127.0.0.1:0"
    tls_dir: Annotated[str | Path | None, _NO_FLAG] = None
    insecure: Annotated[bool, _NO_FLAG] = False
    workers: Annotated[int, _NO_FLAG] = MAX_WORKERS
    round_timeout: Annotated[float, _NO_FLAG] = AggregatorSettings.round_timeout


def simulate(
    *,
    settings: Annotated[_Settings, Flags],
    estimator: str | None = None,
    train_data: tuple[str, ...] = (),
    valid_data: tuple[str, ...] = (),
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    partition: str | None = None,
    workers: int | None = None,
    processes: int = 1,
    strategy_param: Pairs = (),
    param: Pairs = (),
    backend: str | None = None,
    output: str | None = None,
    state_dir: str | None = None,
    min_count: int | None = None,
    baselines: bool = False,
    json: bool = False,
    csv: bool = False,
) -> None:
    """Run a whole federated job on this machine, with simulated workers.

    Running the same command again resumes the job from its last stored round.

    Args:
        estimator: The estimator, as file.py:Name or package.module:Name.
        train_data: One data set to divide among the workers, or one for each worker. A table, an
            .npz file, a folder of images, or an index file that lists images and their labels. Give
            a path or an s3:// URL.
        valid_data: One file on which to evaluate each round, or one for each worker. If there are
            several files of training data, any other file is a site that only evaluates.
        partition: How to divide one file: even (the default), dirichlet:ALPHA, labels:COUNT or
            column:NAME.
        workers: How many parts to divide one file into. By default, 10.
        processes: How many processes share the workers.
        strategy_param: A parameter of the aggregation strategy. May be repeated.
        param: A hyperparameter for every worker's train(), or a setting of --analysis. May be
            repeated.
        backend: The ML framework backend that runs the estimator, by name or as file.py:Name.
        output: Where to save the final model.
        state_dir: The folder in which workers keep their unshared layers and optimiser state. By
            default, the path of --store with "-state" appended.
        min_count: Each site withholds any value that is computed from fewer rows than this. It is 3
            unless given, and 1 turns it off.
        baselines: Also train each site alone, and all rows pooled, and compare the models.
        json: Print the last round, or the result of an analysis, as JSON.
        csv: Print the table of an analysis as CSV.
    """
    from sedna_like import simulate
    from sedna_like.analyses.base import create_analysis
    from sedna_like.analyses.rows import reading_for
    from sedna_like.metrics.statistics import marked, without_class_values
    from sedna_like.simulation.files import load_parts

    check_one_given(estimator, settings.analysis)
    check_formats(json=json, csv=csv, is_analysis=estimator is None)
    named = None if estimator else create_analysis(settings.analysis, parse_pairs(param, "--param"))
    training, validation = load_parts(
        train_data,
        valid_data,
        reading=reading_for(named, reading),
        partition=partition,
        workers=workers,
        seed=settings.seed,
        wants_label=named is None,
    )
    job = aggregator_from(settings, strategy_param, param)
    keywords = {k: v for k, v in vars(job).items() if k not in _Settings.__annotations__}
    last = simulate(
        estimator,
        training,
        validation,
        processes=processes,
        backend=backend,
        output=output,
        state_dir=state_dir,
        workers=len(training) if workers is None else workers,
        worker_settings=None if min_count is None else {"min_count": min_count},
        baselines=baselines,
        **keywords,
    )
    if named:
        print_result(last, json=json, csv=csv)
        return
    if json:
        print_json({name: getattr(last, name) for name in _JSON_FIELDS})
        return
    stages = {
        "Training": (last.train_metrics, last.train_means_of_sites),
        "Evaluation": (last.eval_metrics, last.eval_means_of_sites),
    }
    print_table(
        (f"Round {last.round}", "Value"),
        (
            (marked(f"{stage} {printable(name)}", name in means), f"{value:.4g}")
            for stage, (metrics, means) in stages.items()
            for name, value in without_class_values(metrics).items()
        ),
    )
    if last.baselines:
        print_table(
            ("Site", "Metric", *map(str.capitalize, last.baselines)),
            (
                (site, printable(name), *(_cell(by, site, name) for by in last.baselines.values()))
                for site, metrics in last.baselines["federated"].items()
                for name in without_class_values(metrics)
            ),
        )


def _cell(by_site: dict[str, dict[str, float]], site: str, name: str) -> str:
    return f"{by_site[site][name]:.4g}" if name in by_site.get(site, {}) else ""

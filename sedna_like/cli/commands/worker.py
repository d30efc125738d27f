"""The command `worker`, which trains on one site's data."""

import logging
from typing import Annotated

from sedna_like.cli.flags import Flags, Pairs, check_one_given, parse_pairs
from sedna_like.errors import InputError, SednaLikeError
from sedna_like.settings.backend import BackendSettings
from sedna_like.settings.checks import with_absolute_paths
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import SitePolicy
from sedna_like.settings.reading import ReadingSettings

logger = logging.getLogger(__name__)


def worker(
    *,
    settings: Annotated[WorkerSettings, Flags],
    estimator: str | None = None,
    analysis: str | None = None,
    train_data: str | None = None,
    valid_data: str | None = None,
    param: Pairs = (),
    dry_run: bool = False,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    backend_settings: Annotated[BackendSettings, Flags] = BackendSettings(),  # noqa: B008
) -> None:
    """Train or evaluate on this site's data, as one worker of a job.

    Args:
        estimator: The estimator, as file.py:Name or package.module:Name.
        analysis: In the estimator's place, the only analysis that this site answers: describe,
            regression, cox, kaplan_meier, trees, or file.py:Name.
        train_data: A table, an .npz file, a folder of images, or an index file that lists images
            and their labels. Give a path or an s3:// URL.
        valid_data: Data on which to evaluate each round's global model. With this alone, the site
            only evaluates, and never trains.
        param: A hyperparameter for the estimator's train(), or a setting of --analysis, which must
            be the aggregator's. May be repeated.
        dry_run: Print everything that this site would send to the aggregator, without connecting.
    """
    from sedna_like.analyses.base import create_analysis
    from sedna_like.analyses.rows import reading_for
    from sedna_like.data.readers.loading import read
    from sedna_like.federated.edge.analysis import dry_run_table
    from sedna_like.federated.edge.outbound_table import dry_run_lines, outbound_table
    from sedna_like.federated.edge.site_data import SiteData
    from sedna_like.federated.worker import EdgeWorker

    hyperparameters = parse_pairs(param, "--param")
    check_one_given(estimator, analysis)
    named = None if analysis is None else create_analysis(analysis, hyperparameters)
    reading = reading_for(named, reading)
    if train_data is None and not valid_data:
        raise InputError("Give --train-data, or --valid-data alone for a site that only evaluates.")
    try:
        training = None if train_data is None else read(train_data, reading)
        trained_on = None if training is None else [training]
        validation = read(valid_data, reading, training=trained_on) if valid_data else None
        if not named and any(
            data is not None and data.columns and data.y is None for data in (training, validation)
        ):
            logger.warning("No --label was given, so every column is an input.")
        if dry_run and named:
            print(*dry_run_lines(dry_run_table(named, settings, training, validation)), sep="\n")
            return
        if dry_run:
            policy = SitePolicy(settings)
            data = SiteData(policy, training, validation)
            evaluates = validation is not None and policy.allows_evaluation
            print(*dry_run_lines(outbound_table(policy, data, evaluates=evaluates)), sep="\n")
            return
        keywords = with_absolute_paths(settings) | with_absolute_paths(backend_settings)
        site = EdgeWorker(named or estimator, **keywords)
        site.run(training, validation, **({} if named else hyperparameters))
    except SednaLikeError as error:
        # On Kubernetes the outcome becomes the job's status, which is read outside the site.
        error.outcome = SitePolicy(settings).text_of(error)
        raise

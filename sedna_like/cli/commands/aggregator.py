"""The command `aggregator`, which runs the cloud side of a job."""

import gc
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from sedna_like.cli.flags import Flags, Pairs, parse_pairs
from sedna_like.cli.output import print_result
from sedna_like.errors import InputError
from sedna_like.settings.peers import AggregatorSettings

if TYPE_CHECKING:
    from sedna_like.federated.aggregator import Aggregator


def aggregator(
    *,
    settings: Annotated[AggregatorSettings, Flags],
    strategy_param: Pairs = (),
    param: Pairs = (),
) -> int:
    """Run a job's aggregator, the server that combines the workers' updates in each round.

    If it is restarted, it resumes from the last stored round. An analysis prints its table at the
    end, which `history` prints again, also as JSON or CSV.

    Args:
        strategy_param: A parameter of the aggregation strategy. May be repeated.
        param: A hyperparameter for every worker's train(), or a setting of --analysis. May be
            repeated.
    """
    from sedna_like.weights.packing import use_one_heap

    use_one_heap()
    # Each connection holds hundreds of objects, which the collector would keep walking.
    gc.set_threshold(100_000)
    last = aggregator_from(settings, strategy_param, param).run()
    if settings.analysis is not None:
        print_result(last)
    return last.round


def aggregator_from(
    settings: AggregatorSettings, strategy_param: Pairs, param: Pairs = ()
) -> "Aggregator":
    from sedna_like.federated.aggregator import Aggregator
    from sedna_like.strategies.registry import create_strategy

    if param and settings.hyperparameters:
        raise InputError("Give --param or --hyperparameters, but not both.")
    if strategy_param and settings.analysis is not None:
        raise InputError("An analysis has no strategy. Give its settings with --param.")
    keywords = parse_pairs(strategy_param, "--strategy-param")
    return replace(
        Aggregator(**vars(settings)),
        strategy=settings.strategy
        if settings.analysis is not None
        else create_strategy(settings.strategy, keywords),
        hyperparameters=settings.hyperparameters or parse_pairs(param, "--param"),
    )

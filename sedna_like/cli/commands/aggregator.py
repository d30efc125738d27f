"""The command `aggregator`, which runs the cloud side of a job."""

import gc
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from sedna_like.cli.flags import Flags, Pairs, parse_pairs
from sedna_like.errors import InputError
from sedna_like.settings.peers import AggregatorSettings

if TYPE_CHECKING:
    from sedna_like.federated.aggregator import Aggregator


def aggregator(
    *, settings: Annotated[AggregatorSettings, Flags], strategy_param: Pairs = (), param: Pairs = ()
) -> int:
    """Run a job's aggregator, the server that combines the workers' updates in each round.

    If it is restarted, it resumes from the last stored round.

    Args:
        strategy_param: A parameter of the aggregation strategy. May be repeated.
        param: A hyperparameter for every worker's train(). May be repeated.
    """
    from sedna_like.weights.packing import use_one_heap

    use_one_heap()
    # Each connection holds hundreds of objects, which the collector would keep walking.
    gc.set_threshold(100_000)
    return aggregator_from(settings, strategy_param, param).run().round


def aggregator_from(
    settings: AggregatorSettings, strategy_param: Pairs, param: Pairs = ()
) -> "Aggregator":
    from sedna_like.federated.aggregator import Aggregator
    from sedna_like.strategies.registry import create_strategy

    if param and settings.hyperparameters:
        raise InputError("Give --param or --hyperparameters, but not both.")
    return replace(
        Aggregator(**vars(settings)),
        strategy=create_strategy(
            settings.strategy, parse_pairs(strategy_param, "--strategy-param")
        ),
        hyperparameters=settings.hyperparameters or parse_pairs(param, "--param"),
    )

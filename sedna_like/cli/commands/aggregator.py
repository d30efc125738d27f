"""The cloud side of a job."""

from dataclasses import replace
from typing import Annotated

from sedna_like.cli.flags import Flags, Pairs, parse_pairs
from sedna_like.settings import AggregatorSettings


def aggregator(
    *, settings: Annotated[AggregatorSettings, Flags], strategy_param: Pairs = ()
) -> None:
    """Run the cloud side of a job. Started again, it goes on from the last stored round.

    Args:
        strategy_param: A parameter of the strategy. May be repeated.
    """
    from sedna_like.federated.aggregator import Aggregator
    from sedna_like.strategies.catalogue import create_strategy

    strategy = create_strategy(settings.strategy, parse_pairs(strategy_param, "--strategy-param"))
    replace(Aggregator(**vars(settings)), strategy=strategy).run()

"""Strategies by name."""

import dataclasses
from collections.abc import Mapping

from sedna_like.errors import InputError
from sedna_like.strategies.fedavg import FedAvg
from sedna_like.strategies.strategy import Strategy

_BY_NAME = {"fedavg": FedAvg}


def create_strategy(name: str, parameters: Mapping[str, object]) -> Strategy:
    kind = _BY_NAME.get(name.lower())
    if kind is None:
        raise InputError(f"There is no strategy {name!r}. Choose from: {', '.join(_BY_NAME)}.")
    valid = [field.name for field in dataclasses.fields(kind)]
    if unknown := sorted(parameters.keys() - set(valid)):
        raise InputError(
            f"Strategy {name} has no parameter {unknown[0]!r}. "
            f"It takes: {', '.join(valid) or 'none'}."
        )
    return kind(**parameters)

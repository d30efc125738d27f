"""The variables of a Keras 3 model, by what they are for."""

from collections.abc import Iterable
from typing import Any

from sedna_like.weights.layout import Array, Role, is_float


def assign(variables: Iterable[Any], values: Iterable[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def optimizer_variables(model: Any) -> list[Any]:
    """Return the slots, iterations, learning rate and loss scale, building them if need be."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return []
    if not optimizer.built:
        with model.distribute_strategy.scope():
            optimizer.build(model.trainable_variables)
    return list(optimizer.variables)


def seed_variables(model: Any) -> list[Any]:
    """Return the states of random layers, which Keras leaves out of its weights and files."""
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]


def roles_of(model: Any) -> list[str]:
    """Give the role of each of `model.weights`."""
    # A frozen BatchNormalization stops updating its statistics too, so whole layers are frozen.
    frozen = {
        id(variable)
        for layer in model._flatten_layers()
        if not layer.trainable
        for variable in layer._trainable_variables + layer._non_trainable_variables
        if not variable.trainable
    }
    return [Role.FROZEN if id(v) in frozen else _changing_role(v) for v in model.weights]


def _changing_role(variable: Any) -> Role:
    if not is_float(variable.dtype):
        return Role.INTEGER
    return Role.TRAINABLE if variable.trainable else Role.STATISTIC

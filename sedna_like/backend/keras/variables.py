"""The variables of a Keras 3 model, by what they are for."""

import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from sedna_like.weights.layout import Array, Role, is_float

_ABSENT = object()
_building = threading.RLock()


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


def overrides(model: Any, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


def optimizers_of(model: Any) -> list[Any]:
    """Return the compiled optimiser, and then any that a custom step may use, as a GAN's does."""
    found = [getattr(model, "optimizer", None)]
    if overrides(model, "train_step"):
        for value in (value for layer in model._flatten_layers() for value in vars(layer).values()):
            group = list(value.values()) if isinstance(value, dict) else value
            found += group if isinstance(group, list | tuple) else [group]
    return list({id(each): each for each in found if isinstance(each, keras.Optimizer)}.values())


def seed_variables(model: Any) -> list[Any]:
    """Return the states of random layers, which Keras leaves out of its weights and files."""
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]


def stateful_layers(model: Any) -> list[Any]:
    """Return the recurrent layers that carry their state from one batch to the next."""
    layers = model._flatten_layers()
    return [each for each in layers if isinstance(each, keras.layers.RNN) and each.stateful]


def normalizations(model: Any) -> list[Any]:
    """Return the layers that compute with constant copies of their weights."""
    layers = model._flatten_layers()
    return [
        each for each in layers if isinstance(each, keras.layers.Normalization) and each.weights
    ]


def is_adapted_lookup(layer: Any) -> bool:
    """Say whether this is a lookup table with a vocabulary that its constructor was not given."""
    is_lookup = isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup)
    return (
        is_lookup
        and layer.input_vocabulary is None
        and bool(layer.get_vocabulary(include_special_tokens=False))
    )


def refresh_constants(model: Any) -> None:
    """Keras's `set_weights` leaves those copies stale, in the layer and in every trace."""
    for layer in normalizations(model):
        copies = np.ravel([layer.mean, layer.variance])
        weights = np.ravel([layer.adapt_mean.numpy(), layer.adapt_variance.numpy()])
        if not np.array_equal(copies, weights.astype(copies.dtype)):
            layer.finalize_state()
            forget_traces(model)


def forget_traces(model: Any) -> None:
    vars(model).update(train_function=None, test_function=None, predict_function=None)


@contextmanager
def replaced(owners: Sequence[Any], attribute: str, value: Any) -> Iterator[None]:
    """Replace an attribute or a method for a moment, where Keras offers no way to change it."""
    before = [(vars(owner), vars(owner).get(attribute, _ABSENT)) for owner in owners]
    try:
        for attributes, _ in before:
            attributes[attribute] = value
        yield
    finally:
        for attributes, earlier in before:
            attributes[attribute] = earlier
            if earlier is _ABSENT:
                del attributes[attribute]


def frozen_ids(model: Any) -> set[int]:
    # A frozen BatchNormalization stops updating its statistics too, so whole layers are frozen.
    return {
        id(variable)
        for layer in model._flatten_layers()
        for variable in layer._trainable_variables
        + ([] if layer.trainable else layer._non_trainable_variables)
        if not variable.trainable
    }


def roles_of(model: Any, frozen: set[int]) -> list[str]:
    """Give the role of each of `model.weights`."""
    return [Role.FROZEN if id(v) in frozen else _changing_role(v) for v in model.weights]


def _changing_role(variable: Any) -> Role:
    if not is_float(str(variable.dtype)):
        return Role.INTEGER
    return Role.TRAINABLE if variable.trainable else Role.STATISTIC


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's `random`, from which Keras's initialisers draw, and restore it afterwards."""
    # The whole process shares that generator, so threads take turns to build.
    with _building:
        before = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(before)

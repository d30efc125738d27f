"""Create a Keras 3 model's variables, and find its weights, optimiser state and seeds."""

import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.keras.batches import KerasRows, as_tensor, first_batch
from sedna_like.weights.layout import Array, Role, is_float

_ABSENT = object()
_building = threading.RLock()
_step_traced: WeakSet[Any] = WeakSet()
_dtypes_seen: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def assign(variables: Iterable[Any], values: Iterable[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def optimizer_variables(model: Any) -> list[Any]:
    """Return the variables of the model's optimiser, building it if necessary."""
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
    """Return the model's compiled optimiser, and then any others that it holds, as a GAN does."""
    found = [getattr(model, "optimizer", None)]
    if overrides(model, "train_step"):
        for value in (value for layer in model._flatten_layers() for value in vars(layer).values()):
            group = list(value.values()) if isinstance(value, dict) else value
            found += group if isinstance(group, list | tuple) else [group]
    return list({id(each): each for each in found if isinstance(each, keras.Optimizer)}.values())


def seed_variables(model: Any) -> list[Any]:
    """Return the variables that hold the seed state of a Keras model's layers, such as Dropout.

    Keras leaves these variables out of `model.weights` and out of saved files.
    """
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]


def stateful_layers(model: Any) -> list[Any]:
    """Return the recurrent layers that carry their state from one batch to the next."""
    layers = model._flatten_layers()
    return [each for each in layers if isinstance(each, keras.layers.RNN) and each.stateful]


def normalizations(model: Any) -> list[Any]:
    """Return a Keras model's `Normalization` layers that hold their mean and variance as weights.

    Such a layer also caches those weights as constants, which go stale when the weights are set.
    """
    layers = model._flatten_layers()
    return [
        each for each in layers if isinstance(each, keras.layers.Normalization) and each.weights
    ]


def is_adapted_lookup(layer: Any) -> bool:
    """Return whether this is a lookup layer that has got its vocabulary from `adapt`."""
    is_lookup = isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup)
    return (
        is_lookup
        and layer.input_vocabulary is None
        and bool(layer.get_vocabulary(include_special_tokens=False))
    )


def refresh_constants(model: Any) -> None:
    """Update the constants that `Normalization` layers cache, which `set_weights` leaves stale."""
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
    """Temporarily set `attribute` to `value` on each object in `owners`, for a `with` block.

    The objects' `__dict__`s are written directly, so that Keras does not track the new value.
    """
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
    """Return each weight's role in aggregation, for a Keras model.

    A weight whose Python `id()` is in the set `frozen` is "frozen". Any other is "integer" if it is
    not a float, "trainable" if gradients update it, and otherwise "statistic", such as a
    BatchNormalization layer's moving mean.
    """
    return [Role.FROZEN if id(v) in frozen else _changing_role(v) for v in model.weights]


def _changing_role(variable: Any) -> Role:
    if not is_float(str(variable.dtype)):
        return Role.INTEGER
    return Role.TRAINABLE if variable.trainable else Role.STATISTIC


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's `random` for a `with` block, so that Keras's initial weights are repeatable.

    The generator's previous state is restored after the block.
    """
    # The whole process shares that generator, so threads take turns to build.
    with _building:
        before = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(before)


def is_ready(model: Any) -> bool:
    """Return whether a Keras model is fully built, so that training will create no more weights.

    A model with a custom `train_step` counts as built only once that step has been traced, since
    the step may create variables of its own.
    """
    return bool(model.built) and (model in _step_traced or not overrides(model, "train_step"))


def build_for(model: Any, data: Any) -> None:
    """Create the weights of a model that has none yet, by running it on a row of ones.

    The row has the shapes of those in `data`. A real one could leave a trace in the weights.
    A custom `train_step` is traced too, which creates the slots of its own optimisers.
    """
    if is_ready(model) or (batch := first_batch(KerasRows.of(data))) is None:
        return
    batch = tf.nest.map_structure(as_tensor, batch)
    with model.distribute_strategy.scope():
        if not model.built and overrides(model, "call"):
            inputs, *_ = keras.utils.unpack_x_y_sample_weight(batch)
            build_on(model, tf.nest.map_structure(_ones_like, inputs))
        if overrides(model, "train_step") and model.compiled:
            _trace_train_step(model, batch)


def _ones_like(part: Any) -> Any:
    # Text stays as it is, since a model may parse it, as it does an encoded image.
    return tf.ones_like(part) if isinstance(part, tf.Tensor) and part.dtype != tf.string else part


def build_on(model: Any, inputs: Any) -> None:
    model(inputs)
    _dtypes_seen[model] = [
        keras.backend.standardize_dtype(x.dtype) for x in keras.tree.flatten(inputs)
    ]


def build_on_arrays(model: Any, inputs: Any) -> None:
    """Create the model's weights from the first row of NumPy inputs, and record their dtypes."""
    parts = keras.tree.flatten(inputs)
    if overrides(model, "call") and all(isinstance(x, np.ndarray) and x.ndim for x in parts):
        with model.distribute_strategy.scope():
            build_on(model, keras.tree.map_structure(lambda x: as_tensor(x[:1]), inputs))


def input_record(model: Any) -> dict[str, Any] | None:
    """Return the shapes and dtypes of the inputs that the model was built for, or None."""
    shapes = (model.get_build_config() or {}).get("input_shape")
    return {"input_shape": shapes, "dtypes": _dtypes_seen.get(model, [])} if shapes else None


def build_as_recorded(model: Any, record: dict[str, Any] | None) -> None:
    """Create the model's weights for the input shapes and dtypes that `input_record` returned."""
    if record is None:
        # A model with a step but no call(), such as a GAN, is built once its parts are.
        parts = model._flatten_layers(include_self=False)
        model.built = bool(model.weights) and all(part.built for part in parts)
        return
    dtypes = iter(record.get("dtypes", []))
    inputs = keras.tree.map_shape_structure(
        lambda shape: keras.KerasTensor((None, *shape[1:]), next(dtypes, keras.config.floatx())),
        record["input_shape"],
    )
    with model.distribute_strategy.scope():
        build_on(model, inputs)


def _trace_train_step(model: Any, batch: Any) -> None:
    """Trace a custom `train_step` without running it, to build layers that only it calls."""
    parts = [*model._flatten_layers(), *optimizers_of(model)[1:]]
    if not all(part.built for part in parts):
        # A step that cannot be traced runs eagerly, or else says why when it is trained.
        with suppress(Exception):
            step = tf.function(model.distribute_strategy.run, autograph=False)
            step.get_concrete_function(model.train_step, (batch,))
        model.built = model.built or bool(model.weights)
    _step_traced.add(model)

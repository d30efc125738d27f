"""Make the variables of a model that has none until it has seen data."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.keras.batches import KerasRows, as_tensor, first_batch
from sedna_like.backend.keras.variables import optimizers_of, overrides

_rehearsed: WeakSet[Any] = WeakSet()
_dtypes_seen: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def is_ready(model: Any) -> bool:
    return bool(model.built) and (model in _rehearsed or not overrides(model, "train_step"))


def build_for(model: Any, data: Any) -> None:
    """Make the weights, and the slots of any optimisers that a custom step has of its own."""
    if is_ready(model) or (batch := first_batch(KerasRows.of(data))) is None:
        return
    batch = tf.nest.map_structure(as_tensor, batch)
    with model.distribute_strategy.scope():
        if not model.built and overrides(model, "call"):
            build_on(model, keras.utils.unpack_x_y_sample_weight(batch)[0])
        if overrides(model, "train_step") and model.compiled:
            _rehearse(model, batch)


def build_on(model: Any, inputs: Any) -> None:
    model(inputs)
    _dtypes_seen[model] = [
        keras.backend.standardize_dtype(x.dtype) for x in keras.tree.flatten(inputs)
    ]


def build_on_arrays(model: Any, inputs: Any) -> None:
    """Build it as its first prediction would, which would leave no record of the dtypes."""
    parts = keras.tree.flatten(inputs)
    if overrides(model, "call") and all(isinstance(x, np.ndarray) and x.ndim for x in parts):
        with model.distribute_strategy.scope():
            build_on(model, keras.tree.map_structure(lambda x: as_tensor(x[:1]), inputs))


def input_record(model: Any) -> dict[str, Any] | None:
    """Describe, as JSON, what the model has been built on."""
    shapes = (model.get_build_config() or {}).get("input_shape")
    return {"input_shape": shapes, "dtypes": _dtypes_seen.get(model, [])} if shapes else None


def build_as_recorded(model: Any, record: dict[str, Any] | None) -> None:
    """Make the weights for what `input_record` gave."""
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


def _rehearse(model: Any, batch: Any) -> None:
    """Trace the step without running it. A GAN's parts are reached only by its step."""
    parts = [*model._flatten_layers(), *optimizers_of(model)[1:]]
    if not all(part.built for part in parts):
        # A step that cannot be traced runs eagerly, or else says why when it is trained.
        with suppress(Exception):
            step = tf.function(model.distribute_strategy.run, autograph=False)
            step.get_concrete_function(model.train_step, (batch,))
        model.built = model.built or bool(model.weights)
    _rehearsed.add(model)

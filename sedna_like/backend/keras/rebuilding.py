"""Rebuild an optimiser from its config, and check that rebuilt objects match their originals.

The checks are needed because Keras silently uses a constructor's defaults for whatever a subclass's
`get_config` leaves out.
"""

import inspect
import sys
from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.errors import InputError

_DIFFER_BETWEEN_BUILDS = ("name", "build_config", "shared_object_id")
_MAX_DEPTH = 8


def clone_optimizer(optimizer: Any, changes: Mapping[str, Any] | None, iterations: Any) -> Any:
    """Clone a Keras optimiser, with the config overrides `changes` and step count `iterations`."""
    changes = dict(changes or {})
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        scaling = {
            name: changes.pop(name, getattr(optimizer, name))
            for name in ("initial_scale", "dynamic_growth_steps")
        }
        if "inner_optimizer" in changes:
            changes = changes["inner_optimizer"]["config"]
        inner = clone_optimizer(optimizer.inner_optimizer, changes, iterations)
        return _rebuilt_scaler(optimizer, inner, scaling)
    clone = _rebuilt(optimizer, type(optimizer), changes)
    if iterations is not None:
        # `iterations` itself is computed when gradients are accumulated.
        steps = int(keras.ops.convert_to_numpy(iterations))
        clone._iterations.assign(steps * (clone.gradient_accumulation_steps or 1))
    if isinstance(iterations, keras.Variable | tf.Variable):
        _count_steps_in(iterations, clone)
    return clone


def copy_decay_exclusions(original: Any, model: Any, clone: Any) -> None:
    """Make a cloned model's optimiser exempt the same weights from weight decay as the original.

    `original` is the optimiser of `model`, and `clone` is the compiled clone of `model`.
    """
    ours, theirs = (getattr(each, "inner_optimizer", each) for each in (original, clone.optimizer))
    if hasattr(ours, "_exclude_from_weight_decay"):
        pairs = zip(model.weights, clone.weights, strict=False)
        theirs.exclude_from_weight_decay(
            [
                copy
                for weight, copy in pairs
                if ours._var_key(weight) in ours._exclude_from_weight_decay
            ]
        )
        theirs._exclude_from_weight_decay_pattern = ours._exclude_from_weight_decay_pattern


def _count_steps_in(counter: Any, optimizer: Any) -> None:
    """Patch a Keras optimiser to add one to the variable `counter` at each weight update.

    `counter` cannot simply replace the optimiser's own iteration variable. That variable has a
    fixed dtype, and with gradient accumulation it counts batches, not weight updates.
    """
    apply = optimizer.apply

    def apply_and_count(*arguments: Any, **options: Any) -> None:
        before = tf.convert_to_tensor(optimizer.iterations)
        apply(*arguments, **options)
        counter.assign_add(tf.cast(optimizer.iterations - before, counter.dtype))

    vars(optimizer)["apply"] = apply_and_count


def _rebuilt_scaler(scaler: Any, inner: Any, changes: Mapping[str, Any]) -> Any:
    config = scaler.get_config() | dict(changes) | {"inner_optimizer": inner}
    try:
        clone = type(scaler)(**config)
    except (TypeError, ValueError) as error:
        raise _rebuild_error(type(scaler), error) from error
    return _checked(scaler, clone, changes)


def _rebuilt(optimizer: Any, kind: Any, changes: Mapping[str, Any]) -> Any:
    bases = (each for each in kind.__bases__ if issubclass(each, keras.Optimizer))
    base = next(bases, keras.Optimizer)
    made_at_run_time = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind
    may_be_wrapper = made_at_run_time and base is not keras.Optimizer
    # Horovod and BytePS derive a class from the user's, and give it the same name.
    if may_be_wrapper and (
        kind.__name__ == base.__name__ or "distributed" in kind.__name__.lower()
    ):
        return _rebuilt(optimizer, base, changes)
    config = kind.get_config(optimizer)
    if not isinstance(optimizer._learning_rate, keras.Variable):
        # A schedule keeps no state, and the user's own would need custom_objects.
        config["learning_rate"] = optimizer._learning_rate
    try:
        clone = kind.from_config(config | dict(changes))
    except (TypeError, ValueError) as error:
        if may_be_wrapper:
            return _rebuilt(optimizer, base, changes)
        raise _rebuild_error(kind, error) from error
    return _checked(optimizer, clone, changes)


def _checked(original: Any, clone: Any, changes: Mapping[str, Any]) -> Any:
    if problem := lost_setting(original, clone, changes):
        raise _rebuild_error(type(clone), problem)
    return clone


def _rebuild_error(kind: type, problem: object) -> InputError:
    return InputError(
        f"The optimiser {kind.__name__} cannot be rebuilt: {problem}. "
        "Check optimizer_config, and the optimiser's get_config()."
    )


def layers_of(model: Any) -> list[Any]:
    """Return a Keras model and all its nested layers except inputs, parents before children."""
    layers = model._flatten_layers()
    return [layer for layer in layers if not isinstance(layer, keras.layers.InputLayer)]


def is_custom(layer: Any) -> bool:
    return not type(layer).__module__.startswith("keras.")


def difference(original: Any, clone: Any) -> str | None:
    """Describe how a cloned model differs from its original, or return None if it does not."""
    ours, theirs = layers_of(original), layers_of(clone)
    if [type(layer) for layer in ours] != [type(layer) for layer in theirs]:
        return "it has other layers"
    for first, second in zip(ours, theirs, strict=True):
        expected = _settings(first)
        # Go by the clone's attributes, since the original may have gained more while in use.
        for name, value in _settings(second).items():
            if name in expected and _plain(value) != _plain(expected[name]):
                return f"{type(first).__name__}'s {name} is {value!r}, not {expected[name]!r}"
    if original.built and [w.shape for w in original.weights] != [w.shape for w in clone.weights]:
        return "its weights have other shapes"
    if {id(weight) for weight in original.weights} & {id(weight) for weight in clone.weights}:
        return "it shares weights with the original"
    return None


def lost_setting(original: Any, clone: Any, changed: Collection[str] = ()) -> str | None:
    """Describe a constructor argument that a cloned optimiser or metric has lost, if any."""
    if not is_custom(clone):
        return None
    ours, theirs = vars(original), vars(clone)
    for argument in inspect.signature(type(clone).__init__).parameters.keys() - {*changed}:
        for name in {argument, f"_{argument}"} & ours.keys() & theirs.keys():
            if _plain(theirs[name]) != _plain(ours[name]) and argument != "inner_optimizer":
                return f"its {argument} would be {theirs[name]!r}, not {ours[name]!r}"
    return None


def _settings(layer: Any) -> dict[str, Any]:
    if is_custom(layer) or isinstance(layer, keras.layers.Lambda):
        return {name: value for name, value in vars(layer).items() if name not in _kept_by_keras()}
    if isinstance(layer, keras.Model):
        return {}
    return {k: value for k, value in layer.get_config().items() if k not in _DIFFER_BETWEEN_BUILDS}


@cache
def _kept_by_keras() -> frozenset[str]:
    inputs = keras.Input((1,))
    samples = (
        keras.Model(),
        keras.Model(inputs, keras.layers.Identity()(inputs)),
        keras.Sequential(),
    )
    return frozenset({"_already_warned", "_tracked"}).union(*map(vars, samples))


def _plain(value: Any, depth: int = 0) -> Any:
    """Convert a layer's or optimiser's setting to plain data that can be compared with `==`.

    Two objects that were built from the same arguments give equal results.
    """
    inner = partial(_plain, depth=depth + 1)
    if isinstance(value, np.ndarray | np.generic | float):
        return np.asarray(value).tobytes()
    if value is None or isinstance(value, int | str | bytes | type):
        return value
    if depth > _MAX_DEPTH or isinstance(value, keras.Layer | keras.Variable | keras.Metric):
        return type(value)
    if isinstance(value, Mapping):
        return {k: inner(item) for k, item in value.items() if k not in _DIFFER_BETWEEN_BUILDS}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if inspect.isfunction(value):
        captured = inspect.getclosurevars(value).nonlocals
        return value.__code__, inner(value.__defaults__), inner(captured)
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, keras.random.SeedGenerator | keras.InputSpec):
        return type(value)
    if hasattr(value, "get_config"):
        return type(value), inner(value.get_config())
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return type(value), inner(public)

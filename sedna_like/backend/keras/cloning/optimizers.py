"""Make an optimiser with the settings of another, and none of its state."""

import sys
from collections.abc import Mapping
from typing import Any

import keras

from sedna_like.errors import InputError


def clone_optimizer(optimizer: Any, changes: Mapping[str, Any] | None, iterations: Any) -> Any:
    changes = dict(changes or {})
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        scaling = {
            name: changes.pop(name, getattr(optimizer, name))
            for name in ("initial_scale", "dynamic_growth_steps")
        }
        if "inner_optimizer" in changes:
            changes = changes["inner_optimizer"]["config"]
        inner = clone_optimizer(optimizer.inner_optimizer, changes, iterations)
        return keras.optimizers.LossScaleOptimizer(inner, name=optimizer.name, **scaling)
    clone = _rebuilt(optimizer, type(optimizer), changes)
    if iterations is not None:
        # `iterations` itself is computed when gradients are accumulated.
        steps = int(keras.ops.convert_to_numpy(iterations))
        clone._iterations.assign(steps * (clone.gradient_accumulation_steps or 1))
    return clone


def copy_decay_exclusions(original: Any, model: Any, clone: Any) -> None:
    """What `exclude_from_weight_decay` was told is in no config."""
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
        return kind.from_config(config | dict(changes))
    except (TypeError, ValueError) as error:
        if may_be_wrapper:
            return _rebuilt(optimizer, base, changes)
        raise InputError(
            f"The optimiser {kind.__name__} cannot be rebuilt: {error}. "
            "Check optimizer_config, and the optimiser's get_config()."
        ) from error

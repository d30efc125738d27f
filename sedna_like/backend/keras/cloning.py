"""Clone a Keras 3 model with fresh weights, or reset in place a model that cannot be cloned."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from sedna_like.backend.keras.rebuilding import (
    clone_optimizer,
    copy_decay_exclusions,
    difference,
    is_custom,
    layers_of,
    lost_setting,
)
from sedna_like.backend.keras.variables import (
    assign,
    is_adapted_lookup,
    normalizations,
    refresh_constants,
    replaced,
)
from sedna_like.errors import InputError, SetupError, cause_of
from sedna_like.weights.layout import Array

_KEPT_AS = "_state_before_reset"
_SET_BY_COMPILE = (
    "_compile_config",
    "_compile_loss",
    "_compile_metrics",
    "_compiled_trainable_state",
    "_jit_compile",
    "_loss_tracker",
    "_run_eagerly",
    "compiled",
    "loss",
    "optimizer",
    "predict_function",
    "steps_per_execution",
    "test_function",
    "train_function",
)


class _CloneMismatchError(InputError):
    """A model or a layer could not be rebuilt, or its clone differs from the original."""

    def __init__(self, layer: Any, problem: str) -> None:
        super().__init__(
            f"{type(layer).__name__} cannot be cloned: {problem.strip().rstrip('.')}. Give it a "
            "get_config() that returns its constructor's arguments, and pass what they refer to "
            "as custom_objects. Or pass in_place_reset=True to reset the model itself."
        )


def clone_and_build_model(
    model: Any,
    input_tensors: Any = None,
    custom_objects: Mapping[str, Any] | None = None,
    compile_clone: bool = True,
    in_place_reset: bool = False,
    optimizer_iterations: Any = None,
    optimizer_config: Mapping[str, Any] | None = None,
) -> Any:
    """Return a clone of a Keras 3 model, sharing no variable with the original.

    The clone has newly initialised weights, its own metrics, and a new optimiser with the same
    settings. State that preprocessing layers learnt through `adapt`, such as a vocabulary, is
    copied.

    Args:
        model: A Sequential, Functional or subclassed model.
        input_tensors: `keras.Input` tensors to build the clone on. By default, new ones.
        custom_objects: The user's classes and functions, by their names in Keras configs.
        compile_clone: Compile the clone with the same settings as `model`, which must be compiled.
        in_place_reset: If a subclass cannot be rebuilt faithfully, reset `model` and return it
            instead of raising. `in_place_subclassed_model_state_restoration` undoes that.
        optimizer_iterations: The step count at which the clone's optimiser starts. If it is a
            variable, each of the clone's steps adds one to it.
        optimizer_config: Settings of the optimiser that are to differ from the original's.
    """
    if not isinstance(model, keras.Model):
        raise SetupError(f"Cannot clone a {type(model).__name__}. Give a Keras 3 model.")
    if compile_clone and not model.compiled:
        raise SetupError(
            f"The clone of {model.name!r} cannot be compiled, since the model is not. "
            "Compile the model first, or pass compile_clone=False."
        )
    if not isinstance(model, keras.Function):
        input_tensors = _as_called_with(model, input_tensors)
    known = {type(layer).__name__: type(layer) for layer in layers_of(model) if is_custom(layer)}
    with keras.saving.custom_object_scope(known | dict(custom_objects or {})):
        original = getattr(model, "optimizer", None)
        # This comes before any reset in place, so that an error here leaves the model unchanged.
        arguments = _compile_arguments(model) if compile_clone else {}
        if compile_clone and original is not None:
            arguments["optimizer"] = clone_optimizer(
                original, optimizer_config, optimizer_iterations
            )
        models = [layer for layer in layers_of(model) if isinstance(layer, keras.Model)]
        try:
            # Keras would compile the clone, with an optimiser that may not survive its config.
            with replaced(models, "compiled", False):
                clone = _clone(model, input_tensors)
        except _CloneMismatchError:
            if not in_place_reset:
                raise
            clone = reset_in_place(model, input_tensors)
        if compile_clone:
            _compile(clone, arguments)
            copy_decay_exclusions(original, model, clone)
    return clone


def _clone(model: Any, input_tensors: Any) -> Any:
    # Nested models use this one table of clones, so that a layer which they share stays shared.
    clones: dict[int, Any] = {}

    def clone_part(part: Any, inputs: Any = None) -> Any:
        if id(part) not in clones:
            clone = None
            if isinstance(part, keras.Sequential | keras.Function):
                clone = keras.models.clone_model(part, _like_inputs(part, inputs), clone_part)
            # Keras turns a subclass of these into the plain class, which would lose its methods.
            if type(clone) is not type(part):
                clone = _rebuilt(part, clone_part)
                if isinstance(part, keras.Layer):
                    _copy_vocabularies(part, clone)
            clones[id(part)] = clone
        return clones[id(part)]

    clone = clone_part(model, input_tensors)
    try:
        if not clone.built and input_tensors is not None:
            clone(input_tensors)
        elif not clone.built and model.built:
            clone.build_from_config(model.get_build_config())
    except Exception as error:
        raise _CloneMismatchError(model, cause_of(error)) from error
    # In order from the top, because a layer passes its flag on to those inside it.
    for original, copy in zip(layers_of(model), layers_of(clone), strict=False):
        copy.trainable = original.trainable
        if isinstance(copy, keras.Model) and copy.dtype_policy != original.dtype_policy:
            copy.dtype_policy = original.dtype_policy
    if problem := difference(model, clone):
        raise _CloneMismatchError(model, f"rebuilt from its config, {problem}")
    for original, copy in zip(model.weights, clone.weights, strict=False):
        copy.trainable = original.trainable
    for original, copy in zip(normalizations(model), normalizations(clone), strict=False):
        assign(copy.weights, original.get_weights())
    refresh_constants(clone)
    return clone


def _as_called_with(model: Any, tensors: Any) -> Any:
    """Return the input `tensors` in the form that a Keras model's `call` expects.

    A list of one tensor becomes that tensor, as in Keras, unless the model was built for a list.
    """
    shape = (model.get_build_config() or {}).get("input_shape", ())
    takes_a_list = any(map(keras.tree.is_nested, shape))
    is_one = isinstance(tensors, list | tuple) and len(tensors) == 1
    return tensors[0] if is_one and not takes_a_list else tensors


def _copy_vocabularies(original: Any, clone: Any) -> None:
    """Copy the vocabularies of the Keras lookup layers in `original` to those in `clone`.

    Cloning loses a vocabulary that `adapt` has learnt, since it is not part of the layer's config.
    """
    for ours, theirs in zip(layers_of(original), layers_of(clone), strict=False):
        if type(ours) is type(theirs) and is_adapted_lookup(ours):
            weights = ours.idf_weights.numpy() if ours.output_mode == "tf_idf" else None
            theirs.set_vocabulary(ours.get_vocabulary(), weights)


def _like_inputs(model: Any, tensors: Any) -> Any:
    if tensors is None:
        return None
    given = keras.tree.flatten(tensors)
    expected = model.input if isinstance(model, keras.Function) else "one"
    count = len(keras.tree.flatten(expected))
    if len(given) != count or not all(isinstance(each, keras.KerasTensor) for each in given):
        raise SetupError(f"input_tensors is {tensors!r}. Give {count} made by keras.Input.")
    return keras.tree.pack_sequence_as(expected, given)


def _rebuilt(layer: Any, clone_part: Callable[[Any], Any]) -> Any:
    if type(layer) is keras.layers.Lambda:
        # Reuse the function, since its config would be bytecode without the function's globals.
        return keras.layers.Lambda(
            layer.function,
            layer._output_shape,
            layer.mask,
            dict(layer.arguments),
            name=layer.name,
            dtype=layer.dtype_policy,
        )
    # A Pipeline's or a Wrapper's layers are cloned one by one, as they may be Lambdas or shared.
    if type(layer) is keras.layers.Pipeline:
        return keras.layers.Pipeline([clone_part(each) for each in layer.layers], layer.name)
    is_wrapper = layer.from_config.__qualname__ == "Wrapper.from_config"
    inner = clone_part(layer.layer) if is_wrapper else None
    try:
        config = layer.get_config()
        if is_wrapper:
            del config["layer"]
            return type(layer)(inner, **config)
        return type(layer).from_config(config)
    except Exception as error:
        raise _CloneMismatchError(layer, cause_of(error)) from error


def _compile_arguments(model: Any) -> dict[str, Any]:
    def renewed(part: Any) -> Any:
        if type(part) is keras.metrics.MeanMetricWrapper:
            return type(part)(part._fn, part.name, part.dtype, **part._fn_kwargs)
        if not isinstance(part, keras.Metric):
            return part
        try:
            clone = part.from_config(part.get_config())
            problem = lost_setting(part, clone)
        except TypeError as error:
            problem = str(error)
        if problem:
            raise InputError(
                f"The metric {type(part).__name__} cannot be cloned: {problem}. Give it a "
                "get_config() that returns its constructor's arguments."
            )
        return clone

    # Not get_compile_config(), which cannot hold a lambda. Losses have no state to renew.
    return dict(keras.tree.map_structure(renewed, model._compile_config.config))


def _compile(clone: Any, arguments: dict[str, Any]) -> None:
    if type(clone).compile is keras.Model.compile:
        # The optimiser scales the loss exactly if the original does.
        arguments["auto_scale_loss"] = False
    try:
        clone.compile(**arguments)
    except TypeError as error:
        raise InputError(
            f"{type(clone).__name__}.compile() does not take Keras's arguments ({error}). "
            "Pass compile_clone=False, and compile the clone yourself."
        ) from error


@dataclass(frozen=True)
class _SavedState:
    """A model's variable values and compile settings, saved so that a reset can be undone."""

    variables: list[Any]
    values: list[Array]
    compilation: dict[str, Any]


def reset_in_place(model: Any, input_tensors: Any) -> Any:
    """Reinitialise a Keras model's weights in place, mark it as uncompiled, and return it.

    The earlier variable values and compile settings are kept on the model, so that the reset can be
    undone.
    """
    if input_tensors is not None:
        model(input_tensors)
    layers = [layer for layer in layers_of(model) if _own_weights(layer)]
    fresh = [value for layer in layers for value in _drawn_again(layer)]
    attributes = vars(model)
    # After two resets, it is the state before the first that the user wants back.
    attributes.setdefault(
        _KEPT_AS,
        _SavedState(
            list(model.variables),
            [variable.numpy() for variable in model.variables],
            {name: attributes[name] for name in _SET_BY_COMPILE if name in attributes},
        ),
    )
    assign([weight for layer in layers for weight in _own_weights(layer)], fresh)
    refresh_constants(model)
    attributes["compiled"] = False
    return model


def in_place_subclassed_model_state_restoration(model: Any) -> None:
    """Undo `clone_and_build_model(in_place_reset=True)`: restore weights, optimiser and metrics.

    A model that was not reset stays as it is.
    """
    earlier = vars(model).pop(_KEPT_AS, None)
    if earlier is not None:
        vars(model).pop("optimizer", None)
        vars(model).update(earlier.compilation)
        assign(earlier.variables, earlier.values)
        refresh_constants(model)


def _own_weights(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def _drawn_again(layer: Any) -> list[Array]:
    """Return new initial values for a layer's own weights, taken from a rebuilt copy of the layer.

    A Keras variable does not keep its initialiser, so there is no other source.
    """
    problem = (
        f"The weights that {type(layer).__name__} adds itself cannot be reset, since it cannot be "
        "rebuilt. Give it a get_config() that returns its constructor's arguments."
    )
    try:
        twin = type(layer).from_config(layer.get_config())
        if not twin.built:
            twin.build_from_config(layer.get_build_config())
    except Exception as error:
        raise SetupError(problem) from error
    if [w.shape for w in _own_weights(twin)] != [w.shape for w in _own_weights(layer)]:
        raise SetupError(problem)
    return [weight.numpy() for weight in _own_weights(twin)]

"""`KerasWrapper`, which gets, sets, saves and loads a Keras 3 model's weights for an estimator."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.utils.naming import to_snake_case

from sedna_like.backend.estimator import PREDICTION_BATCH_SIZE
from sedna_like.backend.keras import files
from sedna_like.backend.keras.batches import predictions
from sedna_like.backend.keras.metrics import with_statistics
from sedna_like.backend.keras.rebuilding import clone_optimizer
from sedna_like.backend.keras.variables import (
    assign,
    build_as_recorded,
    build_on_arrays,
    forget_traces,
    frozen_ids,
    input_record,
    is_adapted_lookup,
    normalizations,
    optimizer_variables,
    overrides,
    refresh_constants,
    replaced,
    roles_of,
    seed_variables,
)
from sedna_like.backend.protocol import ModelWrapper, PreprocessingLayer
from sedna_like.backend.tensorflow.checkpoints import (
    forms_of_variables,
    is_checkpoint,
    restore_objects,
)
from sedna_like.backend.tensors import Form, LiveTensor, Tensor
from sedna_like.errors import InputError, SetupError
from sedna_like.weights.layout import Array


class KerasWrapper(ModelWrapper):
    """Default estimator methods for a Keras 3 model: predict, save, load, get and set weights.

    The wrapper also reports each weight tensor's name and role.

    Loading reads only variable values from a file. It never rebuilds a model or runs code from it.
    """

    suffixes = (".keras", ".weights.h5", ".h5", ".ckpt")

    def __init__(self, model: Any, before_load: Callable[[], None] = lambda: None) -> None:
        self._model = model
        self._before_load = before_load
        self.next_seed = 0
        """The seed for the next epoch's shuffling and random layers. It is saved in model files."""

    def predict(self, data: Any, *, batch_size: int = PREDICTION_BATCH_SIZE) -> Any:
        if not self._model.built:
            build_on_arrays(self._model, data)
        return predictions(self._model, data, batch_size)

    def get_weights(self) -> list[Array]:
        return list(self._model.get_weights())

    def live_weights(self) -> list[LiveTensor] | None:
        model = self._model
        if overrides(model, "get_weights") or overrides(model, "set_weights"):
            return None
        pairs = zip(forms_of_variables(model.weights), model.weights, strict=True)
        return [LiveTensor(*form, partial(_values_of, weight)) for form, weight in pairs]

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        if any(isinstance(array, LiveTensor) for array in weights):
            for variable, array in zip(self._model.weights, weights, strict=True):
                if not isinstance(array, LiveTensor):
                    variable.assign(array)
        else:
            self._model.set_weights(weights)
        refresh_constants(self._model)

    def weight_roles(self) -> list[str]:
        return roles_of(self._model, frozen_ids(self._model))

    def forms(self) -> list[Form]:
        """Return each weight tensor's shape, dtype and name, without reading its values."""
        pairs = zip(forms_of_variables(self._model.weights), self.weight_names(), strict=True)
        return [form._replace(name=name) for form, name in pairs]

    def weight_names(self) -> list[str]:
        names: dict[int, str] = {}
        for path, layer in _layer_paths(self._model):
            variables = layer._trainable_variables + layer._non_trainable_variables
            own = _stable_names([(variable.name, "variable") for variable in variables])
            for variable, name in zip(variables, own, strict=True):
                names.setdefault(id(variable), path + name)
        return [names.get(id(weight), weight.path) for weight in self._model.weights]

    def preprocessing_layers(self) -> list[PreprocessingLayer]:
        return self._preprocessing_layers

    def shows_training(self) -> bool:
        steps = int(getattr(getattr(self._model, "optimizer", None), "iterations", 0))
        # The history of `fit` outlasts another `compile`, which replaces the optimiser.
        return steps > 0 or getattr(self._model, "history", None) is not None

    def selectors(self) -> list[set[str]]:
        names: dict[int, set[str]] = {id(weight): set() for weight in self._model.weights}
        for layer in self._model._flatten_layers(include_self=False):
            for weight in layer.weights:
                names[id(weight)] |= {
                    layer.name,
                    type(layer).__name__,
                    f"{layer.name}/{weight.name}",
                }
        return list(names.values())

    def save(self, path: str) -> None:
        self._check_built()
        extras = files.encode_extras(self._model, self.next_seed)
        with self._with_built_optimizer():
            if path.endswith(".ckpt"):
                variable = tf.Variable(np.frombuffer(extras, np.uint8), trainable=False)
                tf.train.Checkpoint(model=self._model, **{files.SEEDS_NAME: variable}).write(path)
                return
            (self._model.save_weights if path.endswith(".weights.h5") else self._model.save)(path)
        files.add_extras(path, extras)

    def load(self, path: str) -> None:
        self._check_built()
        self._before_load()
        with self._loading([*optimizer_variables(self._model), *seed_variables(self._model)]):
            if is_checkpoint(path):
                restore_objects(self._model, self._model.weights, path, whole=True)
            else:
                files.load_variables(self._model, path)
            if (next_seed := files.restore_seeds(self._model, path)) is not None:
                self.next_seed = next_seed

    def load_weights(self, path: str) -> None:
        self._check_built()
        models = [
            layer for layer in self._model._flatten_layers() if isinstance(layer, keras.Model)
        ]
        with self._loading([]), replaced(models, "optimizer", None):
            if is_checkpoint(path):
                restore_objects(self._model, self._model.weights, path, whole=False)
            else:
                files.load_variables(self._model, path)

    def with_statistics(self, logs: Mapping[str, Any]) -> Mapping[str, Any]:
        # After a fit with validation data, the model's metrics hold those of the validation.
        return logs if "val_loss" in logs else with_statistics(self._model, logs, verify=True)

    def safetensors_metadata(self) -> dict[str, str] | None:
        extras = input_record(self._model) and files.encode_extras(self._model, 0)
        return {files.SEEDS_NAME: extras.decode()} if extras else None

    def build_for_file(self, location: str) -> None:
        if not self._model.built:
            build_as_recorded(self._model, files.read_input_record(location))

    @cached_property
    def _preprocessing_layers(self) -> list[PreprocessingLayer]:
        """The model's preprocessing layers, each with a hash of its vocabulary or statistics.

        The list is cached, so that it describes the layers as `build()` created them, even after
        other weights have been loaded.
        """
        positions = {id(weight): at for at, weight in enumerate(self._model.weights)}
        found = []
        for path, layer in _layer_paths(self._model):
            content, is_adapted = _content_of(layer)
            if content:
                digest = hashlib.sha256(ascii(content).encode()).hexdigest()
                own = tuple(positions[id(weight)] for weight in layer.weights)
                found.append(PreprocessingLayer(path.rstrip("/"), digest, is_adapted, own))
        return found

    def _with_built_optimizer(self) -> AbstractContextManager[None]:
        """Return a context manager within which the Keras model has a built optimiser, for saving.

        A file saved within it includes the optimiser's variables, such as Adam's moments, even if
        the model has never trained. Loading that file later thus resets the optimiser too. An
        unbuilt optimiser is temporarily replaced by a built copy, because building the original
        would keep it from training layers that are unfrozen later.
        """
        optimizer = getattr(self._model, "optimizer", None)
        if optimizer is not None and not optimizer.built:
            with suppress(InputError), self._model.distribute_strategy.scope():
                copy = clone_optimizer(optimizer, None, optimizer.iterations.numpy())
                copy.build(self._model.trainable_variables)
                return replaced([self._model], "optimizer", copy)
        return nullcontext()

    @contextmanager
    def _loading(self, besides_weights: Sequence[Any]) -> Iterator[None]:
        """Guard a `with` block that loads a file: if it raises, restore the model's weights.

        `besides_weights` lists further variables to restore, such as the optimiser's.
        """
        variables = [*self._model.weights, *besides_weights]
        before = [variable.numpy() for variable in variables]
        try:
            yield
        except BaseException:
            assign(variables, before)
            raise
        finally:
            refresh_constants(self._model)
            # Keras's loader renews the constants, but not the traces that hold the old ones.
            if normalizations(self._model):
                forget_traces(self._model)

    def _check_built(self) -> None:
        if not self._model.built:
            raise SetupError(
                f"The model {self._model.name!r} has no weights yet, so it cannot be saved or "
                "loaded. Start it with keras.Input, or call it once in build()."
            )


def _values_of(variable: Any) -> Array:
    """Return a variable's values. Unlike `numpy()`, this shares the memory of a CPU tensor."""
    return np.asarray(tf.convert_to_tensor(variable))


def _content_of(layer: Any) -> tuple[list[Any], bool]:
    """Return a preprocessing layer's vocabulary, bins or statistics as a list, and a flag.

    The flag says whether Keras's `adapt` fitted those values to data. The list is empty for any
    other kind of layer, and for a `Normalization` that has been given no values yet.
    """
    layer = getattr(layer, "_lookup_layer", layer)  # A TextVectorization keeps its words there.
    if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
        words = layer.get_vocabulary(include_special_tokens=False)
        idf = np.asarray(getattr(layer, "idf_weights_const", ())).tolist()
        return [*map(str, words), *idf], is_adapted_lookup(layer)
    if isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
        return np.float32(layer.bin_boundaries).ravel().tolist(), bool(layer.num_bins)
    if isinstance(layer, keras.layers.Normalization) and layer.input_mean is not None:
        constants = layer.input_mean, layer.input_variance
        return [np.asarray(each, np.float32).ravel().tolist() for each in constants], False
    if isinstance(layer, keras.layers.Normalization) and layer.weights:
        mean, variance = layer.adapt_mean.numpy(), layer.adapt_variance.numpy()
        if mean.any() or (variance != 1).any():
            return [mean.tolist(), variance.tolist()], True
    return [], False


def _layer_paths(layer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a layer and all layers within it, each with a path such as "base/dense_1/"."""
    yield path, layer
    if not isinstance(layer, keras.layers.TextVectorization):
        inner = layer._flatten_layers(include_self=False, recursive=False)
        names = _stable_names([(each.name, to_snake_case(type(each).__name__)) for each in inner])
        for each, name in zip(inner, names, strict=True):
            yield from _layer_paths(each, f"{path}{name}/")


def _stable_names(siblings: Sequence[tuple[str, str]]) -> list[str]:
    """Return unique names for sibling layers or variables, which are the same in every build.

    Each sibling is a pair of its name and the prefix that Keras uses to name its kind
    automatically, such as ("dense_7", "dense"). Keras numbers automatic names across the whole
    process, so here they are renumbered among the siblings: "dense", "dense_1" and so on.
    """
    counts: Counter[str] = Counter()
    names = []
    for name, automatic in siblings:
        stem = automatic if re.fullmatch(rf"{automatic}(_\d+)?", name) else name
        names.append(f"{stem}_{counts[stem]}" if counts[stem] else stem)
        counts[stem] += 1
    return names

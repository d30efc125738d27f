"""Support for tf_keras (Keras 2) models, which run in a graph and a session of their own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.keras.files import check_h5_order
from sedna_like.backend.keras.variables import roles_of
from sedna_like.backend.tensorflow.checkpoints import is_checkpoint
from sedna_like.backend.tensorflow.graphs import GraphSession, GraphWrapper
from sedna_like.data.source import DataSource, as_source
from sedna_like.errors import SetupError


def is_model(model: Any) -> bool:
    return "tf_keras" in sys.modules and isinstance(model, sys.modules["tf_keras"].Model)


@contextmanager
def entered(session: GraphSession, model: Any) -> Iterator[None]:
    with session.entered():
        # Creating a tf_keras layer switches its class to the eager or the graph base class, for
        # the whole process. Calling __new__ here switches back after any eager model.
        kinds: set[Any] = {type(layer) for layer in model._flatten_layers()} if model else set()
        for kind in kinds:
            kind.__new__(kind)
        yield


@dataclass
class BareModel:
    """Holds a tf_keras model passed without an estimator. `LegacyWrapper` supplies its methods."""

    model: Any


def graph_copier(model: Any) -> Callable[[], Any]:
    """Return a function that copies an eager tf_keras model into the current TF1 graph.

    The copy has the weights of `model`, and is compiled with the same loss and metrics.
    """
    import tf_keras

    if not model._is_graph_network:
        raise SetupError(
            f"The tf_keras model {model.name!r} exists already and cannot be copied into the "
            "backend's graph. Pass a class or a function that builds it."
        )
    weights = model.get_weights()
    arguments = model._get_compile_args() if model.optimizer else {}
    if arguments:
        # `prepare_training` sets the real optimiser.
        arguments["optimizer"] = "sgd"
    # Metrics hold eager variables, so only their settings can move.
    settings = [
        part.get_config() if hasattr(part, "from_config") else None
        for part in tf.nest.flatten(arguments)
    ]

    def copy_into_graph() -> Any:
        copy = tf_keras.models.clone_model(model)
        if arguments:
            parts = zip(tf.nest.flatten(arguments), settings, strict=True)
            fresh = [part.from_config(config) if config else part for part, config in parts]
            copy.compile(**tf.nest.pack_sequence_as(arguments, fresh))
        copy.set_weights(weights)
        return copy

    return copy_into_graph


def graph_optimizer(eager_model: Any) -> Callable[[], Any] | None:
    """Return a function that recreates an eager tf_keras model's optimiser for use in a TF1 graph.

    Return None if the model has no optimiser.
    """
    import tf_keras

    optimizer = eager_model.optimizer
    if optimizer is None:
        return None
    if not isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
        # Converting to a legacy optimiser would drop these settings silently.
        if lost := [name for name in ("weight_decay", "use_ema") if getattr(optimizer, name, None)]:
            raise SetupError(
                f"The tf_keras optimiser sets {' and '.join(lost)}, which those that run in a "
                "graph lack. Leave that out, or build the model with Keras 3."
            )
        optimizer = tf_keras.__internal__.optimizers.convert_to_legacy_optimizer(optimizer)
    return partial(optimizer.from_config, optimizer.get_config())


def prepare_training(model: Any, make_optimizer: Callable[[], Any] | None) -> None:
    if model.built and make_optimizer:
        model.optimizer = make_optimizer()
        # Create the optimiser's slots here. The first fit would be too late to restore them.
        model._make_train_function()


class LegacyWrapper(GraphWrapper):
    """Default estimator methods for a tf_keras model: train, evaluate, predict, save and load."""

    suffixes = (".h5", ".ckpt", ".pb")

    def __init__(self, session: GraphSession, model: Any) -> None:
        if not model.built:
            raise SetupError(
                f"The tf_keras model {model.name!r} has no weights yet. Give it an input shape."
            )
        super().__init__(session, model, model.weights)

    def train(
        self, data: Any, *, epochs: int = 1, batch_size: int = 32, seed: int | None = None
    ) -> dict[str, Any]:
        Hyperparameters(epochs=epochs, batch_size=batch_size)  # This checks their ranges.
        source, randomness = _source(data), np.random.default_rng(seed)
        for _ in range(epochs):
            order = randomness.permutation(len(source))
            x, y = tf.nest.map_structure(
                lambda part, rows=order: np.asarray(part)[rows], (*source,)
            )
            history = self._model.fit(x, y, batch_size, shuffle=False, verbose=0).history
        return {name: values[-1] for name, values in history.items()} | {"num_samples": len(source)}

    def evaluate(self, data: Any, *, batch_size: int = 32) -> dict[str, Any]:
        source = _source(data)
        values = np.atleast_1d(self._model.evaluate(*source, batch_size, verbose=0)).tolist()
        metrics = dict(zip(self._model.metrics_names, values, strict=True))
        return metrics | {"num_samples": len(source)}

    def predict(self, data: Any) -> Any:
        return self._model.predict(data.x if isinstance(data, DataSource) else data, verbose=0)

    def weight_roles(self) -> list[str]:
        layers = [layer for layer in self._model._flatten_layers() if not layer.trainable]
        own = (layer._trainable_weights + layer._non_trainable_weights for layer in layers)
        return roles_of(self._model, {id(weight) for weights in own for weight in weights})

    def save(self, path: str) -> None:
        (self._model.save if path.endswith(".h5") else super().save)(path)

    def _load(self, path: str, wanted: Any) -> None:
        if path.endswith(".pb") or is_checkpoint(path):
            super()._load(path, wanted)
            return
        check_h5_order(self._model, path)
        before = self.get_weights()
        try:
            self._model.load_weights(path)
        except BaseException:
            self.set_weights(before)
            raise


def _source(data: Any) -> DataSource:
    source = as_source(data)
    if not isinstance(source, DataSource):
        raise SetupError(
            f"A tf_keras model is trained on an (x, y) pair, not on a {type(data).__name__}. "
            "For other data, write an estimator that holds the model and defines train()."
        )
    return source

"""The backend for Keras 3 models, tf_keras models and eager `tf.Module`s."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.keras import legacy
from sedna_like.backend.keras.batches import KerasRows, warn_of_reshuffling
from sedna_like.backend.keras.estimator import KerasEstimator
from sedna_like.backend.keras.variables import overrides, seeded
from sedna_like.backend.keras.wrapper import KerasWrapper
from sedna_like.backend.protocol import ModelWrapper, is_unbuilt
from sedna_like.backend.tensorflow import devices
from sedna_like.backend.tensorflow.backend import TensorFlowBase
from sedna_like.backend.tensorflow.checkpoints import restore_objects
from sedna_like.data import DataSource, Schema
from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array, Role


class KerasBackend(TensorFlowBase):
    """Builds and runs a `KerasEstimator`, a Keras model, or an estimator with one as `model`.

    The model may be Keras 3 or a `tf.Module`, which run eagerly, or tf_keras, which gets a `graph`
    and a `sess` of its own. An estimator that holds no such model runs as in `BackendBase`.

    Args:
        options: Those of `BackendBase`, and `strategy`: a `tf.distribute.Strategy` in whose scope
            the model is built and run, with each batch split among the replicas.
    """

    framework = "keras"

    def __init__(self, estimator: Any, fine_tune: bool = True, **options: Any) -> None:
        super().__init__(estimator, fine_tune, **options)
        devices.configure_eager(self.settings)
        self._lacks_tpu = False
        self._legacy_model: Any = None

    @classmethod
    def supports(cls, estimator: Any) -> bool:
        """Return whether the Keras backend can run `estimator`.

        It accepts any class or function, and an instance that is or holds a Keras model or a
        `tf.Module`.
        """
        # Whatever a class or a function will make, devices and seeds must be set up before.
        return is_unbuilt(estimator) or _holds_model(estimator)

    def scope(self) -> AbstractContextManager[Any]:
        if self._session:
            return legacy.entered(self._session, self._legacy_model)
        scope: AbstractContextManager[Any] = nullcontext()
        if self.strategy is not None:
            scope = self.strategy.scope()
        elif self._lacks_tpu:
            scope = tf.device("/CPU:0")
        return scope

    def construct(self, recipe: Any, schema: Schema, seed: int) -> Any:
        if self.settings.tpu and self.strategy is None and not self._lacks_tpu:
            self.strategy = devices.tpu_strategy(self.settings.tpu)
            self._lacks_tpu = self.strategy is None
        self._adopt(None)
        with seeded(seed):
            estimator = super().construct(recipe, schema, seed)
            with self.scope():
                model = _model_of(estimator)
            if legacy.is_model(model):
                return self._construct_in_graph(recipe, estimator, schema, seed)
        if isinstance(model, keras.Model):
            self._check_scope_of(model)
        if isinstance(estimator, keras.Model):
            estimator = KerasEstimator._around(model)
            estimator.schema = schema
        return estimator

    def defaults_for(self, estimator: Any) -> Any:
        model = _model_of(estimator)
        if self._session:
            return legacy.LegacyWrapper(self._session, model)
        if isinstance(estimator, KerasEstimator):
            return super().defaults_for(estimator)
        if isinstance(model, keras.Model):
            return KerasWrapper(model)
        return ModuleWrapper(model) if isinstance(model, tf.Module) else None

    def build(self, schema: Schema | None = None, *, seed: int = 0, data: Any = None) -> None:
        if getattr(self._recipe, "train", None) is KerasEstimator.train:
            # Check the data first: unusable data gives an empty schema, on which build() fails.
            KerasRows.of(data)
        super().build(schema, seed=seed, data=data)
        if data is not None and isinstance(_model_of(self.estimator), keras.Model):
            # Record the preprocessing layers before a load overwrites an adapted Normalization.
            self.methods.wrapper.preprocessing_layers()
            warn_of_reshuffling(data)
        is_for_training = data is not None and isinstance(self.estimator, KerasEstimator)
        if is_for_training and not self.methods.train.is_own:
            self.estimator._check_compiled()
            KerasRows.of(data)
            _check_has_targets(self.estimator.model, data)

    def predict(self, data: Any, **options: Any) -> Any:
        model = _model_of(self.estimator)
        if isinstance(model, keras.Model) and not model.built:
            # The stored weights need variables to go into, which the first prediction makes.
            with seeded(0), self.scope():
                self.methods.predict(data)
        return super().predict(data, **options)

    def _construct_in_graph(self, recipe: Any, eager: Any, schema: Schema, seed: int) -> Any:
        """Recreate an estimator whose model uses tf_keras (Keras 2) in a TF1 graph and session.

        `recipe` is the class, function or instance that the user gave. `eager` is the estimator
        that was first created from it in eager mode, which revealed that the model uses tf_keras.
        """
        session = self._open_session()
        optimizer = legacy.graph_optimizer(_model_of(eager))
        copy_into_graph = None if is_unbuilt(recipe) else legacy.graph_copier(_model_of(eager))
        self._adopt(session)
        with session.building(seed):
            estimator = eager if copy_into_graph else super().construct(recipe, schema, seed)
            model = copy_into_graph() if copy_into_graph else _model_of(estimator)
            legacy.prepare_training(model, optimizer)
        self._legacy_model = model
        if legacy.is_model(estimator):
            return legacy.BareModel(model)
        estimator.model = model
        return estimator

    def _check_scope_of(self, model: Any) -> None:
        if self.strategy is not None and model.distribute_strategy is not self.strategy:
            raise SetupError(
                f"The model {model.name!r} was built outside the strategy's scope. "
                "Pass a class or a function that builds it."
            )


def _check_has_targets(model: Any, data: Any) -> None:
    # A custom step or loss may need no labels, as in an autoencoder.
    is_usual = not (overrides(model, "train_step") or overrides(model, "compute_loss"))
    if isinstance(data, DataSource) and data.y is None and is_usual and model.loss is not None:
        raise SetupError(
            f"The data has no labels, but the model {model.name!r} is compiled with a loss that "
            "needs them. Name their column with `label` (--label), or give an (x, y) pair."
        )


def _holds_model(estimator: Any) -> bool:
    return isinstance(estimator, KerasEstimator) or isinstance(
        _model_of(estimator), keras.Model | tf.Module
    )


def _model_of(estimator: Any) -> Any:
    if isinstance(estimator, keras.Model | tf.Module):
        return estimator
    return getattr(estimator, "model", None)


class ModuleWrapper(ModelWrapper):
    """Default estimator methods for a `tf.Module`: predict, and get, set, save and load weights."""

    suffixes = (".ckpt",)

    def __init__(self, module: Any) -> None:
        self._module = module

    def predict(self, data: Any) -> Any:
        outputs = self._module(data.x if isinstance(data, DataSource) else data)
        return tf.nest.map_structure(np.asarray, outputs)

    def get_weights(self) -> list[Array]:
        return [variable.numpy() for variable in self._weights]

    def set_weights(self, weights: Sequence[Array]) -> None:
        for variable, value in zip(self._weights, weights, strict=True):
            variable.assign(value)

    def weight_roles(self) -> list[str]:
        return [Role.TRAINABLE if v.trainable else Role.STATISTIC for v in self._weights]

    def weight_names(self) -> list[str]:
        # A variable's own name is "Variable:0" unless it was given one, so attributes are used.
        names: dict[int, str] = {}
        parts = self._module._flatten(
            predicate=lambda part: isinstance(part, tf.Variable | keras.Layer), with_path=True
        )
        for path, part in parts:
            prefix = ".".join(map(str, path))
            for at, weight in enumerate(getattr(part, "weights", ())):
                names.setdefault(id(weight), f"{prefix}.weights.{at}")
            names.setdefault(id(part), prefix)
        return [names.get(id(weight), weight.name) for weight in self._weights]

    def save(self, path: str) -> None:
        tf.train.Checkpoint(model=self._module).write(path)

    def load(self, path: str) -> None:
        restore_objects(self._module, self._weights, path, whole=True)

    def load_weights(self, path: str) -> None:
        restore_objects(self._module, self._weights, path, whole=False)

    @property
    def _weights(self) -> list[Any]:
        # A Keras 3 layer is no tf.Module, so `variables` passes over its weights.
        layers = self._module._flatten(predicate=lambda part: isinstance(part, keras.Layer))
        weights = [*self._module.variables, *(each for layer in layers for each in layer.weights)]
        return list({id(weight): weight for weight in weights}.values())

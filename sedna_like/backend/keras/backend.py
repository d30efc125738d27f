"""The backend for Keras."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from sedna_like.backend.keras import legacy
from sedna_like.backend.keras.batches import KerasRows, warn_of_reshuffling
from sedna_like.backend.keras.estimator import KerasEstimator
from sedna_like.backend.keras.variables import overrides, seeded
from sedna_like.backend.keras.wrapper import KerasWrapper
from sedna_like.backend.signatures import is_unbuilt
from sedna_like.backend.tensorflow import devices
from sedna_like.backend.tensorflow.backend import TensorFlowBase
from sedna_like.backend.tensorflow.modules import ModuleWrapper
from sedna_like.data import DataSource, Schema
from sedna_like.errors import SetupError


class KerasBackend(TensorFlowBase):
    """Runs a `KerasEstimator`, a model, or an estimator that holds one as `model`.

    The model may be Keras 3 or a `tf.Module`, which run eagerly, or tf_keras, which gets a `graph`
    and a `sess` of its own. An estimator without any of them runs as in `BackendBase`.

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
        """Take any class or function, and an instance that is or holds a model."""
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
        return KerasEstimator._around(model) if isinstance(estimator, keras.Model) else estimator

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
            # First, since build() would stumble over the schema that unusable data leaves empty.
            KerasRows.of(data)
        super().build(schema, seed=seed, data=data)
        if data is not None and isinstance(_model_of(self.estimator), keras.Model):
            # Noted now, since loading weights overwrites an adapted Normalization.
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
        """Only building it could tell that it is tf_keras, so it is built a second time."""
        session = self._open_session()
        optimizer = legacy.graph_optimizer(_model_of(eager))
        put_in = None if is_unbuilt(recipe) else legacy.mover(_model_of(eager))
        self._adopt(session)
        with session.building(seed):
            estimator = eager if put_in else super().construct(recipe, schema, seed)
            model = put_in() if put_in else _model_of(estimator)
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
    # A step or a loss of the model's own may need none, as an autoencoder's does.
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

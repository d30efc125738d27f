"""`BackendBase`, which runs any estimator and is the base of each framework's backend."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from sedna_like.backend import saving
from sedna_like.backend.estimator import Estimator, ReadyMadeEstimator
from sedna_like.backend.protocol import (
    EstimatorMethods,
    accepted,
    instantiate,
    named,
    takes_validation_data,
)
from sedna_like.backend.tensors import LiveTensor, Tensor
from sedna_like.catalog import model_files
from sedna_like.data import Schema
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import PrivateTraining
from sedna_like.settings.backend import BackendSettings, chosen_settings
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_MODEL_SUFFIXES = (".ckpt", ".h5", ".keras", ".pb", ".pt", ".pth", ".safetensors")
_Result = TypeVar("_Result")


class BackendBase:
    """Builds a user's estimator, runs its methods, and saves and loads its model.

    Used in a `with` statement, the backend is closed at the end of the block.

    A saved model is loaded automatically: the one that `fine_tune_from` names, or else the file
    `model_name` in `model_save_path`. That happens at most once, and never over weights that were
    set or trained. A backend for another framework sets `framework`, and overrides `construct`,
    `defaults_for`, `scope` and `close` as it needs.

    Args:
        estimator: The estimator's class, an instance, or a function that creates one.
        fine_tune: Whether training starts from the saved model. Otherwise only `predict` and
            `evaluate` load it.
        model_save_path: The folder in which `save` and `load` look by default, or a file in it.
        model_name: The model file's name in that folder. If a name is given, a missing file is an
            error when the model is to be loaded.
        settings: `fine_tune_from` and the device settings, as `EdgeWorker` takes them. Each is then
            an attribute of `self.settings`.
    """

    framework = ""
    """The name of the ML framework that this backend drives, such as "keras". If it is empty, the
    backend warns that device settings have no effect."""

    def __init__(
        self,
        estimator: Any,
        fine_tune: bool = True,
        *,
        model_save_path: str | Path | None = None,
        model_name: str | None = None,
        **settings: Any,
    ) -> None:
        self.settings = BackendSettings(**settings)
        self.fine_tune = fine_tune
        path = str(model_save_path or "")
        # A known ending marks a file that does not exist yet, or one in S3, without a request.
        if model_name is None and (path.endswith(_MODEL_SUFFIXES) or Path(path).is_file()):
            model_save_path, model_name = os.path.split(path)
        self.model_save_path = model_save_path
        self.model_name = model_name
        self.has_load = False
        """Whether the estimator's weights have been loaded, set or trained. Once they have, the
        saved model is not loaded over them automatically."""
        self._recipe = estimator
        self._schema = Schema()
        self._methods: EstimatorMethods | None = None
        for_devices = chosen_settings(self.settings).keys() - {"fine_tune_from"}
        if for_devices and not self.framework:
            logger.warning("Without a framework, %s has no effect.", ", ".join(sorted(for_devices)))

    @classmethod
    def supports(cls, estimator: Any) -> bool:
        """Return whether this backend suits `estimator`, for when the user names no backend."""
        return True

    def construct(self, recipe: Any, schema: Schema, seed: int) -> Any:
        """Create the estimator by calling `recipe`, a class or a function.

        If `recipe` is an instance already, it is used as it is.
        """
        with self.scope():
            estimator = instantiate(recipe, schema=schema)
        if isinstance(estimator, Estimator):
            estimator.schema = schema
        return estimator

    def defaults_for(self, estimator: Any) -> Any:
        """Return an object with default methods for those that `estimator` lacks, or None.

        If that object has `save(path)` and `load(path)`, it lists its file endings as `suffixes`,
        the default first. Its `load` must leave the model unchanged if it fails.
        """
        return estimator._wrapper if isinstance(estimator, ReadyMadeEstimator) else None

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context manager that wraps every estimator call, such as a TF graph's."""
        return nullcontext()

    def close(self) -> None:
        """Release the backend's resources, such as a TensorFlow session."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def estimator(self) -> Any:
        """The user's estimator that this backend runs, built on first use."""
        return self.methods.estimator

    def build(self, schema: Schema | None = None, *, seed: int = 0, data: Any = None) -> None:
        """Create the estimator and its model, unless they already exist for this `schema`.

        `schema` describes the input columns and the classes. If a new schema causes a rebuild,
        weights that were loaded, set or trained are copied into the new model. `seed` decides the
        initial weights. `data` is the training data, which gives the input shape of a model that
        declares none.
        """
        schema, kept = schema or self._schema, None
        if self._methods is None or schema != self._schema:
            kept = self.get_weights() if self.has_load else None
            estimator = self.construct(self._recipe, schema, seed)
            self._methods = EstimatorMethods(estimator, self.defaults_for(estimator))
            self._schema = schema
        if data is not None:
            self._prepare_for(data, seed)
        if kept is not None:
            self.set_weights(kept)

    def train(self, train_data: Any, valid_data: Any = None, **hyperparameters: Any) -> Any:
        """Call the estimator's `train` with the arguments it accepts, and return the result."""
        train = self.methods.train
        self._prepare_for(train_data)
        if self.fine_tune:
            self.finetune()
        self.has_load = True
        keywords = accepted(train, hyperparameters)
        with self.scope():
            if takes_validation_data(train, keywords):
                return train(train_data, valid_data, **keywords)
            return train(train_data, **keywords)

    def evaluate(self, data: Any, **options: Any) -> Any:
        """Evaluate the estimator on `data`, passing the `options` that its `evaluate` names.

        Any saved model is loaded first, unless weights have been loaded, set or trained.
        """
        evaluate = self.methods.evaluate
        self._prepare_for(data)
        self.finetune()
        with self.scope():
            return evaluate(data, **named(evaluate, options))

    def predict(self, data: Any, **options: Any) -> Any:
        """Return the estimator's predictions for `data`, passing the `options` that it accepts.

        Any saved model is loaded first, unless weights have been loaded, set or trained.
        """
        predict = self.methods.predict
        self.finetune()
        with self.scope():
            return predict(data, **(options and accepted(predict, options)))

    def get_weights(self) -> list[Array]:
        """Return the estimator's weights. With `fine_tune`, any saved model is loaded first."""
        if self.fine_tune:
            self.finetune()
        return self._in_scope(EstimatorMethods.read_weights)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Set the estimator's weights from arrays or nested lists.

        If any tensor does not fit the model, no weight changes.
        """
        self._in_scope(EstimatorMethods.write_weights, weights)
        self.has_load = True

    def weight_roles(self) -> list[str] | None:
        """Return each weight tensor's role, such as "trainable" or "frozen", or None if unknown."""
        return self._in_scope(EstimatorMethods.roles)

    def get_state(self) -> dict[str, Array]:
        """Return a copy of the non-weight state kept between rounds, such as optimiser moments."""
        get_state = self.methods.get_state or dict
        with self.scope():
            return {name: np.array(value, order="C") for name, value in get_state().items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Restore the estimator's non-weight state, as `get_state` returned it."""
        if state:
            set_state = self.methods.set_state
            with self.scope():
                set_state({name: value.copy() for name, value in state.items()})

    def save(self, model_url: str | Path = "", model_name: str | None = None) -> str:
        """Save the model, and return its path or URL. The file extension decides the format.

        Args:
            model_url: The file or folder to save to, as a path or an s3:// URL. By default,
                `model_save_path`.
            model_name: The file's name, if `model_url` is a folder. By default, the backend's
                `model_name`, or else "model" with the default extension, as in model.keras.
        """
        if self.fine_tune and not self.has_load and self._stored_model(must_exist=False):
            self.finetune()
        location = self._target(model_url, model_name)
        self._in_scope(saving.save, location)
        return location

    def load(
        self, model_url: str | Path = "", model_name: str | None = None, **options: Any
    ) -> None:
        """Load a saved model's weights, and any optimiser state and seeds that were saved too.

        If loading fails, the model is left unchanged.

        Args:
            model_url: The file or folder to load from, as a path or an s3:// URL. It may also be a
                job's checkpoint, as STORE/JOB[@ROUND], or a version in a model store, as
                MODELS/NAME[@VERSION], where STORE and MODELS are the stores' folders or URLs. By
                default, `fine_tune_from`, or else the model file in `model_save_path`.
            model_name: The file's name, if `model_url` is a folder.
            options: Keywords for the estimator's `load`, which receives those that it accepts.
        """
        self._load(self._source(model_url, model_name), options, weights_only=False)

    def load_weights(self, model_url: str | Path = "", model_name: str | None = None) -> None:
        """Load only the weights of a saved model, not its optimiser state or random seeds.

        The arguments say where the model is, as they do for `load`.
        """
        self._load(self._source(model_url, model_name), {}, weights_only=True)

    def finetune(self) -> None:
        """Load a saved model's weights as the starting point for fine-tuning. Nothing is trained.

        The model is the one that the setting `fine_tune_from` names, or else the file in
        `model_save_path`. Nothing is loaded if weights have already been loaded, set or trained.
        """
        if not self.has_load and (location := self._stored_model(bool(self.model_name))):
            self.load_weights(location)

    def model_info(
        self, model: str | Path, relpath: str | Path | None = None, result: Any = None
    ) -> list[dict[str, Any]]:
        """Return a saved model's format, URL and metrics, in the form that KubeEdge Sedna reports.

        The return value is a list of one dict. Its "format" is the extension of the file `model`,
        its "url" is that file's path, relative to `relpath` if that is given, and its "metrics" is
        the argument `result`.
        """
        is_path = "://" not in str(model)
        url = os.path.relpath(model, relpath) if relpath and is_path else str(model)
        format = Path(model).suffix.removeprefix(".").lower()
        return [{"format": format, "url": url, "metrics": result}]

    @staticmethod
    def parse_kwargs(func: Callable[..., Any], /, **keywords: Any) -> dict[str, Any]:
        """Filter `keywords` down to the keyword arguments that the function `func` accepts.

        If `func` takes `**kwargs`, all are kept.
        """
        return accepted(func, keywords)

    @property
    def methods(self) -> EstimatorMethods:
        """The estimator's methods, such as `train`, with backend defaults for any it lacks."""
        if self._methods is None:
            self.build()
        assert self._methods is not None
        return self._methods

    def _in_scope(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        # Building comes first, since it may decide what the scope is.
        methods = self.methods
        with self.scope():
            return action(methods, *arguments)

    def _live_weights(self) -> list[LiveTensor] | None:
        """Return the model's tensors unread, or None if only `get_weights` can give the weights."""
        kind = type(self)
        if (kind.get_weights, kind.set_weights) != (
            BackendBase.get_weights,
            BackendBase.set_weights,
        ):
            return None
        if self.fine_tune:
            self.finetune()
        return self._in_scope(EstimatorMethods.live_weights)

    def _tensors(self) -> Sequence[Tensor]:
        """Return what `get_weights` does, without copying the model where that can be avoided."""
        return self._live_weights() or self.get_weights()

    def _prepare_for(self, data: Any, seed: int = 0) -> None:
        """Create the model's weights if it has none yet, inferring its input shapes from `data`."""
        # Only a ready-made estimator is known to pass the data to its model as it is.
        if isinstance(estimator := self.estimator, ReadyMadeEstimator):
            with self.scope():
                estimator._build_for(data, seed)

    def _private_training(self, data: Any) -> PrivateTraining:
        """Return an object that trains the model on `data` with differential privacy (DP-SGD).

        Raise `InputError` if the estimator or the data does not allow DP-SGD.
        """
        if isinstance(self.estimator, ReadyMadeEstimator) and not self.methods.train.is_own:
            return self.estimator._private_training(data)
        raise SetupError(
            f"{type(self.estimator).__name__} has a train() of its own, whose gradients cannot be "
            "clipped. Derive it from KerasEstimator or TorchEstimator, and leave train() to that."
        )

    @property
    def _file_name(self) -> str:
        suffix = self.methods.suffixes[0]
        has_own_format = suffix == ".safetensors" and self.methods.save.is_own
        return self.model_name or ("model" if has_own_format else f"model{suffix}")

    def _target(self, model_url: str | Path, model_name: str | None) -> str:
        if model_url and not model_name:
            return model_files.target(model_url, self._file_name)
        folder = model_url or self.model_save_path or ""
        return model_files.joined(folder, model_name or self._file_name)

    def _source(self, model_url: str | Path = "", model_name: str | None = None) -> str:
        if not model_name and (location := model_url or self.settings.fine_tune_from):
            return model_files.source(location, self._file_name)
        return self._target(model_url, model_name)

    def _stored_model(self, must_exist: bool) -> str | None:
        if not (self.settings.fine_tune_from or self.model_save_path or self.model_name):
            return None
        location = self._source()
        is_needed = must_exist or self.settings.fine_tune_from
        return location if is_needed or model_files.exists(location) else None

    def _load(self, location: str, options: Mapping[str, Any], *, weights_only: bool) -> None:
        self._in_scope(saving.load, location, options, weights_only)
        self.has_load = True


def check_save_path(backend: BackendBase, path: str | Path) -> None:
    """Raise `InputError` if `backend` cannot save in the format of `path`'s file extension.

    Calling this before training reveals a bad name early.
    """
    saving.check_name(backend.methods, model_files.target(path, backend._file_name))

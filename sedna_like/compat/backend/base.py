"""The base of the Sedna-compatible backends, with Sedna's file names and calling conventions."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sedna_like import backend
from sedna_like.backend.protocol import Method, accepted, named, takes_validation_data
from sedna_like.catalog import model_files
from sedna_like.compat.common.log import LOGGER
from sedna_like.compat.datasources import BaseDataSource
from sedna_like.data import DataSource
from sedna_like.errors import InputError

__all__ = ["BackendBase"]


class MissingModelError(InputError, FileExistsError):
    """The error for a saved model file that does not exist.

    It is a `FileExistsError` because Sedna raises that type in this case, and scripts catch it.
    """


class BackendBase(backend.BackendBase):
    """The base class of backends that call a user's estimator as the Sedna library does.

    If a saved model is configured, it is loaded when the estimator first predicts or evaluates.
    """

    _extension = ".pkl"
    """The default file extension of a saved model, used when MODEL_NAME is not set."""

    def __init__(
        self,
        estimator: Any,
        fine_tune: bool = True,
        *,
        model_name: str | None = None,
        use_npu: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(estimator, fine_tune, **options)
        if use_npu:
            LOGGER.warning("use_npu has no effect. Choose the device in the estimator.")
        self.use_npu = False
        self.use_cuda = bool(self.settings.use_cuda)
        self.model_name = self._name_of_model(estimator, model_name)

    def train(self, train_data: Any, valid_data: Any = None, **hyperparameters: Any) -> Any:
        """Train the wrapped estimator by calling its `fit` or `train` method.

        A scikit-learn-style `fit(x, y)` gets the data source's inputs and targets as two arguments.
        """
        fit = self.methods.resolve("fit")
        if not fit.is_own or (self.framework and self.methods.train):
            data = (_as_taken_by(self.methods.train, part) for part in (train_data, valid_data))
            return super().train(*data, **hyperparameters)
        if self.fine_tune:
            self.finetune()
        self.has_load, keywords = True, accepted(fit, hyperparameters)
        with self.scope():
            if named(fit, {"y": None}) and isinstance(train_data, BaseDataSource):
                return fit(train_data.x, train_data.y, **keywords)
            if takes_validation_data(fit, keywords):
                return fit(train_data, valid_data, **keywords)
            return fit(train_data, **keywords)

    def update(self, *arguments: Any, **options: Any) -> Any:
        """Call the wrapped estimator's `update` method, and return its result."""
        return self._forward("update", *arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        """Return the result of the wrapped estimator's `predict` method."""
        return self._forward("predict", *arguments, **options)

    def predict_proba(self, *arguments: Any, **options: Any) -> Any:
        """Return the result of the wrapped estimator's `predict_proba` method."""
        return self._forward("predict_proba", *arguments, **options)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Return the result of the wrapped estimator's `evaluate` method."""
        return self._forward("evaluate", *arguments, **options)

    def model_info(
        self, model: str | Path, relpath: str | Path | None = None, result: Any = None
    ) -> list[dict[str, Any]]:
        """Describe the model saved at the path `model`, as a list that holds one dict.

        The dict has the file's "format", its path as "url", and `result` as "metrics". If the path
        is inside the folder `relpath`, that prefix is removed from it.
        """
        # Sedna cuts the prefix off, and leaves a path that lies elsewhere as it is.
        inside = relpath and Path(model).is_relative_to(relpath)
        url = str(model).removeprefix(str(relpath).rstrip("/")) if inside else model
        return super().model_info(url, None, result)

    def _name_of_model(self, estimator: Any, given: str | None) -> str:
        name = given or f"model{'_finetune_' if self.fine_tune else ''}{self.framework}"
        if re.search(r"\.[A-Za-z]\w*$", name):
            return name
        return name + self._extension_for(estimator, is_named=bool(given))

    def _extension_for(self, estimator: Any, *, is_named: bool) -> str:
        may_save = self.framework == "tensorflow" or inspect.isroutine(estimator)
        if not (may_save or hasattr(estimator, "save")):
            return ".safetensors"
        return "" if is_named else self._extension

    def _runs_own_session(self) -> bool:
        """Return whether the estimator is TensorFlow 1 code that runs and saves its own graph."""
        return False

    def _forward(self, name: str, *arguments: Any, **options: Any) -> Any:
        method = self.methods.resolve(name)
        if not arguments and "data" in options and not named(method, {"data": None}):
            arguments = (options.pop("data"),)
        if not self.has_load and self.model_save_path:
            self.load()
        given = [_as_taken_by(method, argument) for argument in arguments]
        with self.scope():
            return method(*given, **accepted(method, options))

    def _stored_model(self, must_exist: bool) -> str | None:
        # To Sedna, MODEL_URL and MODEL_NAME are also where a first model will be saved.
        return super()._stored_model(must_exist=False) if self.model_save_path else None

    def _can_load(self, location: str) -> bool:
        return bool(self.methods.load) or location.endswith(".safetensors")

    def _load(self, location: str, options: Mapping[str, Any], *, weights_only: bool) -> None:
        require_model(location)
        load = self.methods.load_weights if weights_only else self.methods.load
        if load.is_own and not _takes_a_path(load):
            with model_files.fetched(location) as path, self.scope():
                load(**accepted(load, {"model_url": str(path), **options}))
        elif load or location.endswith(".safetensors"):
            super()._load(location, options, weights_only=weights_only)
        else:
            LOGGER.warning("The estimator has no load(), so %s is left for it to read.", location)
        self.has_load = True


def require_model(location: str) -> None:
    if not model_files.exists(location):
        raise MissingModelError(f"There is no model at {location}. Check MODEL_URL and MODEL_NAME.")


def _as_taken_by(method: Method, data: Any) -> Any:
    """Return a data set in the form that one of the estimator's methods, such as `train`, expects.

    A method that the user wrote gets `data` unchanged. For a default method that sedna_like
    supplies, a Sedna `BaseDataSource` is converted to a `DataSource`.
    """
    if isinstance(data, BaseDataSource) and not method.is_own:
        return DataSource(data.x, data.y if data.y is not None and len(data.y) else None)
    return data


def _takes_a_path(load: Any) -> bool:
    parameters = inspect.signature(load).parameters.values()
    return any(p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters)

"""The backend for any estimator, and the base of those for a framework."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from sedna_like.backend import model_files
from sedna_like.backend.calling import accepted, instantiate, named, takes_validation_data
from sedna_like.backend.estimator import Estimator
from sedna_like.backend.fitting import Form, MisfitError, fitted, forms_of
from sedna_like.backend.locator import Locator
from sedna_like.backend.methods import Method, Methods
from sedna_like.backend.settings import BackendSettings, chosen_settings
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.storage.stored_weights import read_weights
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)


class BackendBase:
    """Builds an estimator, given as a class, a function or an instance, and calls it.

    The stored model is `fine_tune_from`, or else `model_name` in the folder `model_save_path`. It
    is loaded at most once, and never over weights that were set or trained. With
    `fine_tune=False`, only `predict` and `evaluate` load it. `settings` are those of
    `BackendSettings`.

    A backend for another framework overrides `supports`, `construct`, `defaults_for` and `scope`.
    """

    framework = ""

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
        if model_name is None and model_save_path and model_files.is_file(str(model_save_path)):
            model_save_path, model_name = os.path.split(str(model_save_path))
        self.model_save_path = model_save_path
        self.model_name = model_name
        self.has_load = False
        """Whether the weights have been loaded, set or trained."""
        self._recipe = estimator
        self._schema = Schema()
        self._built: Methods | None = None
        self._forms: list[Form] = []
        if not self.framework and (
            idle := chosen_settings(self.settings).keys() - {"fine_tune_from"}
        ):
            logger.warning("Without a framework, %s has no effect.", ", ".join(sorted(idle)))

    @classmethod
    def supports(cls, estimator: Any) -> bool:
        """Say whether this backend can run `estimator`: a class, a function or an instance."""
        return True

    def construct(self, recipe: Any, schema: Schema, seed: int) -> Any:
        """Make the estimator from the class, function or instance that was given."""
        with self.scope():
            estimator = instantiate(recipe, schema=schema)
        if isinstance(estimator, Estimator):
            estimator.schema = schema
        return estimator

    def defaults_for(self, estimator: Any) -> Any:
        """Return an object whose methods stand in for those that `estimator` lacks."""
        return None

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context in which the estimator runs."""
        return nullcontext()

    def close(self) -> None:
        """Free what the backend holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def estimator(self) -> Any:
        """The estimator, built on first use."""
        return self._methods.estimator

    def build(self, schema: Schema | None = None, *, seed: int = 0, data: Any = None) -> None:
        """Build the estimator for `schema`, unless that has been done.

        `seed` decides its first weights, and `data` the input shape of a model that declares none.
        """
        schema, kept = schema or self._schema, None
        if self._built is None or schema != self._schema:
            kept = self.get_weights() if self.has_load else None
            estimator = self.construct(self._recipe, schema, seed)
            self._built = Methods(estimator, self.defaults_for(estimator))
            self._schema, self._forms = schema, []
        if data is not None:
            self._adapt_to(data, seed)
        if kept is not None:
            self.set_weights(kept)

    def train(self, train_data: Any, valid_data: Any = None, **hyperparameters: Any) -> Any:
        train = self._methods.require("train")
        self._adapt_to(train_data)
        if self.fine_tune:
            self.finetune()
        self.has_load = True
        keywords = accepted(train, hyperparameters)
        with self.scope():
            if takes_validation_data(train, keywords):
                return train(train_data, valid_data, **keywords)
            return train(train_data, **keywords)

    def evaluate(self, data: Any, **options: Any) -> Any:
        evaluate = self._methods.require("evaluate")
        self._adapt_to(data)
        self.finetune()
        with self.scope():
            return evaluate(data, **named(evaluate, options))

    def predict(self, data: Any, **options: Any) -> Any:
        predict = self._methods.require("predict")
        self.finetune()
        with self.scope():
            return predict(data, **(options and accepted(predict, options)))

    @staticmethod
    def parse_kwargs(func: Method, /, **keywords: Any) -> dict[str, Any]:
        """Keep the keywords that `func` names, or all of them if it takes `**kwargs`."""
        return accepted(func, keywords)

    def takes(self, name: str) -> bool:
        """Say whether the estimator's `train` names this parameter. `**kwargs` does not count."""
        return bool(named(self._methods.require("train"), {name: None}))

    def unused(self, hyperparameters: Mapping[str, Any]) -> list[str]:
        """Name the hyperparameters that neither `train` nor `evaluate` takes."""
        taken = accepted(self._methods.require("train"), hyperparameters)
        if evaluate := self._methods.find("evaluate"):
            taken |= named(evaluate, hyperparameters)
        return sorted(hyperparameters.keys() - taken.keys())

    def get_weights(self) -> list[Array]:
        """Return the weights that training would start from."""
        if self.fine_tune:
            self.finetune()
        return self._present_weights()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Take arrays or nested lists. Unless every tensor fits, none is changed."""
        if isinstance(weights, Mapping | str) or not hasattr(weights, "__len__"):
            raise InputError(f"The weights are a {type(weights).__name__}. Give a list of arrays.")
        arrays = None
        with suppress(MisfitError):
            arrays = fitted(weights, self._forms)
        if not arrays:
            # Only now is it worth a copy of the model: it may be unseen, or have grown since.
            forms = forms_of(self._present_weights()) if self._methods.find("get_weights") else []
            arrays = fitted(weights, forms) if forms else [np.asarray(each) for each in weights]
            self._forms = forms
        self._call("set_weights", arrays)
        self.has_load = True

    def weight_roles(self) -> list[str] | None:
        """Return each tensor's role, or None if they are not known."""
        methods = self._methods
        if not methods.find("weight_roles"):
            return None
        roles = list(self._call("weight_roles"))
        if methods.own("get_weights") and not methods.own("weight_roles"):
            # The model's roles hold only if the estimator hands out the model's tensors.
            with self.scope():
                of_model = methods.defaults.get_weights()
            if [w.shape for w in of_model] != [w.shape for w in self._present_weights()]:
                return None
        return roles

    def get_state(self) -> dict[str, Array]:
        """Return what the estimator carries between rounds, beyond its weights."""
        state = self._call("get_state") if self._methods.find("get_state") else {}
        return {name: np.array(value, order="C") for name, value in state.items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        if state:
            self._call("set_state", {name: value.copy() for name, value in state.items()})

    def check_save_path(self, path: str | Path) -> None:
        """Raise `InputError` if `save` would refuse this name, before a job is spent on it."""
        suffixes = (*self._methods.suffixes, ".safetensors")
        if not self._methods.own("save") and not self._locator.target(path).endswith(suffixes):
            raise InputError(
                f"Cannot save to {path}: {type(self.estimator).__name__} has no save(path) of its "
                f"own. Define it, or give a name that ends in {' or '.join(suffixes)}."
            )

    def save(self, model_url: str | Path = "", model_name: str | None = None) -> str:
        """Save to a path or s3://, and return where. The name's ending decides the format."""
        location = self._locator.target(model_url, model_name)
        self.check_save_path(location)
        if self.fine_tune and not self.has_load and self._stored_model(must_exist=False):
            self.finetune()
        if location.endswith(".safetensors"):
            with model_files.published(location) as draft:
                model_files.write_safetensors(self._present_weights(), draft)
        elif self._methods.own("save") and (path := model_files.local_path(location)):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._call("save", str(path))
        else:
            with model_files.published(location) as draft:
                self._call("save", str(draft))
        return location

    def load(
        self, model_url: str | Path = "", model_name: str | None = None, **options: Any
    ) -> None:
        """Restore all that a file holds of the training state. On an error, nothing changes."""
        self._load(self._locator.source(model_url, model_name), ("load", "load_weights"), options)

    def load_weights(self, model_url: str | Path = "", model_name: str | None = None) -> None:
        """Like `load`, but leave the optimiser and the seeds as they are."""
        self._load(self._locator.source(model_url, model_name), ("load_weights", "load"), {})

    def finetune(self) -> None:
        """Load the stored model's weights, unless weights have been loaded, set or trained."""
        if not self.has_load and (location := self._stored_model(bool(self.model_name))):
            self.load_weights(location)

    def model_info(
        self, model: str | Path, relpath: str | Path | None = None, result: Any = None
    ) -> list[dict[str, Any]]:
        """Describe a saved model as Sedna reports it, with its place relative to `relpath`."""
        url = os.path.relpath(model, relpath) if relpath else str(model)
        return [{"format": Path(model).suffix.removeprefix("."), "url": url, "metrics": result}]

    @property
    def _methods(self) -> Methods:
        if self._built is None:
            self.build()
        assert self._built is not None
        return self._built

    def _call(self, name: str, *arguments: Any) -> Any:
        method = self._methods.require(name)
        with self.scope():
            return method(*arguments)

    def _adapt_to(self, data: Any, seed: int = 0) -> None:
        """Give weights to a model that needs to see data first."""

    def _present_weights(self) -> list[Array]:
        weights = self._call("get_weights")
        if not isinstance(weights, list | tuple):
            raise InputError(
                f"get_weights() returned a {type(weights).__name__}. Return a list of NumPy arrays."
            )
        arrays = [np.asarray(tensor) for tensor in weights]
        self._forms = self._forms or forms_of(arrays)
        return arrays

    @property
    def _locator(self) -> Locator:
        file_name = self.model_name or self._methods.file_name
        return Locator(self.model_save_path, file_name, self.settings.fine_tune_from)

    def _stored_model(self, must_exist: bool) -> str | None:
        if not (self.settings.fine_tune_from or self.model_save_path or self.model_name):
            return None
        location = self._locator.source()
        is_needed = must_exist or self.settings.fine_tune_from
        return location if is_needed or model_files.exists(location) else None

    def _load(self, location: str, names: tuple[str, str], options: Mapping[str, Any]) -> None:
        if not model_files.exists(location):
            raise InputError(
                f"There is no model at {location}. Check the location. "
                "To train from fresh weights, name no model."
            )
        methods = self._methods
        if location.endswith(".safetensors") or model_files.is_round(location):
            with model_files.explained_loading(location):
                self.set_weights(read_weights(location))
            return
        load = methods.require(*names)
        guard = self._undone_on_error() if methods.own(*names) else nullcontext()
        explained = model_files.explained_loading(location)
        with model_files.fetched(location) as path, explained, guard, self.scope():
            load(str(path), **accepted(load, options))
        self.has_load = True

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """An estimator's own `load` may fail half-way, or take in another model's tensors."""
        before: list[Array] = []
        # An estimator may have no weights to give until it has loaded some.
        with suppress(Exception):
            before = [tensor.copy() for tensor in self._present_weights()]
        try:
            yield
            if before:
                fitted(self._present_weights(), forms_of(before))
        except BaseException:
            if before:
                self._call("set_weights", before)
            raise

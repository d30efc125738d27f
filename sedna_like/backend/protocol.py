"""Look up an estimator's methods, choose the arguments for them, and parse their results."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sedna_like.backend.tensors import Form, LiveTensor, MisfitError, Tensor, fitted, mark_local
from sedna_like.errors import SetupError, printable
from sedna_like.metrics.formulas import Floats
from sedna_like.metrics.statistics import (
    MAX_SUMS,
    Metric,
    Statistics,
)
from sedna_like.weights.layout import LOCAL, Array

if TYPE_CHECKING:
    from sedna_like.backend.base import BackendBase

logger = logging.getLogger(__name__)


class ModelWrapper:
    """The base class of the adapters that give a framework's model default estimator methods.

    A subclass defines `get_weights`, `save` and whichever other methods of `Estimator` its
    framework can supply. A backend calls those where the user's estimator has none of its own. The
    members of this base class describe the model, such as its tensors' names. By default they
    return None or an empty value.
    """

    suffixes: tuple[str, ...] = ()
    """The file extensions in which this model can be saved, with the default first."""
    framework = ""
    """The ML framework of the wrapped model: "pytorch", or "" for any other, such as Keras. Weights
    cannot be exchanged between these two groups, because PyTorch stores its kernels transposed."""

    def weight_names(self) -> list[str] | None:
        """Return a unique name for each tensor, in the order of `get_weights`."""
        return None

    def live_weights(self) -> list[LiveTensor] | None:
        """Return the tensors of `get_weights` without reading them, if the framework allows that.

        `set_weights` must then skip any `LiveTensor`, and must never write to an array it is given.
        """
        return None

    def selectors(self) -> list[set[str]] | None:
        """Return, for each weight tensor, the layer, class and tensor names that refer to it.

        An estimator lists such names in `local_layers` to keep those tensors at its site.
        """
        return None

    def preprocessing_layers(self) -> list["PreprocessingLayer"]:
        """Describe the layers that must hold the same vocabulary or statistics at every site."""
        return []

    def keep_frozen(self, names: set[str]) -> None:
        """Take the tensors with these `names` to be frozen, where their role was only inferred."""

    def shows_training(self) -> bool:
        """Return whether the model bears signs of training, such as an optimiser's step count."""
        return False

    def with_statistics(self, logs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return training `logs` with each of the model's own metrics as a `Metric` object.

        A `Metric` holds the sums behind its value, so that it can be pooled across sites.
        """
        return logs

    def build_for_file(self, location: str) -> None:
        """Create an unbuilt model's weights, from the input shapes that a saved file records."""

    def safetensors_metadata(self) -> dict[str, str] | None:
        """Return the metadata, such as input shapes, to save in the model's .safetensors file.

        `build_for_file` reads it to create the weights of an unbuilt model.
        """
        return None


@dataclass(frozen=True)
class PreprocessingLayer:
    """A layer that holds a vocabulary, bin boundaries or statistics that training never changes."""

    name: str
    digest: str
    """A hash of the preprocessing layer's vocabulary, bin boundaries or statistics. Hashes are
    compared to check that all sites preprocess their data in the same way."""
    is_adapted: bool
    """Whether the layer's vocabulary, bins or statistics were fitted to data by Keras's `adapt`, as
    opposed to being passed to its constructor."""
    positions: tuple[int, ...]
    """The indices of this layer's tensors in the model's list of weights. A vocabulary is not a
    weight tensor, so it has no index here."""


@dataclass(frozen=True)
class Method:
    """A callable wrapper of one estimator method, which is falsy if the estimator lacks it."""

    missing: str
    """The start of the error message that is raised if this method is called but the estimator does
    not define it, such as "Net has no train()"."""
    function: Callable[..., Any] | None = None
    is_own: bool = False
    """Whether the user wrote this estimator method, as opposed to it being a package default."""

    def __bool__(self) -> bool:
        return self.function is not None

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._required()(*arguments, **keywords)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._required())

    def takes(self, parameter: str) -> bool:
        """Return whether the method has a parameter of this name. `**kwargs` does not count."""
        return bool(named(self, {parameter: None}))

    def _required(self) -> Callable[..., Any]:
        if self.function is None:
            raise SetupError(f"{self.missing}. Define it.")
        return self.function


class EstimatorMethods:
    """An estimator's resolved methods (`train`, `save` and so on), and its weights' metadata.

    Each method is the user's own if there is one. Otherwise it comes from `defaults`, which is what
    the backend's `defaults_for` returned, or is inherited from a ready-made estimator. Call them
    within the backend's `scope()`.

    Args:
        own_files: If false, `save` and `load` come from `defaults` even if the estimator has them.
    """

    def __init__(self, estimator: Any, defaults: Any = None, *, own_files: bool = True) -> None:
        self.estimator, self._defaults = estimator, defaults
        self.wrapper = defaults if isinstance(defaults, ModelWrapper) else ModelWrapper()
        self.framework = self.wrapper.framework
        self.train = self.resolve("train")
        self.evaluate = self.resolve("evaluate")
        self.predict = self.resolve("predict")
        self.get_weights = self.resolve("get_weights")
        self.set_weights = self.resolve("set_weights")
        self.weight_roles = self.resolve("weight_roles")
        self.get_state = self.resolve("get_state")
        self.set_state = self.resolve("set_state")
        self.save = self.resolve("save", own=own_files)
        self.load = self.resolve("load", "load_weights", own=own_files)
        self.load_weights = self.resolve("load_weights", "load", own=own_files)
        suffixes = getattr(defaults, "suffixes", ())
        self.suffixes: tuple[str, ...] = tuple(dict.fromkeys((*suffixes, ".safetensors")))
        """The file extensions that the estimator can be saved in if the user has written no `save`
        method, with the default first."""
        self.names_safetensors = ".safetensors" in suffixes
        """Whether the estimator's .safetensors files key each tensor by its name, as for a PyTorch
        model. If false, they key each tensor by its index in `get_weights()`."""
        self._forms: list[Form] = []

    def resolve(self, *names: str, own: bool = True) -> Method:
        """Look up an estimator method that may have any of several `names`, tried in order.

        A method that the user wrote is preferred to the backend's default, unless `own` is false.
        If there is neither, the returned `Method` is falsy.
        """
        missing = f"{type(self.estimator).__name__} has no {names[0]}()"
        for name in names if own else ():
            if has_own(self.estimator, name):
                return Method(missing, getattr(self.estimator, name), is_own=True)
        for owner in (self._defaults, self.estimator):
            for name in names:
                found = getattr(owner, name, None)
                # The methods of `Estimator` itself only say that they are missing.
                if callable(found) and getattr(found, "__qualname__", "") != f"Estimator.{name}":
                    return Method(missing, found)
        return Method(missing)

    def without_own_files(self) -> "EstimatorMethods":
        """Return a copy of this `EstimatorMethods` that ignores any user-written `save` or `load`.

        The copy saves and loads the model with the backend's default methods instead.
        """
        return EstimatorMethods(self.estimator, self._defaults, own_files=False)

    def unused(self, hyperparameters: Mapping[str, Any]) -> list[str]:
        """Return the names of the hyperparameters that neither `train` nor `evaluate` takes."""
        taken = accepted(self.train, hyperparameters)
        if self.evaluate:
            taken |= named(self.evaluate, hyperparameters)
        return sorted(hyperparameters.keys() - taken.keys())

    def read_weights(self) -> list[Array]:
        """Call `get_weights`, and return its result as a list of NumPy arrays."""
        weights = self.get_weights()
        if not isinstance(weights, list | tuple):
            raise SetupError(
                f"get_weights() returned a {type(weights).__name__}. Return a list of NumPy arrays."
            )
        return [np.asarray(tensor) for tensor in weights]

    def live_weights(self) -> list[LiveTensor] | None:
        """Return the model's tensors unread, or None if only `get_weights` can give the weights."""
        is_own = self.get_weights.is_own or self.set_weights.is_own
        return None if is_own else self.wrapper.live_weights()

    def tensors(self) -> Sequence[Tensor]:
        """Return the estimator's weights, without copying them where that can be avoided."""
        return self.live_weights() or self.read_weights()

    def write_weights(self, weights: Sequence[Any]) -> None:
        """Validate `weights`, and pass them to the estimator's `set_weights`.

        Each array must have the shape of the model's corresponding tensor, and is cast to that
        tensor's dtype.
        """
        if isinstance(weights, Mapping | str) or not hasattr(weights, "__len__"):
            raise SetupError(f"The weights are a {type(weights).__name__}. Give a list of arrays.")
        arrays = None
        with suppress(MisfitError):
            arrays = fitted(weights, self._forms)
        if not arrays:
            # Reading the shapes may copy the model, so it is done only at first or after a misfit.
            self._forms = forms = self.forms() if self.get_weights else []
            arrays = fitted(weights, forms) if forms else [np.asarray(each) for each in weights]
        self.set_weights(arrays)

    def forms(self) -> list[Form]:
        """Return the shape, the dtype and the name of each of the estimator's tensors."""
        weights = self.tensors()
        names = self.weight_names() or [""] * len(weights)
        return [Form(w.shape, w.dtype, name) for w, name in zip(weights, names, strict=True)]

    def weight_names(self) -> list[str] | None:
        """Return a name for each tensor of `get_weights`, or None if the framework gives none."""
        names = self.wrapper.weight_names()
        return names if names and self._gives_the_models_weights() else None

    def roles(self) -> list[str] | None:
        """Return each weight tensor's role, such as "trainable" or "local", or None if unknown.

        The tensors that the estimator's `local_layers` names get the role "local".
        """
        are_known = self.weight_roles.is_own or (
            self.weight_roles and self._gives_the_models_weights()
        )
        return self.with_local_layers(list(self.weight_roles()) if are_known else None)

    @property
    def upload_frozen(self) -> bool:
        """Whether a job sends and stores the frozen tensors, or only compares their digests."""
        setting = getattr(self.estimator, "upload_frozen", True)
        if not isinstance(setting, bool):
            raise SetupError(f"upload_frozen is {setting!r}. Give True or False.")
        return setting

    def with_local_layers(self, roles: list[str] | None) -> list[str] | None:
        """Return the weight tensors' `roles`, with "local" for each that must stay at the site.

        Those are the tensors that the estimator lists in `local_layers`. Raises `InputError` if
        they cannot be identified, since they would then be sent to the aggregator.
        """
        if not (local_layers := getattr(self.estimator, "local_layers", None)):
            return roles
        selectors = self.wrapper.selectors()
        if selectors is None and LOCAL in (roles or ()):
            return roles  # The estimator has applied the attribute itself.
        if selectors is None or roles is None or len(roles) != len(selectors):
            raise SetupError(
                "local_layers cannot be applied, because get_weights() does not return the tensors "
                "of a Keras 3 or PyTorch model. Give those tensors the role 'local' in "
                "weight_roles() instead."
            )
        return mark_local(roles, local_layers, selectors)

    def layer_digests(self) -> dict[str, str]:
        """Map each preprocessing layer's name to a hash of its vocabulary, bins or statistics.

        The hashes show whether all sites preprocess their data in the same way. A layer is left out
        if all its weights are local, that is, never sent to the aggregator.
        """
        return {layer.name: layer.digest for layer in self._shared_preprocessing()}

    def adapted_layers(self) -> list[str]:
        """Return the names of the preprocessing layers that Keras's `adapt` has fitted to data.

        A layer is left out if all its weights are local, that is, never sent to the aggregator.
        """
        return [layer.name for layer in self._shared_preprocessing() if layer.is_adapted]

    def _shared_preprocessing(self) -> list[PreprocessingLayer]:
        """Return the model's preprocessing layers that must be identical at every site.

        A layer is left out if all its weights are local, that is, never sent to the aggregator.
        """
        layers = self.wrapper.preprocessing_layers()
        roles = self.roles() if layers and self._gives_the_models_weights() else None
        local = {position for position, role in enumerate(roles or ()) if role == LOCAL}
        return [each for each in layers if not (each.positions and local >= set(each.positions))]

    def _gives_the_models_weights(self) -> bool:
        """Return whether the estimator's `get_weights` returns exactly its model's weight tensors.

        A user-written `get_weights` may add, omit or reorder tensors. Only shapes are compared.
        """
        if not (self.get_weights.is_own and hasattr(self._defaults, "get_weights")):
            return True
        of_model = self._defaults.get_weights()
        return [w.shape for w in of_model] == [w.shape for w in self.read_weights()]


def has_own(estimator: Any, method: str) -> bool:
    """Return whether `estimator` has a user-written method whose name is `method`.

    A method that it inherits from one of this package's base classes does not count.
    """
    found = getattr(estimator, method, None)
    home = getattr(found, "__module__", None) or ""
    return callable(found) and not home.startswith(f"{__package__}.")


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Filter the keyword arguments `offered` down to those that `function` accepts.

    If `function` takes `**kwargs`, all are kept.
    """
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return dict(offered)
    return named(function, offered)


def named(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Filter the keyword arguments `offered` down to those that `function` declares by name.

    A `**kwargs` parameter does not count.
    """
    parameters = inspect.signature(function).parameters.values()
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return {name: value for name, value in offered.items() if name in names}


def takes_validation_data(train: Callable[..., Any], keywords: Mapping[str, Any]) -> bool:
    """Return whether `train`'s second parameter is for validation data, not a hyperparameter."""
    parameters = list(inspect.signature(train).parameters.values())
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters[:2]):
        return True
    return any(
        second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
        and (second.default is None or second.default is second.empty)
        and second.name not in keywords
        for second in parameters[1:2]
    )


def is_unbuilt(estimator: Any) -> bool:
    """Return whether `estimator` is a class or a factory function, as opposed to an instance."""
    return isinstance(estimator, type | partial) or inspect.isroutine(estimator)


def instantiate(estimator: Any, **offered: Any) -> Any:
    """Create an estimator by calling its class or factory function.

    Of the keywords `offered`, it is passed those for which it has a parameter. An estimator that is
    already an instance is returned unchanged.
    """
    return estimator(**named(estimator, offered)) if is_unbuilt(estimator) else estimator


def takes_session(estimator: Any) -> bool:
    """Return whether an estimator's class, factory or `build()` takes a TensorFlow `sess`."""
    makers = (estimator, getattr(estimator, "build", None)) if is_unbuilt(estimator) else ()
    return any(callable(maker) and named(maker, {"sess": None}) for maker in makers)


def read_result(
    result: Any, method: str, backend: "BackendBase | None" = None, *rows: int | None
) -> tuple[dict[str, float], dict[str, Statistics]]:
    """Parse what an estimator's `train` or `evaluate` returned into two dicts, by metric name.

    The first dict has each metric's value as a finite float. The second has, for each value that is
    a `Metric`, its `Statistics`: the sums from which the metric is pooled across sites.

    A list from `train` is read as one value per epoch, and the last is used. Any other array is
    replaced by its mean, since it may hold one value per row.

    Args:
        result: A dict, a Keras `History` or None.
        method: The method that returned `result`, "train" or "evaluate".
        backend: The backend that has just run `method`. Its model may hold more statistics.
        rows: The row counts of the data that `method` was given. A list of such a length is read as
            one value per row, not per epoch.
    """
    logs = {} if result is None else getattr(result, "history", result)
    if not isinstance(logs, Mapping):
        raise SetupError(f"{method}() returned a {type(logs).__name__}. Return a dict of metrics.")
    if backend:
        logs = backend.methods.wrapper.with_statistics(logs)
    values: dict[str, float] = {}
    statistics: dict[str, Statistics] = {}
    for key, given in logs.items():
        # A name with a lone surrogate could be neither sent nor stored.
        name = printable(str(key))
        if isinstance(given, list) and given:
            is_by_row = len(given) in (*rows, logs.get("num_samples"))
            if hasattr(result, "history") or (method == "train" and not is_by_row):
                given = given[-1]
        numbers = _numbers(given)
        if numbers.ndim > 1:
            _warn_once(f"{method}() returns {name} as a table, which is left out.")
        elif (finite := numbers[np.isfinite(numbers)]).size:
            values[name] = float((finite / finite.size).sum())
            if isinstance(given, Metric):
                statistics[name] = given.statistics
    return values, _bounded(statistics)


def _numbers(given: Any) -> Floats:
    try:
        if np.ndim(given) == 0:
            return np.array(math.nan if isinstance(given, str) else float(given))
        return np.asarray(given).astype(np.float64, casting="safe")
    except (TypeError, ValueError):
        return np.empty(0)


def _bounded(statistics: dict[str, Statistics]) -> dict[str, Statistics]:
    kept, room = {}, MAX_SUMS
    for name, each in sorted(statistics.items(), key=lambda item: item[1].size):
        room -= each.size
        if room < 0:
            _warn_once(
                f"The statistics of {name} are past the limit of {MAX_SUMS:,} numbers, so it is "
                "a mean of sites. Give it fewer thresholds or classes."
            )
        elif each.is_valid():
            kept[name] = each
    return kept


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", printable(message))

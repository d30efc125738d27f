"""The base classes of estimators, which are users' models with their training code.

`Estimator` is the general interface. `ReadyMadeEstimator` holds what `KerasEstimator` and
`TorchEstimator` have in common.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from sedna_like.backend import saving
from sedna_like.backend.protocol import EstimatorMethods
from sedna_like.backend.tensors import fitted
from sedna_like.data import Schema
from sedna_like.errors import InputError, SetupError
from sedna_like.privacy.dpsgd import PrivateTraining
from sedna_like.settings.checks import check_count
from sedna_like.weights.layout import Array

MAX_EPOCHS = 1_000_000
MAX_BATCH_SIZE = 2**31 - 1
PREDICTION_BATCH_SIZE = 128


class Estimator:
    """The interface of a user's model: train, evaluate, predict, and get or set its weights.

    Subclassing is optional: any object serves, and a method is needed only if it is called. The
    following optional methods are used too where they exist:

    - `weight_roles()` gives "trainable", "statistic", "integer", "frozen" or "local" for each
      tensor. A local tensor is never sent to the aggregator.
    - `save(path)` and `load(path)` use the estimator's own file format.
    - `load_weights(path)` takes the place of `load` for fine-tuning.
    - `get_state()` and `set_state(state)` give and take a dict of arrays: whatever, beyond the
      weights, is carried from one round to the next.
    """

    schema: Schema = Schema()
    """The input columns and class names that all sites of the job share. An estimator's constructor
    also receives them if it has a `schema` parameter."""

    def train(self, train_data: Any, valid_data: Any = None) -> Mapping[str, Any] | None:
        """Train the model on `train_data` for one round, and return a dict of metrics.

        In your override, add a parameter for each hyperparameter that you want to receive. You may
        also add `round_number` and `seed`, which every job supplies. Include the number of rows
        trained on as `num_samples`, unless `train_data` is a `DataSource` and you used all its
        rows.
        """
        raise self._missing("train")

    def evaluate(self, data: Any) -> Mapping[str, Any] | None:
        """Evaluate the model on `data`, and return a dict of metrics.

        Include the number of rows evaluated as `num_samples`. It may be left out if `data` is a
        `DataSource` and you used all its rows.
        """
        raise self._missing("evaluate")

    def predict(self, data: Any) -> Any:
        """Return the model's outputs for a batch of inputs."""
        raise self._missing("predict")

    def get_weights(self) -> list[Array]:
        """Return the model's tensors, always with the same order, shapes and dtypes."""
        raise self._missing("get_weights")

    def set_weights(self, weights: Sequence[Array]) -> None:
        """Replace the model's tensors. A worker passes copies, which the estimator may keep."""
        raise self._missing("set_weights")

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {method}(). Define it.")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The validated hyperparameters of one training round, such as epochs and batch size.

    `ReadyMadeEstimator.train` documents each field.
    """

    epochs: int = 1
    batch_size: int = 32
    learning_rate: float | None = None
    proximal_mu: float = 0.0
    shuffle: bool = True
    class_weight: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    round_number: int = 1

    def __post_init__(self) -> None:
        check_count(self.epochs, "epochs", 1, MAX_EPOCHS)
        check_batch_size(self.batch_size)
        _check_factor(self.proximal_mu, "proximal_mu")
        if self.learning_rate is not None:
            _check_factor(self.learning_rate, "learning_rate")

    @classmethod
    def of(cls, offered: Mapping[str, Any], classes: Sequence[str]) -> Self:
        """Create `Hyperparameters` from the dict `offered`, ignoring keys that are not fields.

        If `class_weight` has class names as keys, each is replaced by its index in `classes`.
        """
        given = {each.name: offered[each.name] for each in fields(cls) if each.name in offered}
        given["class_weight"] = _by_class_number(offered.get("class_weight"), classes)
        return cls(**given)


class ReadyMadeEstimator(Estimator):
    """The base class of `KerasEstimator` and `TorchEstimator`, which have built-in training loops.

    The user's subclass defines `build()` to return the model, and inherits the methods that train,
    evaluate, save and load it.

    Each round starts from a fresh optimiser and from seeds derived from the round's seed, so its
    result depends only on the starting weights, the data and the seed.
    """

    keep_optimizer = False
    """Whether the optimiser's state, such as Adam's moments, carries over to the next round."""

    local_layers: tuple[str, ...] = ()
    """The parts of the model whose weights stay at the site and are never aggregated. Each entry is
    a layer's name, a layer class's name, or one tensor, such as "head/bias" in Keras and
    "head.bias" in PyTorch."""

    upload_frozen = True
    """Whether the job sends and stores the model's frozen tensors, once. If false, `build()` must
    give them the same values at every site, as by loading a pretrained model. The sites compare
    them by digest, and a round can be loaded only into an estimator that has them too."""

    _has_learnt = False
    """Whether the model's initial weights have been replaced, by training, loading or setting."""

    _given: Any
    """The Keras model or PyTorch module that the user passed in place of an estimator. The
    attribute exists only on an estimator that was created to wrap such a model."""

    def build(self) -> Any:
        """Return a compiled Keras model, or an `nn.Module` for a `TorchEstimator`.

        `self.schema` holds the job's columns and classes.
        """
        if not hasattr(self, "_given"):
            raise self._missing("build")
        return self._given

    def train(
        self,
        train_data: Any,
        valid_data: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        learning_rate: float | None = None,
        proximal_mu: float = 0.0,
        shuffle: bool = True,
        class_weight: Mapping[int | str, float] | None = None,
        seed: int | None = None,
        round_number: int = 1,
    ) -> dict[str, Any]:
        """Train the model for one round, and return the last epoch's metrics.

        The result also has `num_samples`, the number of rows in that epoch.

        Args:
            train_data: A `DataSource`, `(x, y)`, `(x, y, sample_weight)` or a PyTorch `Dataset`. It
                may also be batched already: a list of such tuples, a `tf.data.Dataset`, a
                `PyDataset` or a `DataLoader`.
            valid_data: Not used here. A worker passes it to `evaluate`.
            epochs: The number of passes over the data.
            batch_size: The number of rows in a step. It is ignored for data that is batched
                already.
            learning_rate: Replaces the optimiser's learning rate, for this call only.
            proximal_mu: Adds FedProx's term, (mu / 2) * ||w - w at the start of this call||^2, to
                what is minimised, but not to the loss that is reported.
            shuffle: Take the rows in a new order in every epoch. Batched data keeps its own order.
            class_weight: Maps a class's index or name to a factor on the loss of that class's rows,
                or of its pixels in a segmentation mask.
            seed: Decides the order of the rows and the noise of random layers. Without it, the
                random generators continue from their current state.
            round_number: The number of this round, from 1. A Keras learning-rate schedule continues
                as if each earlier round had taken as many steps as this one.
        """
        self._has_learnt = True
        return self._train(train_data, Hyperparameters.of(locals(), self.schema.classes))

    def evaluate(self, data: Any, *, batch_size: int = 32) -> dict[str, Any]:
        """Return the loss and the metrics on `data`, and its number of rows as `num_samples`."""
        check_batch_size(batch_size)
        return self._evaluate(data, batch_size)

    def predict(self, data: Any, *, batch_size: int = PREDICTION_BATCH_SIZE) -> Any:
        """Return the model's predictions as arrays. `data` is its inputs, or a `DataSource`."""
        return self._wrapper.predict(data, batch_size=batch_size)

    def get_weights(self) -> list[Array]:
        """Return the model's weights, without optimiser state. Tied weights are listed once."""
        return list(self._wrapper.get_weights())

    def set_weights(self, weights: Sequence[Array]) -> None:
        """Replace the model's weights with the arrays in `weights`.

        If their number or a shape differs from the model's, or a value cannot be cast to the
        model's dtype, raise an error and change nothing.
        """
        weights = fitted(weights, self._wrapper.forms())
        if not self._has_learnt:
            self._has_learnt = not all(map(np.array_equal, weights, self._wrapper.get_weights()))
        self._wrapper.set_weights(weights)

    def weight_roles(self) -> list[str]:
        """Return each weight tensor's role in aggregation, such as "trainable" or "local".

        All tensors of a frozen layer are "frozen", even its running statistics.
        """
        return self._methods().with_local_layers(self._wrapper.weight_roles()) or []

    def save(self, path: str | Path) -> None:
        """Save the model to a local path or an s3:// URL, in the format of its file extension.

        A Keras model is saved as .keras, .weights.h5, .h5 or .ckpt, with its optimiser and seeds. A
        PyTorch module's `state_dict` is saved as .pt. For either, a .safetensors file holds only
        the weights.
        """
        saving.save(self._methods(), str(path))

    def load(self, path: str | Path) -> None:
        """Load a saved model file, or a job's checkpoint. On an error, nothing changes."""
        saving.load(self._methods(), str(path), {})
        self._has_learnt = True

    @classmethod
    def _around(cls, model: Any) -> Self:
        """Create an estimator that wraps an existing Keras model or PyTorch module, `model`."""
        estimator = cls()
        estimator._given = model
        return estimator

    @cached_property
    def _wrapper(self) -> Any:
        """The `ModelWrapper` that runs the model's predictions, and saves and loads its weights."""
        raise NotImplementedError

    def _methods(self) -> EstimatorMethods:
        # Skip a subclass's own save and load, which may be calling these through super().
        return EstimatorMethods(self, self._wrapper, own_files=False)

    def _build_for(self, data: Any, seed: int = 0) -> None:
        """Create the model's weights if it has none yet, inferring its input shapes from `data`."""
        raise NotImplementedError

    def _train(self, data: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
        raise NotImplementedError

    def _evaluate(self, data: Any, batch_size: int) -> dict[str, Any]:
        raise NotImplementedError

    def _private_training(self, data: Any) -> PrivateTraining:
        """Return the object that trains the model on `data` by DP-SGD."""
        raise NotImplementedError


def check_batch_size(batch_size: object) -> None:
    check_count(batch_size, "batch_size", 1, MAX_BATCH_SIZE)


def _by_class_number(class_weight: object, classes: Sequence[str]) -> dict[int, float]:
    """Validate `class_weight`, and return it keyed by class index instead of by class name."""
    if class_weight is None:
        return {}
    if not isinstance(class_weight, Mapping):
        raise InputError(f"class_weight is {class_weight!r}. Give a dict such as {{0: 1, 1: 9}}.")
    by_number = {}
    for key, weight in class_weight.items():
        # A number may arrive as text, since JSON has no other keys.
        number = str(classes.index(key) if key in classes else key)
        if not number.isdecimal() or (classes and int(number) >= len(classes)):
            names = f", or one of {', '.join(classes)}" if classes else ""
            raise InputError(f"class_weight has the key {key!r}. Give a class's number{names}.")
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"class_weight has {weight!r} for {key!r}. Give a number, 0 or more.")
        by_number[int(number)] = float(weight)
    return by_number


def _check_factor(value: object, name: str) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise SetupError(f"{name} is {value!r}. Give a number that is 0 or more.")

"""The training and evaluation loops of `TorchEstimator`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from sedna_like import metrics
from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.protocol import named
from sedna_like.backend.structures import mapped
from sedna_like.backend.torch.batches import Feeder, TorchRows, batches_of, count_rows, joined
from sedna_like.backend.torch.devices import seeded
from sedna_like.errors import SetupError
from sedna_like.metrics.statistics import Metric

_MOST_HELD_NUMBERS = 2**20


class Training:
    """The training and evaluation loops for one `TorchEstimator`'s module, loss and optimiser."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._model = estimator.model

    def trainable(self) -> list[Any]:
        return [parameter for parameter in self._model.parameters() if parameter.requires_grad]

    def new_optimizer(self) -> Any:
        optimizer = self._estimator.build_optimizer(self.trainable())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise SetupError(
                f"build_optimizer() returned a {type(optimizer).__name__}. Return one optimiser."
            )
        return optimizer

    def build_for(self, data: Any, seed: int = 0) -> None:
        """Create the parameters of lazy layers, by running the module on a row of ones.

        The row has the shapes of those in `data`. A real one could leave a trace in the weights.
        """
        if any(map(torch.nn.parameter.is_lazy, self._model.parameters())):
            with self._seeded(seed):
                first = islice(batches_of(TorchRows.of(data), 1), 1)
                rows = mapped(_ones_like, [*map(Feeder(self._model).unpack, first)])
                self._estimator._wrapper.predict_batches(rows)

    @contextmanager
    def steps(self, hyperparameters: Hyperparameters) -> Iterator[Callable[[], None]]:
        """Prepare the PyTorch module and its optimiser for one training round, in a `with` block.

        Yield a function to call after each backward pass. It adds any FedProx term to the
        gradients, steps the optimiser and clears the gradients.
        """
        estimator, wrapper = self._estimator, self._estimator._wrapper
        learning_rate, proximal_mu = hyperparameters.learning_rate, hyperparameters.proximal_mu
        optimizer = estimator._kept_optimizer if estimator.keep_optimizer else self.new_optimizer()
        # A local tensor has no global value to be pulled towards.
        local = wrapper.local_ids() if proximal_mu else ()
        pulled = [each for each in self.trainable() if proximal_mu and id(each) not in local]
        anchors = [(weight, weight.detach().clone()) for weight in pulled]

        def step() -> None:
            for weight, anchor in anchors:
                if weight.grad is not None:
                    weight.grad = (weight.detach() - anchor).mul_(proximal_mu).add_(weight.grad)
            optimizer.step()
            for weight in trainable:
                weight.grad = None

        trainable, rates = self.trainable(), [group["lr"] for group in optimizer.param_groups]
        if learning_rate is not None:
            # In proportion, so that a base that learns more slowly than its head goes on doing so.
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * (group["lr"] / max(rates) if max(rates) else 1)
        self._model.zero_grad()
        self._model.train()
        for layer in wrapper.frozen_layers():
            layer.training = False
        try:
            with self._seeded(hyperparameters.seed), torch.enable_grad():
                yield step
        finally:
            self._model.eval()
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def train(self, data: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
        self.build_for(data)
        rows, feeder = TorchRows.of(data), Feeder(self._model)
        scores, epochs = EpochMetrics(self._estimator.metrics), hyperparameters.epochs
        size, shuffle = hyperparameters.batch_size, hyperparameters.shuffle
        with self.steps(hyperparameters) as step:
            # BatchNorm cannot train on a single row.
            pairs = any(map(is_training_batch_norm, self._model.modules()))
            for epoch in range(1, epochs + 1):
                last = scores if epoch == epochs else None
                for batch in batches_of(rows, size, shuffle=shuffle, pairs=pairs):
                    self._loss(feeder, batch, last, hyperparameters.class_weight).backward()
                    step()
            return scores.result()

    def evaluate(self, data: Any, batch_size: int) -> dict[str, Any]:
        self.build_for(data)
        feeder, scores = Feeder(self._model), EpochMetrics(self._estimator.metrics)
        self._model.eval()
        # A layer that samples at test time too must not depend on what was trained before.
        with self._seeded(0), torch.no_grad():
            for batch in batches_of(TorchRows.of(data), batch_size):
                self._loss(feeder, batch, scores, {})
        return scores.result()

    def mean_loss(
        self,
        output: Any,
        target: Any,
        weights: Any,
        class_weight: Mapping[int, float] | None = None,
    ) -> Any:
        if target is None:
            raise SetupError(
                "The data has no labels, which loss() needs. Name their column with `label` "
                "(--label), or give an (x, y) pair. For an autoencoder, that is (x, x)."
            )
        loss = self._estimator.loss(output, target)
        if not isinstance(loss, torch.Tensor):
            raise SetupError(f"loss() returned a {type(loss).__name__}. Return a tensor.")
        if class_weight:
            weights = _weighted(class_weight, target, weights)
        if weights is not None:
            if loss.shape[:1] != weights.shape[:1]:
                raise SetupError(
                    "The rows or classes have weights, but loss() gives no value for each row. "
                    'Call the loss function with reduction="none".'
                )
            loss = loss.reshape(len(loss), -1) * weights.reshape(len(loss), -1)
        return loss.mean() if loss.ndim else loss

    def _loss(
        self,
        feeder: Feeder,
        batch: Any,
        scores: "EpochMetrics | None",
        class_weight: Mapping[int, float],
    ) -> Any:
        inputs, target, weights = feeder.unpack(batch)
        output = feeder.call(inputs)
        loss = self.mean_loss(output, target, weights, class_weight)
        if scores:
            scores.add(count_rows(inputs), loss, output, target, weights)
        return loss

    def _seeded(self, seed: int | None) -> AbstractContextManager[None]:
        return seeded(seed, Feeder(self._model).device.type)


def _ones_like(part: Any) -> Any:
    return torch.ones_like(part) if torch.is_tensor(part) else part


def _weighted(class_weight: Mapping[int, float], target: Any, given: Any) -> Any:
    """Return a loss weight for each label in `target`, looked up by its class in `class_weight`.

    There is one label per row, or one per pixel of a segmentation mask. If `given` holds sample
    weights, the result is multiplied by them.
    """
    if not torch.is_tensor(target):
        raise SetupError(
            "class_weight needs data with one target. Give (x, y, sample_weight) instead."
        )
    if target.is_floating_point():
        is_one_hot = target.ndim > 1 and target.shape[1] > 1
        target = target.argmax(1) if is_one_hot else target.round()
    weights = torch.ones(target.shape, device=target.device)
    for number, weight in class_weight.items():
        weights = weights.masked_fill(target == number, weight)
    if given is not None:
        weights *= given.reshape(*given.shape, *[1] * (target.ndim - given.ndim))
    return weights


def is_training_batch_norm(layer: Any) -> bool:
    """Return whether this is a BatchNorm layer in training mode, where rows affect each other."""
    return isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and bool(layer.training)


def default_metrics(output: Any, target: Any) -> dict[str, float]:
    are_tensors = torch.is_tensor(output) and torch.is_tensor(target)
    if not are_tensors or (output.ndim, target.ndim) != (2, 1) or target.is_floating_point():
        return {}
    scores, labels = output.numpy(), target.numpy()
    are_classes = scores.shape[1] > 1 and 0 <= labels.min() <= labels.max() < scores.shape[1]
    return {"accuracy": metrics.accuracy(labels, scores)} if are_classes else {}


class EpochMetrics:
    """Collects each batch's loss, outputs and targets, and computes the whole epoch's metrics.

    Batches are buffered and their metrics are computed together, because computing metrics for
    every batch would take as long as training a small model.
    """

    def __init__(self, measure: Callable[..., Mapping[str, float]]) -> None:
        self._measure = measure
        self._held: list[tuple[Any, ...]] = []
        self._held_rows: list[int] = []
        self._held_numbers = 0
        self._held_shapes: object = None
        self._results: list[dict[str, float]] = []
        self._rows: list[int] = []

    def add(self, rows: int, loss: Any, output: Any, target: Any, weights: Any) -> None:
        if isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor):
            output, shapes = output.detach(), (output.shape[1:], target.shape[1:])
            numbers = output.numel()
        else:
            output = mapped(lambda part: part.detach() if torch.is_tensor(part) else part, output)
            shapes, numbers = None, _MOST_HELD_NUMBERS
        if shapes != self._held_shapes or self._held_numbers >= _MOST_HELD_NUMBERS:
            self._measure_held()
        self._held.append((loss.detach(), output, target, weights))
        self._held_rows.append(rows)
        self._held_shapes, self._held_numbers = shapes, self._held_numbers + numbers

    def result(self) -> dict[str, Any]:
        self._measure_held()
        if len(self._results) == 1:
            return self._results[0] | {"num_samples": self._rows[0]}
        pooled = {}
        for name in self._results[0] if self._results else ():
            parts = [result[name] for result in self._results if name in result]
            if len(parts) < len(self._results):
                continue
            if all(isinstance(part, Metric) for part in parts):
                pooled[name] = metrics.pool(parts)
            else:
                pooled[name] = float(np.average(parts, weights=self._rows))
        return pooled | {"num_samples": sum(self._rows)}

    def _measure_held(self) -> None:
        if not self._held:
            return
        losses, output, target, weights = joined(self._held)
        loss = metrics.mean(np.repeat(losses.numpy(), self._held_rows))
        offered = named(self._measure, {"sample_weight": weights})
        self._results.append({"loss": loss, **self._measure(output, target, **offered)})
        self._rows.append(sum(self._held_rows))
        self._held, self._held_rows, self._held_numbers = [], [], 0

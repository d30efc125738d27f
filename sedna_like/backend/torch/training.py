"""The training and evaluation loops of `TorchEstimator`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from sedna_like import metrics
from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.protocol import named
from sedna_like.backend.torch.batches import (
    Feeder,
    count_rows,
    joined,
    map_tensors,
    on_cpu,
)
from sedna_like.backend.torch.devices import seeded
from sedna_like.backend.torch.epochs import Batch, Batches
from sedna_like.backend.torch.isolation import isolated
from sedna_like.backend.torch.labels import LabelsByRow
from sedna_like.backend.torch.optimization import Optimization
from sedna_like.errors import SetupError, cause_of
from sedna_like.metrics.statistics import Metric

_MOST_HELD_NUMBERS = 2**20


class Outcome(NamedTuple):
    """A batch's mean loss, and what its metrics are computed from."""

    loss: Any
    output: Any
    target: Any
    weights: Any
    rows: int
    labels: LabelsByRow


class Training:
    """The training and evaluation loops for one `TorchEstimator`'s module, loss and optimiser."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._model = estimator.model
        self._output_dimensions = 0

    def trainable(self) -> list[Any]:
        return [parameter for parameter in self._model.parameters() if parameter.requires_grad]

    def new_optimizer(self) -> Any:
        """Call `build_optimizer`, and refuse an optimiser with state that a job would lose."""
        outside = self._estimator._wrapper.outside.holder
        optimizer = self._estimator.build_optimizer(self.trainable())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise SetupError(
                f"build_optimizer() returned a {type(optimizer).__name__}. Return one optimiser, "
                "which may have several parameter groups. Several optimisers need a train() of "
                "your own."
            )
        groups = optimizer.param_groups
        known = {id(weight) for weight in (*self._model.parameters(), *outside.parameters())}
        if any(w.requires_grad and id(w) not in known for g in groups for w in g["params"]):
            raise SetupError(
                "The optimiser trains a tensor that a job would lose after each round. Create it "
                "in build(), as an nn.Parameter of the model or of the estimator."
            )
        # A scheduler marks the groups, except for ReduceLROnPlateau. A hook may be stepping it.
        held = (getattr(each, "optimizer", None) for each in vars(self._estimator).values())
        has_scheduler = "initial_lr" in groups[0] or any(each is optimizer for each in held)
        if has_scheduler and not getattr(optimizer, "_optimizer_step_post_hooks", None):
            raise SetupError(
                "build_optimizer() creates a scheduler, which nothing would step. Return it from "
                "build_scheduler(self, optimizer) instead."
            )
        return optimizer

    def build_for(self, data: Any, seed: int = 0) -> None:
        """Create the parameters of lazy layers, by running the module on a row of ones.

        The row has the shapes of those in `data`. A real one could leave a trace in the weights.
        """
        if any(map(torch.nn.parameter.is_lazy, self._model.parameters())):
            with self._seeded(seed):
                for batch in islice(self._batches(data, 1).epoch(), 1):
                    ones = map_tensors(_ones_like, Feeder(self._model).unpack(batch.content))
                    self._estimator._wrapper.predict_batches([Batch(ones, 1)])

    @contextmanager
    def steps(self, hyperparameters: Hyperparameters) -> Iterator[Optimization]:
        """Prepare the PyTorch module and its optimiser for one training round, in a `with` block.

        Yield an object to call after each backward pass. It adds any FedProx term to the gradients,
        steps the optimiser and clears the gradients.
        """
        estimator, wrapper = self._estimator, self._estimator._wrapper
        learning_rate, proximal_mu = hyperparameters.learning_rate, hyperparameters.proximal_mu
        optimizer = estimator._kept_optimizer if estimator.keep_optimizer else self.new_optimizer()
        # A local tensor has no global value to be pulled towards.
        local = wrapper.local_ids() if proximal_mu else ()
        pulled = [each for each in self.trainable() if proximal_mu and id(each) not in local]
        step = Optimization(estimator, optimizer, learning_rate, proximal_mu, pulled)
        self._model.train()
        wrapper.hold_frozen_statistics()
        try:
            if (scheduler := estimator.build_scheduler(optimizer)) is not None:
                step.start_schedule(scheduler, estimator.scheduler_interval)
            with self._seeded(hyperparameters.seed), torch.enable_grad():
                yield step
        finally:
            self._model.eval()
            step.close()

    def train(self, data: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
        self.build_for(data)
        batches, epochs = self._batches(data, hyperparameters.batch_size), hyperparameters.epochs
        run = partial(self._run, Feeder(self._model), hyperparameters.class_weight)

        def loss_of(batch: Batch) -> Any:
            return run(batch).loss

        first = (hyperparameters.round_number - 1) * epochs
        with self.steps(hyperparameters) as step:
            # BatchNorm cannot train on a single row.
            pairs = any(map(is_training_batch_norm, self._model.modules()))
            for epoch in range(first, first + epochs):
                is_last = epoch == first + epochs - 1
                scores = EpochMetrics(self._estimator.metrics if is_last else lambda *_: {})
                for batch in batches.epoch(epoch, shuffle=hyperparameters.shuffle, pairs=pairs):
                    outcome = run(batch)
                    if is_last or step.watches_loss:
                        scores.add(outcome)
                    step.minimize(outcome.loss, partial(loss_of, batch))
                result = scores.result()
                step.end_epoch(result.get("loss"))
        return result

    def evaluate(self, data: Any, batch_size: int) -> dict[str, Any]:
        self.build_for(data)
        feeder, scores = Feeder(self._model), EpochMetrics(self._estimator.metrics)
        self._model.eval()
        # A layer that samples at test time too must not depend on what was trained before.
        with self._seeded(0), torch.no_grad():
            for batch in self._batches(data, batch_size).epoch():
                scores.add(self._run(feeder, {}, batch))
        return scores.result()

    def training_loss(self, batch: Batch) -> Any:
        """Return a batch's loss in training mode, without a step. The module stays in that mode."""
        self._model.train()
        self._estimator._wrapper.hold_frozen_statistics()
        return self._run(Feeder(self._model), {}, batch).loss.detach()

    def check_private(self) -> None:
        """Raise `SetupError` for a part of the estimator's loop that DP-SGD cannot follow.

        It reads no data, and takes one made-up step with an optimiser that is then thrown away.
        """
        estimator, wrapper = self._estimator, self._estimator._wrapper
        if wrapper.collate:
            raise SetupError(
                "collate() sees several rows at once, and could mix them. Leave it out, and "
                "prepare each row in a Dataset's __getitem__, padded to one length."
            )
        if any(weight.is_complex() for weight in self.trainable()):
            raise SetupError(
                "the model has complex parameters, whose gradients DP-SGD does not clip. Keep them "
                "as real pairs, and call torch.view_as_complex in forward()."
            )
        with self._seeded(0), isolated(estimator):
            optimizer = self.new_optimizer()
            stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            if any(id(tensor) in stepped for tensor in wrapper.outside.state_dict().values()):
                raise SetupError(
                    "the optimiser has parameters outside the model, which would get no gradients. "
                    "Make them attributes of the module that build() returns."
                )
            step = Optimization(estimator, optimizer, None, 0, ())
            if (scheduler := estimator.build_scheduler(optimizer)) is not None:
                step.start_schedule(scheduler, estimator.scheduler_interval)
            if step.interval == "epoch":
                raise SetupError(
                    "the scheduler is stepped after each epoch, but DP-SGD samples its batches, "
                    "and has only steps. Count the schedule in steps, without ReduceLROnPlateau, "
                    "and set scheduler_interval = 'step'."
                )
            with wrapper.keeping_constants(estimator._methods().roles() or ()):
                for weight in self.trainable():
                    weight.detach().add_(0.01)
                    weight.grad = torch.ones_like(weight)
                try:
                    step()
                except Exception as error:
                    raise SetupError(
                        f"{type(optimizer).__name__} cannot step on one dense gradient, which is "
                        f"all that DP-SGD gives it ({cause_of(error)}). Use an optimiser that "
                        "needs no closure and no sparse gradients, such as Adam."
                    ) from error

    def mean_loss(
        self,
        output: Any,
        target: Any,
        weights: Any,
        class_weight: Mapping[int, float] | None = None,
        labels: LabelsByRow | None = None,
    ) -> Any:
        """Call the estimator's `loss`, and return its mean, weighted by rows and classes."""
        if target is None:
            raise SetupError(
                "The data has no labels, which loss() needs. Name their column with `label` "
                "(--label), or give an (x, y) pair. For an autoencoder, that is (x, x). In a "
                "batch that is a dict, give them the key 'label', or define collate(rows)."
            )
        with labels or LabelsByRow(output, target):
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

    def _batches(self, data: Any, size: int) -> Batches:
        return Batches(data, size, self._estimator._wrapper.collate)

    def _run(self, feeder: Feeder, class_weight: Mapping[int, float], batch: Batch) -> Outcome:
        inputs, target, weights = feeder.unpack(batch.content)
        rows = batch.rows or count_rows(inputs, target)
        if torch.is_tensor(output := feeder.call(inputs)):
            if rows > 1:
                self._output_dimensions = output.ndim
            elif output.ndim == self._output_dimensions - 1 and output.shape[:1] != (1,):
                output = output[None]  # squeeze() has removed the axis of a single row.
        labels = LabelsByRow(output, target)
        loss = self.mean_loss(output, target, weights, class_weight, labels)
        return Outcome(loss, output, target, weights, rows, labels)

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
        self._held_labels: list[int] = []
        self._held_numbers = 0
        self._held_shapes: object = None
        self._results: list[dict[str, float]] = []
        self._rows: list[int] = []

    def add(self, outcome: Outcome) -> None:
        loss, output, target, weights, rows, labels = outcome
        are_tensors = isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)
        if are_tensors and output.ndim == 0:
            output = output[None]
        if are_tensors and output.shape[:1] == target.shape[:1] == (rows,):
            output, shapes = output.detach(), (output.shape[1:], target.shape[1:])
            numbers = output.numel()
        else:  # Only tensors with the rows first can be joined, so this batch is measured alone.
            output, shapes, numbers = map_tensors(on_cpu, output), None, _MOST_HELD_NUMBERS
        if shapes != self._held_shapes or self._held_numbers >= _MOST_HELD_NUMBERS:
            self._measure_held()
        self._held.append((loss.detach(), output, target, weights))
        self._held_rows.append(rows)
        self._held_labels.append(labels.counted_labels(rows))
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
        whole = joined(self._held) if self._held[1:] else map_tensors(on_cpu, self._held[0])
        losses, output, target, weights = whole
        # A batch counts by the labels in its mean. If all are padding, that mean is NaN.
        rows, shares = self._held_rows, np.divide(self._held_labels, self._held_rows)
        values = np.where(shares, losses.numpy(), 0)
        loss = metrics.mean(values.repeat(rows), sample_weight=shares.repeat(rows))
        offered = named(self._measure, {"sample_weight": weights})
        self._results.append({"loss": loss, **self._measure(output, target, **offered)})
        self._rows.append(sum(self._held_rows))
        self._held, self._held_rows, self._held_labels, self._held_numbers = [], [], [], 0

"""DP-SGD for a `TorchEstimator`: compute each row's gradient separately, clip it, and sum them.

The model always gets a batch of one row, and nothing that it writes is kept. The trials on made-up
rows play no part in that. They only refuse a model that would not learn as it was written, and
choose between two ways of computing the gradients, which are equally private.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.structures import leaves, mapped
from sedna_like.backend.torch.batches import (
    DatasetRows,
    Feeder,
    TorchRows,
    as_array,
    as_tensor,
    joined,
)
from sedna_like.backend.torch.clipping import Gradients, add_clipped, at_least_float32, dense
from sedna_like.backend.torch.devices import seeded
from sedna_like.backend.torch.isolation import isolated
from sedna_like.backend.torch.row_draws import SameMasks
from sedna_like.backend.torch.tracing import TracedGradients
from sedna_like.backend.torch.training import is_training_batch_norm
from sedna_like.backend.torch.trials import TRIAL_ROWS, agree, made_up, refuse_joint_rows
from sedna_like.data.rows import Rows
from sedna_like.errors import InputError, SetupError, cause_of
from sedna_like.privacy.dpsgd import DpSgd, in_pieces
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_ROWS_HASHED_AT_ONCE = 256


class PrivateTorchTraining:
    """Trains a `TorchEstimator` by DP-SGD, or refuses a model or data that does not allow it."""

    def __init__(self, estimator: Any, data: Any) -> None:
        self._data = TorchRows.of(data)
        if not isinstance(self._data, Rows):
            raise SetupError(
                "the data is in batches, or a stream, so its rows cannot be sampled one by one. "
                "Give a DataSource, arrays as (x, y), or a Dataset without its DataLoader."
            )
        self._estimator, self._training = estimator, estimator._training
        self.rows = len(self._data)
        with self._training.steps(Hyperparameters(seed=0)):
            for name, layer in estimator._wrapper.module.named_modules():
                if is_training_batch_norm(layer):
                    raise _stateful_model_error(f"the layer {name!r}")
            self._gradients = self._row_gradients()

    def content(self) -> Iterator[Array]:
        at_once = 1 if isinstance(self._data, DatasetRows) else _ROWS_HASHED_AT_ONCE
        for rows, seeds in in_pieces(np.arange(self.rows), np.zeros(self.rows, int), at_once):
            ((batch, _),) = self._batches(rows, seeds)
            yield from (as_array(p) if torch.is_tensor(p) else np.asarray(p) for p in leaves(batch))

    def train(self, steps: DpSgd, hyperparameters: Mapping[str, Any]) -> None:
        checked = Hyperparameters.of({**hyperparameters, "seed": 0}, self._estimator.schema.classes)
        weights = self._training.trainable()
        with self._training.steps(checked) as step:
            if self._gradients:
                self._gradients.prepare(checked.class_weight)

            def apply(gradients: list[Array]) -> None:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = as_tensor(gradient).to(weight)
                step()

            steps.run(partial(self._clipped_sum, steps), apply)

    def _clipped_sum(self, steps: DpSgd, rows: Array, seeds: Array) -> list[Array]:
        totals = _zeros_like(self._training.trainable())
        if self._gradients:
            for piece in in_pieces(rows, seeds, self._gradients.rows_at_once):
                for batch, own_seeds in self._batches(*piece):
                    for gradients in self._gradients.of(batch, own_seeds):
                        steps.count_non_finite(add_clipped(totals, gradients, steps.clip))
        return [as_array(total) for total in totals]

    def _batches(self, rows: Array, seeds: Array) -> list[tuple[Any, list[int]]]:
        """Return the given rows in one or more batches, each with the seeds of its rows.

        A `Dataset`'s items share a batch only if their structures, shapes and dtypes are the same.
        Otherwise one item's dtype would change the values that the model gets for the others.
        """
        if not isinstance(self._data, DatasetRows):
            return [(self._data.take(rows), seeds.tolist())]
        groups: dict[str, tuple[list[Any], list[int]]] = {}
        for index, seed in enumerate(seeds.tolist()):
            with seeded(seed, "cpu"):  # It may augment the row.
                item = self._data.take(rows[index : index + 1])
            items, own_seeds = groups.setdefault(str(mapped(_form_of, item)), ([], []))
            items.append(item)
            own_seeds.append(seed)
        return [(joined(items), own_seeds) for items, own_seeds in groups.values()]

    def _row_gradients(self) -> "RowGradients | None":
        """Prepare the per-row gradients. Return None for a `Dataset` without any items."""
        # Arrays have shapes without a row, so a refusal does not show that there is one.
        rows = np.arange(min(1, self.rows) if isinstance(self._data, DatasetRows) else 0)
        batches = self._batches(rows, np.zeros_like(rows))
        return RowGradients(self._estimator, batches[0][0]) if batches else None


class RowGradients:
    """Computes each row's gradient from that row alone, for many rows at once where possible.

    The constructor raises `SetupError` for a model or a loss that needs the other rows.

    Args:
        example: A batch of the data. Only its structure, dtypes and rows' shapes are used.
    """

    def __init__(self, estimator: Any, example: Any) -> None:
        self._estimator, self._model = estimator, estimator._wrapper.module
        self._feeder, self._weights = Feeder(self._model), estimator._training.trainable()
        self._class_weight: Mapping[int, float] = {}
        self._traced: TracedGradients | None = None
        self._is_prepared = False
        parts, self._structure = tree_flatten(self._feeder.unpack(example))
        self._are_tensors = [torch.is_tensor(part) for part in parts]
        if others := [part for part in parts if not (part is None or torch.is_tensor(part))]:
            raise SetupError(
                f"the rows hold a {type(others[0]).__name__}, but only tensors reach a model that "
                "is trained privately. Encode that field as numbers, or leave it out of the items."
            )
        with self._seeded(0):
            self._made_up = [made_up(part) for part in filter(torch.is_tensor, parts)]
        with self._trial():
            self._replace_rejected_rows()
            self._refuse_state()
            inputs, target, _ = self._assembled(self._made_up)
            loss = partial(estimator._training.mean_loss, weights=None)
            refuse_joint_rows(self._model, loss, inputs, target)

    @property
    def rows_at_once(self) -> int:
        return self._traced.rows_at_once if self._traced else 1

    def prepare(self, class_weight: Mapping[int, float]) -> None:
        """Record the model and its loss with these class weights, unless that has been done."""
        if not self._is_prepared or class_weight != self._class_weight:
            self._class_weight, self._is_prepared = class_weight, False
            with self._trial():
                self._traced, self._is_prepared = self._trace(self._made_up), True

    def of(self, batch: Any, seeds: Sequence[int]) -> Iterator[list[Gradients]]:
        """Yield each trainable parameter's gradients, for one or more of a batch's rows at a time.

        `seeds` holds a seed for each row's random layers.
        """
        # By the example's structure, since a dict's keys may come in another order.
        flat = self._structure.flatten_up_to(self._feeder.unpack(batch))
        parts = [*compress(flat, self._are_tensors)]
        if self._traced and self._traced.fits(parts):
            yield self._traced(parts, seeds)
        else:
            yield from self._one_by_one(parts, seeds)

    def _one_by_one(self, batch: Sequence[Any], seeds: Sequence[int]) -> Iterator[list[Gradients]]:
        for index, seed in enumerate(seeds):
            with isolated(self._estimator):
                found = self._gradient(_row(batch, index), seed)
            yield [dense(gradient[None]) for gradient in found]

    def _gradient(self, row: Sequence[Any], seed: int) -> list[Any]:
        with self._seeded(seed), torch.enable_grad():
            found = torch.autograd.grad(self._loss_of(row), self._weights, materialize_grads=True)
        return [gradient.to_dense() for gradient in found]

    def _loss_of(self, row: Sequence[Any]) -> Any:
        inputs, target, weights = self._assembled(row)
        output = self._feeder.call(inputs)
        return self._estimator._training.mean_loss(output, target, weights, self._class_weight)

    def _assembled(self, parts: Sequence[Any]) -> Any:
        """Arrange a flat list of tensors as the data's inputs, targets and sample weights."""
        tensors = iter(parts)
        flat = [next(tensors) if is_tensor else None for is_tensor in self._are_tensors]
        return tree_unflatten(flat, self._structure)

    def _seeded(self, seed: int) -> Any:
        return seeded(seed, self._feeder.device.type)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Perturb the weights for a `with` block, since a layer at zero hides those before it."""
        with self._seeded(0), isolated(self._estimator):
            for weight in self._weights:
                weight.detach().add_(torch.randn_like(weight), alpha=0.01)
            yield

    def _replace_rejected_rows(self) -> None:
        """Fill with ones each made-up row for which the model or its loss raises.

        A sound model may reject a length of 0, or a fraction where it expects a count or a flag.
        """
        for index in range(TRIAL_ROWS):
            try:
                with isolated(self._estimator):
                    self._gradient(_row(self._made_up, index), index)
            except Exception:
                for part in self._made_up:
                    part[index] = 1

    def _refuse_state(self) -> None:
        """Raise if the model learns from a made-up row other than by gradients."""
        before = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        with isolated(self._estimator):
            try:
                first, second = (self._gradient(_row(self._made_up, 0), 0) for _ in range(2))
            except InputError:
                raise
            except Exception as error:
                raise SetupError(
                    f"the model or its loss fails on a batch of one made-up row: {cause_of(error)}"
                    ". DP-SGD gives them one row at a time. Make them take that, as by squeeze(1) "
                    "in place of squeeze()."
                ) from error
            for name, tensor in self._model.state_dict().items():
                if name not in before or not torch.equal(tensor, before[name]):
                    raise _stateful_model_error(name)
        if not agree(first, second):
            raise _stateful_model_error("an attribute")

    def _trace(self, batch: Sequence[Any]) -> TracedGradients | None:
        """Record the model, or return None if the recording fails or gives other gradients."""
        seeds = range(TRIAL_ROWS)
        expected, found = _zeros_like(self._weights), _zeros_like(self._weights)
        for seed in seeds:
            with SameMasks(seed):
                (gradients,) = self._one_by_one(_row(batch, seed), [seed])
            add_clipped(expected, gradients, 1.0)
        try:
            with isolated(self._estimator):
                traced = TracedGradients(self._model, self._loss_of, _row(batch, 0))
            # A single row is laid out differently in memory, so it is tried too.
            for start, end in pairwise([0, *range(1, TRIAL_ROWS, traced.rows_at_once), None]):
                piece = slice(start, end)
                add_clipped(found, traced([part[piece] for part in batch], seeds[piece]), 1.0)
            if agree(found, expected, like=self._weights):
                return traced
            reason = "its recording gives other gradients"
        except Exception as error:
            reason = cause_of(error, 120)
        logger.warning(
            "Rows are trained one at a time, and slowly, since the model cannot be recorded for "
            "torch.func.vmap (%s). That is usually due to code that reads a tensor's values, such "
            "as `if x.any()`, x.item() or x[mask]. Use torch.where instead.",
            reason,
        )
        return None


def _row(batch: Sequence[Any], index: int) -> list[Any]:
    """Copy one row out of a batch. Through a view, a model could reach the other rows."""
    return [part[index : index + 1].clone() for part in batch]


def _form_of(part: Any) -> Any:
    return (part.shape, part.dtype) if torch.is_tensor(part) else None


def _zeros_like(weights: Sequence[Any]) -> list[Any]:
    return [at_least_float32(weight.new_zeros(weight.shape)) for weight in weights]


def _stateful_model_error(name: str) -> SetupError:
    return SetupError(
        f"the model changes {name} as it reads rows, and no noise would hide that. Freeze a "
        "BatchNorm, or use GroupNorm or LayerNorm. Leave out other layers that keep state, such as "
        "spectral_norm and an Embedding's max_norm."
    )

"""DP-SGD for a `TorchEstimator`: compute each row's gradient separately, clip it, and sum them."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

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
from sedna_like.backend.torch.devices import seeded
from sedna_like.backend.torch.training import is_training_batch_norm
from sedna_like.data.rows import Rows
from sedna_like.errors import SetupError, cause_of
from sedna_like.privacy.dpsgd import DpSgd
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

Loss = Callable[[Any, Any, Any], Any]
"""The type of a loss function: (output, target, sample weights or None) to the mean loss."""
_ROWS_AT_ONCE = 256
_GRADIENT_VALUES_AT_ONCE = 2**24
_TRIAL_SEEDS = range(5)


class RowGradients:
    """Computes per-row gradients by running a module on one row at a time, which is slow."""

    def __init__(self, model: Any, loss: Loss) -> None:
        self.model, self._loss = model, loss
        self._feeder = Feeder(model)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradients(self, batch: Any, seeds: Sequence[int]) -> list[Any]:
        """Return each trainable parameter's per-row gradients, stacked on a new first axis."""
        found = []
        for row, seed in zip(_each_row(self._feeder.unpack(batch), seeds), seeds, strict=True):
            with seeded(seed, self._feeder.device.type), _dropout_by_row(self.model, [seed]):
                loss = self._loss(self._feeder.call(row[0]), *row[1:])
            found.append(torch.autograd.grad(loss, self._weights, materialize_grads=True))
        return [torch.stack([row.to_dense() for row in rows]) for rows in zip(*found, strict=True)]


class OpacusGradients(RowGradients):
    """Computes a whole batch's per-row gradients with Opacus. The module must not mix rows."""

    def __init__(self, model: Any, loss: Loss) -> None:
        from opacus import GradSampleModule

        # Opacus leaves hooks and attributes all over a model, so it gets a twin that shares memory.
        shared = {id(buffer): buffer for buffer in model.buffers()}
        shared |= {
            id(p): torch.nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()
        }
        super().__init__(copy.deepcopy(model, shared), loss)
        self._hooks = GradSampleModule(self.model, loss_reduction="sum", strict=False)

    def gradients(self, batch: Any, seeds: Sequence[int]) -> list[Any]:
        inputs, *rest = self._feeder.unpack(batch)
        self._hooks.zero_grad(set_to_none=True)
        with _dropout_by_row(self.model, seeds), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            rows = _each_row((self._feeder.call(inputs), *rest), seeds)
            # Each row's loss is taken alone, since a batch's mean may depend on the other rows.
            torch.stack([self._loss(*row) for row in rows]).sum().backward()
        return [
            weight.new_zeros(len(seeds), *weight.shape)
            if weight.grad is None
            else weight.grad_sample
            for weight in self._weights
        ]


def _each_row(batch: Any, seeds: Sequence[int]) -> Iterator[Any]:
    """Split a batch of PyTorch tensors into batches of one row each.

    `seeds` holds a random seed for each row. Only its length is used, as the number of rows.
    """

    def split(part: Any) -> Iterator[Any]:
        return iter(part.split([1] * len(seeds)) if torch.is_tensor(part) else [None] * len(seeds))

    parts = mapped(split, batch)
    return (mapped(next, parts) for _ in seeds)


@contextmanager
def _dropout_by_row(model: Any, seeds: Sequence[int]) -> Iterator[None]:
    """Within a `with` block, make a model's `nn.Dropout` layers seed each row separately.

    `seeds` holds one seed per row of the batch. A row's dropout mask thus does not depend on which
    other rows are in the batch.
    """
    layers = [m for m in model.modules() if type(m) is torch.nn.Dropout and m.training and m.p < 1]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds] if layers else []

    def drop(layer: Any, _: Any, output: Any) -> Any:
        shape = output.shape[1:] if len(seeds) > 1 else output.shape
        draws = torch.stack([torch.rand(shape, generator=each) for each in generators])
        return output * (draws >= layer.p).view(output.shape).to(output.device) / (1 - layer.p)

    with ExitStack() as stack:
        for layer in layers:
            stack.callback(layer.train)
            stack.enter_context(layer.eval().register_forward_hook(drop))
        yield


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
        self._model = estimator._wrapper.module
        self.rows = len(self._data)
        with self._training.steps(Hyperparameters(seed=0)):
            if mixing := [
                name for name, each in self._model.named_modules() if is_training_batch_norm(each)
            ]:
                raise _stateful_model_error(f"the layer {mixing[0]!r}")
            self._kind = self._choose_gradients() if self.rows else RowGradients

    def content(self) -> Iterator[Array]:
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, self.rows))
            parts = leaves(self._take(rows, [0] * len(rows)))
            yield from (as_array(p) if torch.is_tensor(p) else np.asarray(p) for p in parts)

    def train(self, steps: DpSgd, hyperparameters: Mapping[str, Any]) -> None:
        checked = Hyperparameters.of({**hyperparameters, "seed": 0}, self._estimator.schema.classes)
        weights = self._training.trainable()
        with self._training.steps(checked) as step:

            def apply(gradients: list[Array]) -> None:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = as_tensor(gradient).to(weight)
                step()

            loss = partial(self._training.mean_loss, class_weight=checked.class_weight)
            source = self._kind(self._model, loss)

            def clipped_sum(rows: Array, seeds: Array) -> list[Array]:
                nonlocal source
                model, writes = source.model, _tensor_versions(source.model)
                try:
                    return self._clipped_sum(source, steps.clip, rows, seeds)
                except Exception:
                    source = self._kind(self._model, loss)  # Opacus's hooks still hold these rows.
                    raise
                finally:
                    if changed := writes.items() ^ _tensor_versions(model).items():
                        raise _stateful_model_error(min(changed)[0])

            steps.run(clipped_sum, apply)

    def _clipped_sum(
        self, source: RowGradients, clip: float, rows: Array, seeds: Array
    ) -> list[Array]:
        weights = self._training.trainable()
        totals = [
            torch.zeros_like(w, dtype=torch.promote_types(w.dtype, torch.float32)) for w in weights
        ]
        at_once = min(_ROWS_AT_ONCE, _GRADIENT_VALUES_AT_ONCE // sum(map(torch.numel, weights)) + 1)
        for start in range(0, len(rows), at_once):
            piece, own = rows[start : start + at_once], seeds[start : start + at_once].tolist()
            gradients = source.gradients(self._take(piece, own), own)
            flat = [g.reshape(len(own), -1).to(t) for g, t in zip(gradients, totals, strict=True)]
            norms = torch.stack([_norms(each) for each in flat]).norm(dim=0)
            if not (are_finite := norms.isfinite()).all():
                flat, norms = [each[are_finite] for each in flat], norms[are_finite]
            for total, each in zip(totals, flat, strict=True):
                total += ((clip / norms.clamp(min=clip)).to(each) @ each).view(total.shape)
        return [as_array(total) for total in totals]

    def _take(self, rows: Array, seeds: Sequence[int]) -> Any:
        if not isinstance(self._data, DatasetRows):
            return self._data.take(rows)
        taken = []
        for index, seed in enumerate(seeds):
            with seeded(seed, "cpu"):  # It may augment the row.
                taken.append(self._data.take(rows[index : index + 1]))
        return joined(taken)

    def _choose_gradients(self) -> type[RowGradients]:
        """Choose how to compute per-row gradients: with Opacus, or slowly, one row at a time.

        Opacus is chosen if both ways agree in a trial. The trial uses synthetic rows, so that its
        outcome reveals nothing about real data.
        """
        batch = mapped(_synthetic_rows, self._take(np.arange(1), [0]))
        original = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        try:
            # A layer that starts at zero would hide all that comes before it.
            for weight in self._training.trainable():
                weight.detach().add_(torch.randn_like(weight), alpha=0.01)
            expected = self._single_gradients(batch)
            return OpacusGradients if self._opacus_agrees(batch, expected) else RowGradients
        finally:
            self._model.load_state_dict(original)

    def _single_gradients(self, batch: Any) -> list[Any]:
        """Return the per-row gradients of a trial `batch`, running the model on one row at a time.

        Raise if running the model changes its own state, such as a buffer, since DP-SGD's noise
        would not hide what that state reveals about the data.
        """
        single = RowGradients(self._model, self._training.mean_loss)
        before = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        first, second = (single.gradients(batch, _TRIAL_SEEDS) for _ in range(2))
        for name, tensor in self._model.state_dict().items():
            if not torch.equal(tensor, before[name]):
                raise _stateful_model_error(name)
        if not _agree(first, second):
            raise _stateful_model_error("an attribute")
        return first

    def _opacus_agrees(self, batch: Any, expected: list[Any]) -> bool:
        reason, drawn = (
            "the model mixes rows, or has a random layer besides nn.Dropout",
            _random_state(),
        )
        try:
            found = OpacusGradients(self._model, self._training.mean_loss).gradients(
                batch, _TRIAL_SEEDS
            )
            if _agree(found, expected) and drawn == _random_state():
                return True
        except Exception as error:
            reason = cause_of(error)
        logger.warning("Rows are trained one at a time, and slowly, without Opacus: %s.", reason)
        return False


def _norms(rows: Any) -> Any:
    # A long sum in float32 falls short, and would let a gradient past the clip. MPS has no float64.
    return torch.linalg.vector_norm(rows.cpu() if rows.is_mps else rows, dim=1, dtype=torch.float64)


def _synthetic_rows(row: Any) -> Any:
    """Return a small batch of random values from 0 to 1, as a stand-in for real training data.

    `row` is a batch of one real row. Only its shape and dtype are used.
    """
    row = row if torch.is_tensor(row) else as_tensor(np.asarray(row))
    values = torch.rand(len(_TRIAL_SEEDS), *row.shape[1:])
    return (values if row.is_floating_point() else values.round()).to(row.dtype)


def _agree(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Return whether two lists of gradients are equal up to rounding errors."""
    scale = max(float(each.nan_to_num(0, 0, 0).abs().max()) for each in expected)
    return all(
        ours.shape == theirs.shape
        and ours.allclose(theirs, 0, scale * torch.finfo(ours.dtype).eps ** 0.5, equal_nan=True)
        for ours, theirs in zip(found, expected, strict=True)
    )


def _random_state() -> bytes:
    """Return the state of PyTorch's CPU and CUDA random generators, as bytes.

    Comparing it before and after running a model shows whether the model drew random numbers.
    """
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *states))


def _tensor_versions(model: Any) -> dict[str, tuple[int, int]]:
    """Map each parameter and buffer of a PyTorch model, by name, to its `id` and version counter.

    Comparing the results from before and after running the model shows whether it replaced one of
    these tensors or modified one in place.
    """
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: (id(tensor), tensor._version) for name, tensor in tensors}


def _stateful_model_error(name: str) -> SetupError:
    return SetupError(
        f"the model changes {name} as it reads rows, and no noise would hide that. Freeze a "
        "BatchNorm, or use GroupNorm or LayerNorm."
    )

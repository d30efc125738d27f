"""DP-SGD for a `TorchEstimator`: the sum of clipped gradients, and the optimiser's step."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.structures import leaves, mapped
from sedna_like.backend.torch.batches import DatasetRows, TorchRows, joined
from sedna_like.backend.torch.devices import seeded
from sedna_like.backend.torch.row_gradients import OpacusRows, SingleRows
from sedna_like.backend.torch.tensors import as_array, as_tensor
from sedna_like.backend.torch.training import mixes_rows
from sedna_like.data.rows import Rows
from sedna_like.errors import SetupError, cause_of
from sedna_like.privacy.dpsgd import DpSgd
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_GRADIENT_VALUES_AT_ONCE = 2**24
_TRIAL_SEEDS = range(5)


class PrivateTorchTraining:
    """Trains an estimator's module by DP-SGD. Making one refuses what could not honour that."""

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
            if mixing := [name for name, each in self._model.named_modules() if mixes_rows(each)]:
                raise _keeps_state(f"the layer {mixing[0]!r}")
            self._kind = self._fastest_that_is_right() if self.rows else SingleRows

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
                model, writes = source.model, _writes_to(source.model)
                try:
                    return self._clipped_sum(source, steps.clip, rows, seeds)
                except Exception:
                    source = self._kind(self._model, loss)  # Opacus's hooks still hold these rows.
                    raise
                finally:
                    if changed := writes.items() ^ _writes_to(model).items():
                        raise _keeps_state(min(changed)[0])

            steps.run(clipped_sum, apply)

    def _clipped_sum(
        self, source: SingleRows, clip: float, rows: Array, seeds: Array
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

    def _fastest_that_is_right(self) -> type[SingleRows]:
        """Try the model on made-up rows and weights, so that the outcome tells of no real row."""
        batch = mapped(_made_up, self._take(np.arange(1), [0]))
        original = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        try:
            # A layer that starts at zero would hide all that comes before it.
            for weight in self._training.trainable():
                weight.detach().add_(torch.randn_like(weight), alpha=0.01)
            expected = self._single_gradients(batch)
            return OpacusRows if self._opacus_agrees(batch, expected) else SingleRows
        finally:
            self._model.load_state_dict(original)

    def _single_gradients(self, batch: Any) -> list[Any]:
        """Return the rows' gradients, unless the model remembers the rows."""
        single = SingleRows(self._model, self._training.mean_loss)
        before = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        first, second = (single.gradients(batch, _TRIAL_SEEDS) for _ in range(2))
        for name, tensor in self._model.state_dict().items():
            if not torch.equal(tensor, before[name]):
                raise _keeps_state(name)
        if not _agree(first, second):
            raise _keeps_state("an attribute")
        return first

    def _opacus_agrees(self, batch: Any, expected: list[Any]) -> bool:
        reason, drawn = "the model mixes rows, or has a random layer besides nn.Dropout", _draws()
        try:
            found = OpacusRows(self._model, self._training.mean_loss).gradients(batch, _TRIAL_SEEDS)
            if _agree(found, expected) and drawn == _draws():
                return True
        except Exception as error:
            reason = cause_of(error)
        logger.warning("Rows are trained one at a time, and slowly, without Opacus: %s.", reason)
        return False


def _norms(rows: Any) -> Any:
    # A long sum in float32 falls short, and would let a gradient past the clip. MPS has no float64.
    return torch.linalg.vector_norm(rows.cpu() if rows.is_mps else rows, dim=1, dtype=torch.float64)


def _made_up(row: Any) -> Any:
    """Return rows of this one's form, with numbers that any layer or loss takes."""
    row = row if torch.is_tensor(row) else as_tensor(np.asarray(row))
    values = torch.rand(len(_TRIAL_SEEDS), *row.shape[1:])
    return (values if row.is_floating_point() else values.round()).to(row.dtype)


def _agree(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Compare gradients up to rounding, as shares of the largest one."""
    scale = max(float(each.nan_to_num(0, 0, 0).abs().max()) for each in expected)
    return all(
        ours.shape == theirs.shape
        and ours.allclose(theirs, 0, scale * torch.finfo(ours.dtype).eps ** 0.5, equal_nan=True)
        for ours, theirs in zip(found, expected, strict=True)
    )


def _draws() -> bytes:
    """Return what changes when PyTorch draws a random number."""
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *states))


def _writes_to(model: Any) -> dict[str, tuple[int, int]]:
    """Return, for each tensor, what changes when it is replaced or written to."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: (id(tensor), tensor._version) for name, tensor in tensors}


def _keeps_state(name: str) -> SetupError:
    return SetupError(
        f"the model changes {name} as it reads rows, and no noise would hide that. Freeze a "
        "BatchNorm, or use GroupNorm or LayerNorm."
    )

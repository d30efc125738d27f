"""Trials on made-up rows, which find a PyTorch model or loss that DP-SGD would train wrongly.

They keep a site from spending its budget on a useless model. Privacy does not rest on them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from sedna_like.backend.torch.batches import Feeder
from sedna_like.backend.torch.clipping import at_least_float32
from sedna_like.backend.torch.devices import seeded
from sedna_like.errors import SetupError

TRIAL_ROWS = 7
_MOST_TRIAL_CLASSES = 1024


def made_up(part: Any) -> Any:
    """Return a small batch of values from 0 to 1, with the dtype and row shape of `part`."""
    values = torch.rand(TRIAL_ROWS, part.shape[1:].numel())
    if not part.is_floating_point():
        # Equally many ones in every sequence, so that a mean which skips padding is a plain mean.
        ranks = values.argsort(1) if values.shape[1] > 1 else torch.arange(TRIAL_ROWS)
        values = (ranks + 1) % 2
    return values.view(TRIAL_ROWS, *part.shape[1:]).to(part)


def agree(found: Sequence[Any], expected: Sequence[Any], like: Sequence[Any] = ()) -> bool:
    """Return whether two lists of tensors are equal up to rounding errors.

    `like` may hold less precise tensors from which they were computed.
    """
    finite = (each.detach().nan_to_num(0, 0, 0) for each in expected if each.numel())
    scale = max(float(each.abs().max()) for each in finite)
    tolerance = scale * max(torch.finfo(each.dtype).eps for each in (*found, *like)) ** 0.5
    pairs = zip(found, expected, strict=True)
    return all(ours.allclose(theirs, 0, tolerance, equal_nan=True) for ours, theirs in pairs)


def refuse_joint_rows(
    model: Any, loss: Callable[[Any, Any], Any], inputs: Any, target: Any
) -> None:
    """Raise if, in a made-up batch, a row's output or loss depends on the other rows.

    It may leave `model` in evaluation mode.
    """
    feeder, middle = Feeder(model), TRIAL_ROWS // 2

    def run(batch: Any, seed: int = 0) -> Any:
        with seeded(seed, feeder.device.type):
            return feeder.call(tree_map_only(torch.Tensor, torch.clone, batch))

    def is_random() -> bool:
        return not agree(_by_row(run(inputs)), _by_row(run(inputs, seed=1)))

    def has_middle_row_changed() -> bool:
        repeated = tree_map_only(torch.Tensor, lambda part: part[[middle] * TRIAL_ROWS], inputs)
        ours, theirs = ([p[middle] for p in _by_row(run(batch))] for batch in (inputs, repeated))
        return not agree(ours, theirs)

    try:
        if not _by_row(output := run(inputs)):
            return
        # A random layer's draws may shift with the other rows, which must not count as mixing.
        if is_random():
            model.eval()
        mixes_rows = not is_random() and has_middle_row_changed()
    except Exception:
        return  # A model that takes only single rows does not need a batch.
    if mixes_rows:
        raise SetupError(
            "the model's output for a row depends on the other rows of its batch, but DP-SGD gives "
            "it each row alone. Normalise within a row, as LayerNorm does, and pass "
            "batch_first=True to recurrent and attention layers."
        )
    _refuse_joint_loss(loss, output, target)


def _by_row(output: Any) -> list[Any]:
    """Return the float tensors in a model's output, if their first axis counts the trial's rows."""
    parts = [part for part in tree_leaves(output) if torch.is_tensor(part) and part.ndim]
    has_rows = all(len(part) == TRIAL_ROWS for part in parts)
    return [part for part in parts if has_rows and part.is_floating_point()]


def _refuse_joint_loss(loss: Callable[[Any, Any], Any], output: Any, target: Any) -> None:
    """Raise if a loss teaches a batch of made-up rows something else than it teaches each alone.

    That is so unless its gradient for the batch is a multiple of those for the single rows, as with
    a mean or a sum.
    """
    first = _by_row(output)[0]

    def gradient(rows: Any, labels: Any, seed: int = 0) -> Any:
        def taken(part: Any) -> Any:
            own = (part[rows % TRIAL_ROWS] if part.ndim else part).detach()
            return own.requires_grad_(own.is_floating_point() and own.ndim > 0)

        own = tree_map_only(torch.Tensor, taken, output)
        inputs = [part for part in tree_leaves(own) if getattr(part, "requires_grad", False)]
        with seeded(seed, first.device.type):
            # The copies allow a loss to change its arguments in place.
            copies = tree_map_only(torch.Tensor, torch.clone, own)
            value = loss(copies, tree_map_only(torch.Tensor, lambda part: part[rows], labels))
        found = [torch.zeros_like(part) for part in inputs]
        if value.requires_grad:
            found = torch.autograd.grad(value, inputs, retain_graph=True, materialize_grads=True)
        return torch.cat([part.reshape(len(rows), -1) for part in found], dim=1).nan_to_num(0, 0, 0)

    # Floats may stand for flags, such as whether an event was observed.
    trials = [target, tree_map_only(torch.Tensor, lambda part: (part > 0.5).to(part), target)]
    classes = min(first[0].numel(), _MOST_TRIAL_CLASSES)
    if torch.is_tensor(target) and target[0].numel() == 1 and classes > 2:
        trials.append(torch.arange(classes).to(target).view(-1, *target.shape[1:]))
    for labels in trials:
        rows = torch.arange(len(tree_leaves(labels)[0]))
        try:
            together, reseeded = gradient(rows, labels), gradient(rows, labels, seed=1)
            alone = torch.cat([gradient(row, labels) for row in rows.split(1)])
        except Exception:
            continue  # The loss does not take these labels.
        left, right = at_least_float32(together), at_least_float32(alone)
        factor = ((left * right).sum() / right.square().sum()).nan_to_num(0).abs()
        is_multiple = agree([factor * right], [left], like=[together])
        if not is_multiple and agree([reseeded], [together]):
            raise SetupError(
                "a row's loss depends on the other rows of its batch, but DP-SGD computes it for "
                "each row alone. Class weights in a mean, as in cross_entropy(weight=...), then "
                'cancel out: pass reduction="none", and return a loss for each row. Replace a loss '
                "that compares rows, such as Cox's or a contrastive one, with one that does not."
            )

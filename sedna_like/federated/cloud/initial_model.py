"""The starting model that a user gives the aggregator."""

from pathlib import Path

import numpy as np

from sedna_like.catalog.references import open_model
from sedna_like.errors import InputError
from sedna_like.models.formats import read_weights
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.weights.layout import Array, Layout, is_finite


def weights_of(model: object) -> list[Array]:
    if isinstance(model, str | Path):
        model = read_weights(open_model(model)).arrays
    elif isinstance(model, Checkpoint):
        model = model.weights
    if not isinstance(model, list | tuple) or not model:
        raise InputError(
            f"initial_model is a {type(model).__name__} that gives no weights. Give a list of "
            "arrays, a Checkpoint, a .safetensors file, STORE/JOB or MODELS/NAME@VERSION."
        )
    weights = [np.asarray(tensor) for tensor in model]
    for position, tensor in enumerate(weights):
        if not is_finite(tensor):
            raise InputError(
                f"Tensor {position} of initial_model holds NaN or infinity. Give a finite model."
            )
    return weights


def padded(weights: list[Array], layout: Layout) -> list[Array]:
    """Give the tensors that have grown for new classes zeros in the new places."""
    result = list(weights)
    for index, (tensor, spec) in enumerate(zip(weights, layout.tensors, strict=False)):
        added = [new - old for old, new in zip(tensor.shape, spec.shape, strict=False)]
        if tensor.ndim == len(spec.shape) and any(added) and min(added) >= 0:
            result[index] = np.pad(tensor, [(0, count) for count in added])
    return result

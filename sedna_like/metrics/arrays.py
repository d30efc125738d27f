"""Read a metric's arguments: convert them to arrays, find their class axis and fit their weights.

The first axis is always the rows, such as patients, which the privacy floor counts. A row has one
position, or one for each of its pixels or time steps.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sedna_like.errors import InputError, SetupError
from sedna_like.metrics.formulas import Floats

Numbers = NDArray[Any]
Flags = NDArray[np.bool_]


def numbers_of(given: ArrayLike, name: str) -> Numbers:
    """Convert an argument to an array with at least two axes. An array keeps its type of number."""
    if np.ma.is_masked(given):
        raise SetupError(
            f"The metric's {name} are a masked array, whose mask would be lost. Give a plain "
            "array, and a sample_weight of 0 for what is masked."
        )
    try:
        array = np.atleast_1d(np.asarray(_without_tensors(given)))
        array = array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The metric's {name} are not an array of numbers: {error}.") from error
    return array[:, None] if array.ndim == 1 else array


def _without_tensors(given: Any) -> Any:
    """Convert a PyTorch tensor, or each in a list, whatever its device, gradient and precision."""
    if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
        return [_without_tensors(each) for each in given]
    if not hasattr(given, "detach"):
        return given
    is_narrow = given.is_floating_point() and given.element_size() < 4  # NumPy has no bfloat16.
    return (given.detach().float() if is_narrow else given).numpy(force=True)


def class_axis_of(labels: Numbers, outputs: Numbers, class_axis: int | None) -> int:
    """Return the axis of `outputs` that has a score for each class, or a value for each target.

    Labels either have the outputs' shape, or lack that axis, or have a length of 1 there. Raise
    `SetupError` if no axis fits, or if several do and `class_axis` does not choose one.
    """
    shape, axes = outputs.shape, list(range(1, outputs.ndim))
    if class_axis is not None:
        if class_axis not in (*axes, *(-axis for axis in axes)):
            raise SetupError(
                f"class_axis is {class_axis!r}, but the outputs have the shape {shape}. "
                "Give one of their axes other than the first, which is for the rows."
            )
        axes = [class_axis % outputs.ndim]
    if labels.shape != shape:
        around = {axis: (shape[:axis], shape[axis + 1 :]) for axis in axes}
        axes = [axis for axis, (a, b) in around.items() if labels.shape in (a + b, (*a, 1, *b))]
    if not axes:
        raise misfit(labels, outputs)
    if len(axes) == 1 or all(shape[axis] == 1 for axis in axes):
        return axes[-1]
    if labels.shape == shape:
        if shape[-1] == 1:
            return axes[-1]
        one_hot = [axis for axis in axes if shape[axis] > 1 and _is_one_hot(labels, axis)]
        if shape[1] != 1 and len(one_hot) == 1:
            return one_hot[0]
        # PyTorch's single channel. But (rows, 1, n) may as well be one step of n classes.
        if shape[1] == 1 and len(shape) > 3 and not (one_hot and labels.size):
            return 1
    raise SetupError(
        f"The labels have the shape {labels.shape} and the outputs {shape}, so several axes could "
        "be that of the classes or targets. Give class_axis=1 if they come first, as in PyTorch, "
        "or class_axis=-1 if they come last. If each pixel or step has a single number, add an "
        "axis for it, as in outputs[..., None]."
    )


def _is_one_hot(labels: Numbers, axis: int) -> bool:
    if np.count_nonzero(labels) * labels.shape[axis] != labels.size:
        return False
    return bool((labels == 1).any(axis=axis).all())


def by_class(array: Numbers, axis: int) -> Numbers:
    """Rearrange an array whose classes are on `axis` to [class, row, position]."""
    moved = np.moveaxis(array, axis, 0)
    return moved.reshape(*moved.shape[:2], math.prod(moved.shape[2:]))


def weights_of(
    sample_weight: ArrayLike | None, shape: tuple[int, ...], class_axis: int | None = None
) -> Floats | None:
    """Return the sample weights for an array of `shape` as [row, position], or None for none.

    Weights with fewer axes are those of the first axes. All classes of a position share one weight.
    """
    if sample_weight is None:
        return None
    weights = given = numbers_of(sample_weight, "sample weights").astype(np.float64, copy=False)
    if class_axis is not None:
        if weights.ndim == len(shape) and weights.shape[class_axis] == 1:
            weights = weights.squeeze(class_axis)
        shape = shape[:class_axis] + shape[class_axis + 1 :]
    if without_single_axes(weights.shape) == without_single_axes(shape):
        weights = weights.reshape(shape)
    weights = weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))
    fits = weights.ndim == len(shape) and len(weights) == shape[0]
    fits = fits and all(weights.shape[axis] in (1, full) for axis, full in enumerate(shape))
    if not (fits and weights.min(initial=0) >= 0 and weights.max(initial=0) < math.inf):
        raise SetupError(
            f"sample_weight has the shape {given.shape}, for rows of the shape {shape}. Give a "
            "finite number that is 0 or more for each row, or for each of its pixels or steps."
        )
    return np.broadcast_to(weights, shape).reshape(shape[0], math.prod(shape[1:]))


def is_weighted(weights: Floats | None) -> bool:
    """Say whether sample weights do more than leave positions out, as weights of 0 and 1 do."""
    return weights is not None and bool(((weights != 0) & (weights != 1)).any())


def without_single_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` without its axes of length 1, except that of the rows."""
    return (shape[0], *(length for length in shape[1:] if length != 1))


def row_count(counts: Flags) -> int:
    """Count the rows in which any position counts, given a flag for each [row, position]."""
    return int(np.count_nonzero(counts.any(axis=1)))


def misfit(labels: Numbers, outputs: Numbers) -> SetupError:
    return SetupError(
        f"The labels have the shape {labels.shape}, but the outputs have {outputs.shape}. "
        "Give labels of the outputs' shape, or class numbers of that shape less the class_axis."
    )

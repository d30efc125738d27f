"""The class that a model's output names, whatever kind of output the model has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sedna_like.data import Schema
from sedna_like.models.batches import in_batches
from sedna_like.weights.layout import Array

_MADE_UP_ROWS = 32


@dataclass(frozen=True)
class Classes:
    """Reads each row's class from that row's output alone."""

    names: tuple[str, ...]
    """Empty for a model that is no classifier."""
    is_logit: bool = False
    """A single output is the logit of the second class, and not its probability."""

    @classmethod
    def of(
        cls, predict: Callable[[Any], Array], schema: Schema, rows: Array, outputs: Array
    ) -> "Classes":
        """Find out how a model names classes, from some rows and its outputs for them."""
        names = schema.classes
        if outputs.dtype.kind != "f":
            return cls(names)
        if outputs.shape[1:] in ((), (1,)) and len(names) in (0, 2):
            is_probability = _stays_within_0_and_1(predict, schema, rows)
            return cls(names or (("0", "1") if is_probability else ()), not is_probability)
        if not names and outputs.ndim == 2 and (abs(outputs.sum(axis=1) - 1) < 0.05).all():
            names = tuple(map(str, range(outputs.shape[1])))
        return cls(names)

    def numbers(self, outputs: Array) -> NDArray[np.intp]:
        """Return each row's class, or -1 where its output names none.

        An output is a score for each class, a class's number or name, or the second of two
        classes' probability or logit.
        """
        count, kind = len(self.names), outputs.dtype.kind
        if outputs.shape[1:] == (1,):
            outputs = outputs[:, 0]
        if count and kind in "biuf" and outputs.shape[1:] == (count,):
            highest: NDArray[np.intp] = outputs.argmax(axis=1)
            if np.isnan(outputs.max()):
                highest[np.isnan(outputs).any(axis=1)] = -1
            return highest
        if outputs.ndim == 1 and kind in "UO":
            places = {name: number for number, name in enumerate(self.names)}
            return np.array([places.get(str(text), -1) for text in outputs], np.intp)
        if outputs.ndim != 1 or kind not in "biuf":
            return np.full(len(outputs), -1)
        if kind != "f" or count != 2:
            return np.where(np.isin(outputs, range(count)), outputs, -1).astype(np.intp)
        if self.is_logit:
            return np.where(np.isnan(outputs), -1, outputs > 0)
        return np.where((outputs >= 0) & (outputs <= 1), outputs > 0.5, -1)


def classified(
    predict: Callable[[Array], Any], schema: Schema, inputs: Array
) -> tuple[Classes, NDArray[np.intp]]:
    """Run an estimator on inputs as it takes them. Return its classes, and that of each row."""
    parts = in_batches(predict, inputs)
    if _are_several(parts[0]) or np.shape(parts[0][:1]) == ():
        return Classes(()), np.full(len(inputs), -1)
    outputs = np.concatenate(parts)
    classes = Classes.of(predict, Schema(classes=schema.classes), inputs, outputs)
    return classes, classes.numbers(outputs)


def _are_several(outputs: Any) -> bool:
    """Tell a model's several outputs from one output that is a plain list of rows."""
    if isinstance(outputs, list):
        return any(getattr(each, "ndim", 0) > 1 for each in outputs)
    return isinstance(outputs, dict | tuple)


def _stays_within_0_and_1(predict: Callable[[Any], Array], schema: Schema, rows: Array) -> bool:
    """Tell a probability from a logit by extreme rows, since 0.3 could be either.

    They are the same for every batch, so the verdict depends on the model alone.
    """
    random = np.random.default_rng(0)
    made_up: Any
    if schema.images:
        brightness = np.linspace(0, 1, _MADE_UP_ROWS).reshape(-1, 1, 1, 1)
        made_up = 255 * np.uint8(random.random((_MADE_UP_ROWS, *schema.images.shape)) < brightness)
    else:
        made_up = np.float32(1000 * random.normal(size=(_MADE_UP_ROWS, *rows.shape[1:])))
    if schema.categories:
        made_up = {
            name: np.resize(schema.categories.get(name) or column, column.shape)
            for name, column in zip(schema.columns, np.moveaxis(made_up, -1, 0), strict=False)
        }
    try:
        with np.errstate(all="ignore"):
            outputs = np.asarray(predict(made_up))
    except Exception:  # A model need not take such rows. Most single outputs are probabilities.
        return True
    return not ((outputs < -0.01) | (outputs > 1.01)).any()

"""Divide arrays, a `Dataset` or a `DataLoader` into an epoch's batches, with any `collate`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from sedna_like.backend.torch.batches import LABEL_KEYS, Collate, DatasetRows, TorchRows, as_tensor
from sedna_like.data.rows import Rows
from sedna_like.errors import SetupError, cause_of


class Batch(NamedTuple):
    """A batch, and the number of rows in it. That is None if the user has made the batch."""

    content: Any
    rows: int | None = None


class _CollatedRows(TorchRows):
    """Arrays, or lists of rows of any length, that reach `collate` as a `TensorDataset`'s rows."""

    collate: Collate

    def indexable(self, part: Any) -> Any:
        return part if isinstance(part, list) else super().indexable(part)

    def rows_of(self, part: Any, rows: Any) -> Any:
        row = part[rows] if isinstance(part, list) else part[[rows]][0]
        is_numeric = isinstance(row, np.ndarray | np.generic) and row.dtype.kind not in "OSU"
        return as_tensor(np.array(row)) if is_numeric else row

    def take(self, rows: Any) -> Any:
        return self.collate([TorchRows.take(self, row) for row in rows.tolist()])


class Batches:
    """Divides data in any of its forms into batches, once for each epoch.

    Args:
        size: The most rows in a batch, unless `data` is batched already.
        collate: The user's function that turns a list of rows into a batch, if there is one.
    """

    def __init__(self, data: Any, size: int, collate: Collate | None = None) -> None:
        self._size = size
        if isinstance(data, IterableDataset):
            data = DataLoader(data, size)
        if isinstance(data, DataLoader):
            self.source = _counting(data, collate)
        elif collate and isinstance(data, Dataset | list):
            self.source = DatasetRows(data, collate)
        elif collate:
            self.source = _CollatedRows.of(data)
            if not isinstance(self.source, Rows):
                raise _batched_already_error()
            self.source.collate = collate  # type: ignore[attr-defined]
        else:
            self.source = TorchRows.of(data)

    def epoch(
        self, number: int | None = None, *, shuffle: bool = False, pairs: bool = False
    ) -> Iterable[Batch]:
        """Return one epoch's batches.

        Args:
            number: The epoch's number in the whole job, from 0, for a sampler's `set_epoch`.
            pairs: Whether a last batch of one row is merged into the batch before it.
        """
        if not isinstance(self.source, Rows):
            _start_epoch(self.source, number)
            return (each if isinstance(each, Batch) else Batch(each) for each in self.source)
        count = len(self.source)
        order = torch.randperm(count).numpy() if shuffle else np.arange(count)
        starts = range(self._size, count - 1 if pairs else count, self._size)
        groups = np.split(order, starts) if count else ()
        return (Batch(self.source.take(rows), len(rows)) for rows in groups)


def without_labels(collate: Collate) -> Collate:
    """Adapt a user's `collate` to rows that are to be predicted, and so may have no labels.

    It was written for labelled rows. Each row therefore gets a stand-in, of the first form that
    `collate` takes: a number, or its own input. A row that is a dict needs none.
    """

    def collate_inputs(rows: list[Any]) -> Any:
        rows, zero, errors = [inputs for (inputs,) in rows], torch.tensor(0), []
        forms: list[Callable[[Any], Any]] = [lambda x: (x, zero), lambda x: (x, x), lambda x: x]
        if rows and isinstance(rows[0], Mapping):
            forms.reverse()
            forms[1:2] = [lambda x, key=key: {**x, key: zero} for key in LABEL_KEYS]
        elif rows and isinstance(rows[0], tuple):
            forms.insert(1, lambda x: (*x, zero))
        for form in forms:
            try:
                return collate([*map(form, rows)])
            except Exception as error:
                errors.append(error)
        raise SetupError(
            "collate() fails on the rows that are to be predicted. They are collated as in "
            "training, with a stand-in for each label. Give them in the form of the training rows.",
            private=f"The cause: {cause_of(errors[0])}.",
        ) from errors[0]

    return collate_inputs


def _counting(loader: Any, collate: Collate | None) -> Any:
    """Return a copy of a `DataLoader` whose batches say how many rows they were collated from.

    A batch's shape cannot tell that, since time may come first. The copy starts its own worker
    processes, which therefore get this round's seeds even if they are persistent.
    """
    if type(loader).__iter__ is not DataLoader.__iter__ or loader.batch_sampler is None:
        if collate:
            raise _batched_already_error()
        return loader
    counting = copy.copy(loader)
    chosen = collate if collate and loader.collate_fn is default_collate else loader.collate_fn
    counting.collate_fn, counting._iterator = partial(_counted, chosen), None
    return counting


def _counted(collate: Collate, rows: list[Any]) -> Batch:
    return Batch(collate(rows), len(rows) if isinstance(rows, list) else None)


def _batched_already_error() -> SetupError:
    return SetupError(
        "The data is in batches already, so collate() would never be called. Give its rows: "
        "(x, y), a list, a Dataset, or a DataLoader with a batch_size."
    )


def _start_epoch(loader: Any, number: int | None) -> None:
    """Seed the generators of a loader and its samplers, and tell them the epoch's `number`."""
    owners = [loader]
    for owner in owners:
        for name in ("sampler", "batch_sampler", "dataset"):
            part = getattr(owner, name, None)
            if part is not None and all(part is not each for each in owners):
                owners.append(part)
        # A generator would otherwise go on from wherever the process last left it.
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(int(torch.randint(2**62, ())))
        if number is not None and hasattr(owner, "set_epoch"):
            owner.set_epoch(number)

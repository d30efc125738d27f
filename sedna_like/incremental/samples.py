"""Labelled rows from files or arrays, and which of them are new."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sedna_like.data import DataSource, Schema, load
from sedna_like.data.schema.encoding import conform
from sedna_like.data.source import as_source
from sedna_like.errors import InputError
from sedna_like.storage.locations import open_store

Digests = NDArray[np.uint64]

HELD_OUT_ONE_IN = 5


def gather(data: Any, schema: Schema, reading: Mapping[str, Any]) -> list[DataSource]:
    """Return arrays, a file, or each file in a folder, in the form that the model takes."""
    if isinstance(data, str | Path):
        named = {file: load(file, **reading) for file in _files_at(str(data))}
    else:
        named = {} if data is None else {"The data": as_source(data)}
    for name, source in named.items():
        if not isinstance(source, DataSource) or source.y is None:
            raise InputError(f"{name} has no labels. Give x and y, or name the label's column.")
        if isinstance(source.x, Mapping | tuple) or isinstance(source.y, Mapping | tuple):
            raise InputError(f"{name} has several inputs or targets. Give one array of each.")
    return [conform(source, schema) for source in named.values() if len(source)]


def _files_at(location: str) -> list[str]:
    folder = Path(location).expanduser()
    if not folder.is_dir() and ("://" not in location or PurePath(location).suffix):
        return [location]
    store = open_store(location)
    # A leading dot lets a file be copied in under one name, and renamed once it is whole.
    files = [store.url(key) for key in store.keys("") if not key.startswith(".")]
    has_classes = folder.is_dir() and any(entry.is_dir() for entry in folder.glob("[!.]*"))
    return [location] if has_classes and not files else files


def joined(sources: Sequence[DataSource]) -> DataSource:
    try:
        x, y = (
            np.concatenate([np.asarray(each) for each in part])
            for part in zip(*sources, strict=True)
        )
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The data's rows do not go together: {error}. Give rows of one shape."
        ) from error
    return DataSource(x, y, columns=sources[0].columns)


def digests_of(source: DataSource) -> Digests:
    """Name each row by its content, so that files may be renamed, reordered or merged."""
    # In one dtype, or a file of float64 would make all that it is joined with look new.
    x, y = (
        part.astype("<f4") if part.dtype.kind in "fiub" else part.astype(str) for part in source
    )
    rows = (_bytes_of(row) + _bytes_of(label) for row, label in zip(x, y, strict=True))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8", len(x))


def _bytes_of(value: Any) -> bytes:
    return repr(value.tolist()).encode() if value.dtype.kind == "U" else bytes(value.tobytes())


def count_new(digests: Digests, seen: Digests) -> int:
    return (Counter(digests.tolist()) - Counter(seen.tolist())).total()


def split(source: DataSource, digests: Digests) -> tuple[DataSource, DataSource]:
    """Return the rows to train on and those held out. A row is on the same side in every step."""
    held = digests % HELD_OUT_ONE_IN == 0
    if held.all() or not held.any():
        raise InputError(
            f"{len(source)} new rows are too few, or too alike, to hold some out. "
            "Raise --min-samples, or give --valid-data."
        )
    x, y = source
    return (
        DataSource(x[~held], y[~held], columns=source.columns),
        DataSource(x[held], y[held], columns=source.columns),
    )

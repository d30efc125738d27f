"""Read the labelled rows for retraining, count the new ones, and hold some out for validation."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sedna_like.data import DataSource, Schema
from sedna_like.data.images import SUFFIXES, Images
from sedna_like.data.names import listed
from sedna_like.data.readers.files import LITTER
from sedna_like.data.readers.loading import read
from sedna_like.errors import InputError
from sedna_like.models.scoring import joined, labelled
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.store import open_store

Digests = NDArray[np.uint64]

HELD_OUT_ONE_IN = 5
_RECURRING_COPIES = 4


def check_same_columns(sources: Sequence[DataSource]) -> None:
    """Raise `InputError` if the tables do not all have the same columns in the same order."""
    orders = list(dict.fromkeys(tuple(source.columns) for source in sources if source.columns))
    if len(orders) > 1:
        raise InputError(
            f"One table has the columns {listed(orders[0])}, and another {listed(orders[1])}. "
            "The model has no schema that names its columns, so give all in the order it takes."
        )


def digests_of(source: DataSource) -> Digests:
    """Return a 64-bit hash of each row of a data set, computed from its inputs and its label.

    The hashes let a row be recognised again, whichever file it is in.
    """
    # In one dtype, or a file of float64 would make all that it is joined with look new.
    x, y = (
        part.astype("<f4") if part.dtype.kind in "fiub" else part.astype(str) for part in source
    )
    rows = (_bytes_of(row) + _bytes_of(label) for row, label in zip(x, y, strict=True))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8", len(x))


def _bytes_of(value: Any) -> bytes:
    return repr(value.tolist()).encode() if value.dtype.kind == "U" else bytes(value.tobytes())


def count_new(digests: Digests, seen: Digests) -> int:
    """Return how many rows are new, given hashes of the current rows and of those `seen` before.

    Duplicates count: a row that was seen once and now occurs three times adds two new rows.
    """
    return (Counter(digests.tolist()) - Counter(seen.tolist())).total()


def for_training_and_validation(
    new: DataSource, digests: Digests, old: list[DataSource], valid: list[DataSource]
) -> tuple[DataSource, DataSource]:
    """Split the data for a retraining, and return (training rows, held-out validation rows).

    The validation rows are `valid` if given, or else a fifth of the new data, `new`. That fifth is
    chosen by the rows' hashes, `digests`, so a row falls on the same side in every retraining.

    The training rows are `new` and the earlier data, `old`. Rows that equal a validation row are
    removed, unless `valid` is given and `new` has so few distinct rows that repeats are expected.
    """
    if valid:
        held_out = joined(valid)
    else:
        is_held = digests % HELD_OUT_ONE_IN == 0
        if is_held.all() or not is_held.any():
            raise InputError(
                f"{len(new)} new rows are too few, or too alike, to hold some out. "
                "Raise --min-samples, or give --valid-data."
            )
        held_out = rows_of(new, is_held)
    training, held = joined([new, *old]), digests_of(held_out)
    # Where a few distinct rows recur all the time, two equal rows are not the same measurement.
    has_few_distinct = len(np.unique(digests)) * _RECURRING_COPIES <= len(digests)
    if valid and has_few_distinct and not np.array_equal(np.sort(held), np.sort(digests)):
        return training, held_out
    if np.isin(digests, held).all():
        raise InputError(
            "The validation data is the new data, or includes all of it, so nothing new is left "
            "to train on. Give other rows, or leave it out."
        )
    return rows_of(training, ~np.isin(digests_of(training), held)), held_out


def rows_of(source: DataSource, chosen: NDArray[np.bool_ | np.int64]) -> DataSource:
    return DataSource(source.x[chosen], source.y[chosen], columns=source.columns)


def data_sets(data: Any, settings: ReadingSettings, schema: Schema) -> list[DataSource]:
    """Load labelled data as a list of non-empty data sets, preprocessed with the model's `schema`.

    `data` is in-memory arrays, a file, a folder with one data set in each file, or None.
    """
    if isinstance(data, str | Path):
        reader = partial(read, settings=settings, schema=schema)
        sources = [labelled(reader(file), schema, file) for file in _files_at(str(data), reader)]
    else:
        sources = [] if data is None else [labelled(data, schema)]
    return [source for source in sources if len(source)]


def _files_at(location: str, reader: Callable[[str], DataSource]) -> list[str]:
    """List the paths of the data sets in `location`, which is a file or a folder.

    Each file in a folder is one data set. A folder with a subfolder of images for each class is
    itself a single data set.
    """
    if "://" not in location and not Path(location).expanduser().is_dir():
        return [location]
    store = open_store(location)
    # A leading dot lets a file be copied in under one name, and renamed once it is whole.
    files = [store.url(key) for key in store.keys("") if not LITTER.search(key)]
    nested = [key for key in store.walk("") if "/" in key and not LITTER.search(key)]
    has_images = any(key.lower().endswith(SUFFIXES) for key in nested)
    if has_images and not any(_is_data(file, reader) for file in files):
        return [location]
    # A table beside folders of images may be their index.
    if files and nested and not (has_images and any(_is_index(file, reader) for file in files)):
        raise InputError(
            f"{location} holds files, and also the folder {listed([nested[0].split('/')[0]])}, "
            "which would not be read. Move its files up, or start its name with a dot to skip it."
        )
    # In S3, an empty folder cannot be told from a file but by its name.
    is_file = "://" in location and not location.endswith("/") and PurePath(location).suffix
    return files or ([location] if nested or is_file else [])


def _is_index(file: str, reader: Callable[[str], DataSource]) -> bool:
    return isinstance(reader(file).x, Images)


def _is_data(file: str, reader: Callable[[str], DataSource]) -> bool:
    """Return whether a file can be read as labelled data, unlike a README, for example."""
    try:
        return file.lower().endswith(".npz") or reader(file).y is not None
    except InputError:
        return False

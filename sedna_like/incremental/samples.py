"""Which labelled rows are new, and which are held out."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sedna_like.data import DataSource, Schema
from sedna_like.data.images import SUFFIXES
from sedna_like.data.names import listed
from sedna_like.data.readers.image_sets import LITTER
from sedna_like.data.readers.loading import read
from sedna_like.errors import InputError
from sedna_like.models.labelled import labelled
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.locations import open_store

logger = logging.getLogger(__name__)

Digests = NDArray[np.uint64]

HELD_OUT_ONE_IN = 5


def check_same_columns(sources: Sequence[DataSource]) -> None:
    """A model without a schema takes columns by position, so nothing has put them in order."""
    orders = list(dict.fromkeys(tuple(source.columns) for source in sources if source.columns))
    if len(orders) > 1:
        raise InputError(
            f"One table has the columns {listed(orders[0])}, and another {listed(orders[1])}. "
            "The model has no schema that names its columns, so give all in the order it takes."
        )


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
    return rows_of(source, ~held), rows_of(source, held)


def without(source: DataSource, unwanted: Digests) -> DataSource:
    return rows_of(source, ~np.isin(digests_of(source), unwanted))


def rows_of(source: DataSource, chosen: NDArray[np.bool_ | np.int64]) -> DataSource:
    return DataSource(source.x[chosen], source.y[chosen], columns=source.columns)


def data_sets(data: Any, settings: ReadingSettings, schema: Schema) -> list[DataSource]:
    """Return the labelled rows of arrays, a file, or each file in a folder, ready for the model."""
    if isinstance(data, str | Path):
        reader = partial(read, settings=settings, schema=schema)
        sources = [labelled(reader(file), schema, file) for file in _files_at(str(data), reader)]
    else:
        sources = [] if data is None else [labelled(data, schema)]
    return [source for source in sources if len(source)]


def _files_at(location: str, reader: Callable[[str], DataSource]) -> list[str]:
    """List the data sets at `location`. A file is one, and so is a folder of images by class."""
    if "://" not in location and not Path(location).expanduser().is_dir():
        return [location]
    store = open_store(location)
    # A leading dot lets a file be copied in under one name, and renamed once it is whole.
    files = [store.url(key) for key in store.keys("") if not LITTER.search(key)]
    nested = [key for key in store.walk("") if "/" in key and not LITTER.search(key)]
    has_images = any(key.lower().endswith(SUFFIXES) for key in nested)
    if has_images and not any(_is_data(file, reader) for file in files):
        return [location]
    if files and nested:
        logger.warning("Only the files directly in %s are read, and not its folders.", location)
    # In S3, an empty folder cannot be told from a file but by its name.
    is_file = "://" in location and not location.endswith("/") and PurePath(location).suffix
    return files or ([location] if nested or is_file else [])


def _is_data(file: str, reader: Callable[[str], DataSource]) -> bool:
    """Tell a note beside folders of images from an index of them, or from a table."""
    try:
        return file.lower().endswith(".npz") or reader(file).y is not None
    except InputError:
        return False

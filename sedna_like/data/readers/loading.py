"""Read a site's data from the files that its staff saved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from sedna_like.data.names import key_of
from sedna_like.data.readers import files
from sedna_like.data.readers.arrays import read_npz
from sedna_like.data.readers.image_sets import read_image_folder, read_image_index
from sedna_like.data.schema.encoding import Schema
from sedna_like.data.source import DataSource
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.weights.layout import Array

_DELIMITED = (".csv", ".tsv", ".tab", ".psv", ".txt", ".data", ".dat", ".train", ".test", "")
_KINDS = "CSV, TSV, .xlsx, .parquet, .npz, a folder of images by class, or a .txt index of images"


def load(
    source: str | Path, *, label: str | Sequence[str] | None = None, **options: Any
) -> DataSource:
    """Read a table, an .npz, a folder of images or an index of them, from a path or s3://.

    What cannot be read for certain raises `InputError`, with the file, row, column and remedy.

    Args:
        source: A CSV, TSV, Excel, Parquet or .npz file, a folder of images by class, or a .txt
            file of `path label` lines.
        label: The column, or the array of an .npz, that holds the targets. With a list of
            columns, the targets have one column for each.
        options: The flags of `sedna-like inspect`, as keywords: `column_names`, `features`,
            `ignore`, `categories`, `missing`, `decimal`, `sheet`, `image_size`, `channels`,
            `pixel_range`.
    """
    return read(source, ReadingSettings.of({"label": label, **options}))


def read(
    location: str | Path,
    settings: ReadingSettings,
    schema: Schema | None = None,
    *,
    training: Sequence[DataSource] | None = None,
) -> DataSource:
    """Read a data file or a folder of images. Every command reads its data through this function.

    Args:
        location: A path or s3://.
        settings: The user's reading flags.
        schema: That of the model which is to take the rows. Only its columns are read, and with
            missing=mean, empty cells take its means.
        training: The training data that goes with these rows. With missing=mean, and no means in
            the schema, empty cells take its means, and not those of the file itself. An empty
            list therefore makes such cells an error.
    """
    location, means = str(location), None
    if schema and schema.columns and not location.lower().endswith(".npz"):
        # A category or class such as 007 must stay as it is written.
        text = [*schema.categories]
        has_class_names = schema.classes and not schema.takes_class_numbers
        if settings.label and (has_class_names or settings.label in settings.categories):
            text.append(settings.label)
        settings = replace(settings, features=schema.columns, categories=tuple(text))
    if schema and schema.mean:
        means = dict(zip(map(key_of, schema.columns), schema.mean, strict=False))
    elif training is not None and settings.missing == "mean":
        means = _column_means(training)
    try:
        return _read(location, settings, means)
    except MemoryError:
        raise InputError(
            f"{location} does not fit in the memory that this process may use. Give it more, or a "
            "file with fewer rows or columns."
        ) from None


def _column_means(tables: Sequence[DataSource]) -> dict[str, float]:
    """Return each column's mean over the rows of all `tables`, by the key of its name."""
    sums: dict[str, Array] = {}
    for table in (table for table in tables if table.columns):
        for name, total in zip(table.columns or (), table.x.sum(0, np.float64), strict=True):
            sums[key_of(name)] = sums.get(key_of(name), 0) + np.array([total, len(table)])
    return {key: float(total / rows) for key, (total, rows) in sums.items()}


def _read(
    location: str, settings: ReadingSettings, means: Mapping[str, float] | None
) -> DataSource:
    suffix = PurePath(location).suffix.lower()
    if files.is_folder(location):
        return read_image_folder(location, settings)
    if suffix == ".npz":
        return read_npz(location, settings)
    # Excel saves "Unicode Text" as .txt too, but only a table has columns to name.
    if suffix == ".txt" and not (settings.label or settings.features or settings.column_names):
        return read_image_index(location, settings)
    # Late, because pandas is slow to import and an aggregator reads no tables.
    from sedna_like.data.readers.delimited import read_delimited
    from sedna_like.data.readers.excel import read_excel
    from sedna_like.data.readers.parquet import read_parquet
    from sedna_like.data.readers.table import to_source

    if suffix in _DELIMITED:
        return to_source(read_delimited(location, settings), settings, means)
    if suffix in (".xlsx", ".xlsm"):
        return to_source(read_excel(location, settings), settings, means)
    if suffix in (".parquet", ".pq"):
        return to_source(read_parquet(location, settings), settings, means)
    files.read(location)
    raise InputError(
        f"Cannot tell from its name how to read {location}. Give {_KINDS}. If it is a table in "
        "plain text, end its name in .csv."
    )

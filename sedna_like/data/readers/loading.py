"""Load a site's data from a table, an .npz file or a set of images, choosing the right reader."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from sedna_like.data.masks import EVIDENT_MEANINGS
from sedna_like.data.names import key_of, listed
from sedna_like.data.readers import files
from sedna_like.data.readers.image_sets import read_image_folder, read_image_index
from sedna_like.data.schema.encoding import Schema
from sedna_like.data.source import DataSource, DeferredColumns, as_table
from sedna_like.errors import InputError, SetupError
from sedna_like.monitoring import progress_bar
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.store import open_store
from sedna_like.weights.layout import Array

_KEPT_UNROUNDED_BYTES = 2**24
"""The most float64 cells, in bytes, that a table keeps in case an analysis needs them."""
_TAKEN = {"x", "output", "time", "version", "id"}
"""The names of the arrays in an .npz file that `sedna-like incremental take` writes, which holds
inputs that were collected during inference. A file with no other arrays may be loaded without
labels."""


def load(
    source: str | Path, *, label: str | Sequence[str] | None = None, **options: Any
) -> DataSource:
    """Read a table, an .npz, a folder of images or an index of them, from a path or s3://.

    Ambiguous or invalid data raises `InputError`, which lists every problem in a table, with its
    row, its column and the flags that fix it.

    Args:
        source: A CSV or TSV file, which may be in a .gz or .zip; an Excel, Parquet, JSON Lines
            or .npz file; a folder of images by class, or of images and their segmentation masks; or
            a .txt file of `path label` or `image mask` lines.
        label: The column, or the array of an .npz, that holds the targets. With a list of
            columns, the targets have one column for each. For segmentation, the masks' folder, if
            its name is not a usual one.
        options: The flags of `sedna-like inspect`, as keywords: `column_names`, `features`,
            `ignore`, `categories`, `text`, `missing`, `decimal`, `encoding`, `sheet`, `image_size`,
            `channels`, `pixel_range`, `mask_values`.
    """
    return read(source, ReadingSettings.of({"label": label, **options}))


def read(
    location: str | Path,
    settings: ReadingSettings,
    schema: Schema | None = None,
    *,
    training: Sequence[DataSource] | None = None,
    site_column: str = "",
    keeps_rows: bool = False,
) -> DataSource:
    """Read a data file or a folder of images. Every command reads its data through this function.

    Args:
        location: A path or an s3:// URL.
        settings: The user's options for reading, such as the label column.
        schema: The schema of the model for which the data is read. Only the schema's columns are
            read. With missing=mean, empty cells are filled with the schema's column means.
        training: The training data, when the file holds validation data. With missing=mean, and no
            means in the schema, empty cells are filled with the training data's column means.
        keeps_rows: Whether each row needs a prediction. Then no row may be dropped, and no empty
            cell may be filled with the file's own means.
        site_column: The column by which a simulation divides the rows among sites. It may hold ids
            or names, because it is taken out before training.
    """
    location = str(location)
    path, is_remote = Path(location).expanduser(), "://" in location
    settings, means, fixed = reading_for(
        location, settings, schema, training, keeps_rows=keeps_rows
    )
    if not (is_remote or os.path.lexists(path)):
        raise SetupError(f"There is no data file {path.absolute()}. Check the path.")
    try:
        with progress_bar(f"Reading {location}"):
            if reader := _reader_unless_table(location, settings):
                return reader(location, settings)
            # Otherwise a row's answer would depend on whether the other rows need float64.
            is_exact = bool(keeps_rows and schema and schema.columns and schema._needs_float64)
            source = _read_table(location, settings, means, site_column, fixed, is_exact)
        is_large = sum(each.nbytes for each in source._unrounded.values()) > _KEPT_UNROUNDED_BYTES
        if is_large and (is_remote or path.is_file()):  # A pipe cannot be read again.
            place = location if is_remote else str(path.absolute())
            again = partial(_read_table, place, settings, means, site_column, fixed, is_exact)
            deferred = DeferredColumns(partial(_unrounded_again, place, again, _digest(source)))
            return replace(source, _unrounded=deferred)
        return source
    except MemoryError:
        raise InputError(
            f"{location} does not fit in the memory that this process may use. Give it more, or a "
            "file with fewer rows or columns."
        ) from None


def _read_table(
    location: str,
    settings: ReadingSettings,
    means: dict[str, float] | None,
    site_column: str,
    fixed: Sequence[str],
    is_exact: bool,
) -> DataSource:
    # Late, because pandas is slow to import and an aggregator reads no tables.
    from sedna_like.data.readers.table import to_source, warn_of_changes
    from sedna_like.data.readers.table_formats import read_table

    table = None
    if site_column and settings.features:
        with suppress(InputError):  # A file of validation data need not have that column.
            features = (*settings.features, site_column)
            table = read_table(location, replace(settings, features=features))
    table = read_table(location, settings) if table is None else table
    source = to_source(table, means, site_column, fixed, is_exact=is_exact)
    warn_of_changes(table)
    return source


def _unrounded_again(
    location: str, again: Callable[[], DataSource], digest: bytes
) -> Mapping[str, Array]:
    source = again()
    if _digest(source) != digest:
        raise SetupError(
            f"{location} has changed since it was loaded, and an analysis needs all its digits. "
            "Load it again."
        )
    return source._unrounded


def _digest(source: DataSource) -> bytes:
    digest = xxhash.xxh3_128()
    for name, cells in source._unrounded.items():
        digest.update(ascii(name).encode())
        digest.update(np.ascontiguousarray(cells).data)
    return digest.digest()


def reading_for(
    location: str,
    settings: ReadingSettings,
    schema: Schema | None,
    training: Sequence[DataSource] | None = None,
    *,
    keeps_rows: bool,
) -> tuple[ReadingSettings, dict[str, float] | None, list[str]]:
    """Fit the user's reading settings to a model's schema. The arguments are those of `read`.

    Return the settings, the means that fill empty cells (None for the file's own), and the names of
    the settings that the user cannot change.
    """
    name, means, fixed = location.lower(), None, ["missing"] if keeps_rows else []
    if schema and schema.columns and not name.endswith(".npz"):
        # A category or class such as 007 must stay as it is written.
        text = [*schema.categories]
        has_class_names = schema.classes and not schema.takes_class_numbers
        if settings.label and (has_class_names or settings.label in settings.categories):
            text.append(settings.label)
        settings = replace(settings, features=schema.columns, categories=tuple(text))
        fixed += ["features", "ignore", "categories"]
    elif schema and settings.text:
        # The model takes no other column.
        is_named = settings.label and schema.classes and not schema.takes_class_numbers
        named = (str(settings.label),) if is_named else settings.categories
        settings = replace(settings, features=settings.text, categories=named)
    if schema and schema.exact_inputs == "with_gaps" and settings.missing == "refuse":
        settings = replace(settings, missing="keep")
    if schema and schema.images:
        # Unlike images, masks are resized as they are loaded.
        settings = replace(settings, image_size=schema.images.shape[:2])
        if not settings.mask_values and schema.images.masks not in EVIDENT_MEANINGS:
            settings = replace(settings, mask_values=tuple(schema.images.masks.split(",")))
    if schema and schema.mean:
        means = dict(zip(map(key_of, schema.columns), schema.mean, strict=False))
    elif keeps_rows or (training is not None and settings.missing == "mean"):
        means = _column_means(training or ())
    return settings, means, fixed


def is_table(location: str, settings: ReadingSettings) -> bool:
    """Return whether `read` takes `location` for a table, and not for arrays or images."""
    return _reader_unless_table(location, settings) is None


def _reader_unless_table(
    location: str, settings: ReadingSettings
) -> Callable[[str, ReadingSettings], DataSource] | None:
    path = Path(location).expanduser()
    if open_store(location).walk("") if "://" in location else path.is_dir():
        if settings.text:
            raise SetupError(f"{location} is a folder, but `text` names columns. Give a table.")
        return read_image_folder
    if path.name.lower().endswith(".npz"):
        return _read_npz
    # Excel saves "Unicode Text" as .txt too, but only a table has columns to name.
    names_columns = settings.label or settings.features or settings.column_names or settings.text
    return read_image_index if path.name.lower().endswith(".txt") and not names_columns else None


def _column_means(tables: Sequence[DataSource]) -> dict[str, float]:
    """Return each column's mean over the rows of all `tables`, keyed by its normalised name."""
    sums: dict[str, Array] = {}
    for table in (as_table(table) for table in tables if table.columns):
        for name, total in zip(table.columns or (), table.x.sum(0, np.float64), strict=True):
            sums[key_of(name)] = sums.get(key_of(name), 0) + np.array([total, len(table)])
    return {key: float(total / rows) for key, (total, rows) in sums.items()}


def _read_npz(location: str, settings: ReadingSettings) -> DataSource:
    if settings.features or settings.ignore or settings.categories or settings.text:
        raise SetupError(
            f"{location} has no columns to pick. Give only `label` and `column_names`."
        )
    label, arrays = settings.label or "y", {}
    remedy = "Save it with numpy.savez(path, x=..., y=...). `label` names another array than y."
    with (
        files.parsing(location, remedy),
        files.opened(location) as content,
        files.open_zip(content, location) as archive,
    ):
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        for name in members.keys() & {"x", label}:
            with archive.open(members[name]) as file:
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
                # A checksum is compared only at a member's end, and a damaged shape stops short.
                if file.read(1):
                    raise ValueError(f"{name} holds more than its shape says")
    needed = {"x"} if _TAKEN.issuperset(members) and not settings.label else {"x", label}
    if lacking := listed(sorted(needed - arrays.keys())):
        raise InputError(f"{location} has no array {lacking}, only {listed(members)}. {remedy}")
    try:
        return DataSource(arrays["x"], arrays.get(label), columns=settings.column_names or None)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None

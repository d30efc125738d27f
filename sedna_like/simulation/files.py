"""Read the data files of `sedna-like simulate`, and divide them among its workers."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sedna_like.data import (
    DataSource,
    load,
    partition_by_column,
    partition_by_dirichlet,
    partition_by_labels,
    partition_evenly,
)
from sedna_like.data.partitioners import without_column
from sedna_like.data.readers.loading import read
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.simulation.workers import Parts

logger = logging.getLogger(__name__)

DEFAULT_WORKERS = 10


def load_parts(
    train_files: Sequence[str],
    valid_files: Sequence[str],
    *,
    reading: ReadingSettings,
    partition: str | None,
    workers: int | None,
    seed: int,
) -> tuple[Parts, Any]:
    """Read data files, and split them into each simulated worker's training and validation data."""
    kind, _, column = (partition or "").partition(":")
    is_divided = len(train_files) == 1 and (kind != "column" or not column)
    parts = DEFAULT_WORKERS if workers is None else workers
    if len(valid_files) not in (0, 1, parts if is_divided else len(train_files)):
        holders = f"{parts} workers" if is_divided else f"{len(train_files)} of --train-data"
        raise InputError(
            f"There are {len(valid_files)} files of --valid-data for {holders}. "
            "Give one for each, or one in all."
        )
    if len(train_files) > 1 and partition is not None:
        raise InputError("Several files of --train-data are a partition. Leave out --partition.")
    reader = partial(read, settings=reading, site_column="" if is_divided else column)
    training = [reader(file) for file in train_files]
    are_paired = len(valid_files) == len(training)
    validation = [
        reader(file, training=[training[index]] if are_paired else training)
        for index, file in enumerate(valid_files)
    ]
    if training[0].columns and training[0].y is None:
        logger.warning("No --label was given, so every column is an input.")
    shared = validation[0] if len(validation) == 1 else None
    if len(training) > 1:
        stems = [Path(file).stem for file in train_files]
        names = stems if len(set(stems)) == len(stems) else _numbered(stems)
        own = dict(zip(names, validation, strict=True)) if len(validation) > 1 else shared
        return dict(zip(names, training, strict=True)), own
    if is_divided:
        divided = _divided(training[0], partition or "even", parts, seed)
        return divided, validation if len(validation) > 1 else shared
    sites = _by_column(train_files[0], training[0], column)
    if shared is None:
        return sites, None
    try:
        own = _by_column(valid_files[0], shared, column)
    except InputError:
        # The validation file does not say which site each row belongs to.
        return sites, shared
    if own.keys() <= sites.keys():
        return sites, own
    if shared.columns:
        # The validation file has sites that do not train, so it is used whole, without the column.
        shared = without_column(shared, column)[0]
    return sites, shared


def _numbered(stems: Sequence[str]) -> list[str]:
    return [f"{stem}-{number}" for number, stem in enumerate(stems, 1)]


def _divided(data: DataSource, partition: str, parts: int, seed: int) -> list[DataSource]:
    match partition.split(":"):
        case ["even"]:
            return partition_evenly(data, parts, seed=seed)
        case ["dirichlet", text] if (alpha := _parsed(float, text)) is not None:
            return partition_by_dirichlet(data, parts, alpha=alpha, seed=seed)
        case ["labels", text] if (count := _parsed(int, text)) is not None:
            return partition_by_labels(data, parts, labels_each=count, seed=seed)
    raise InputError(
        f"--partition is {partition!r}. Write even, dirichlet:ALPHA, labels:COUNT or column:NAME, "
        "such as dirichlet:0.5."
    )


def _parsed(kind: type, text: str) -> Any:
    try:
        return kind(text)
    except ValueError:
        return None


def _by_column(file: str, data: DataSource, column: str) -> dict[str, DataSource]:
    # A file of arrays has no columns, but may have an array of that name.
    return partition_by_column(data, column if data.columns else load(file, label=column).y)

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
    wants_label: bool = True,
) -> tuple[Parts, Any]:
    """Read data files, and split them into each simulated worker's training and validation data."""
    warn = _warn_if_unlabelled if wants_label else lambda _: None
    if len(train_files) != 1:
        if partition is not None:
            raise InputError("--partition divides one file of --train-data. Leave out --partition.")
        sites, valid = _sites_of_files(train_files, valid_files, reading)
        warn(next(iter((sites or valid).values())))
        return sites, valid
    kind, _, column = (partition or "").partition(":")
    is_divided = kind != "column" or not column
    parts = DEFAULT_WORKERS if workers is None else workers
    if len(valid_files) not in (0, 1, parts if is_divided else 1):
        holders = f"{parts} workers" if is_divided else "1 of --train-data"
        raise InputError(
            f"There are {len(valid_files)} files of --valid-data for {holders}. "
            "Give one for each, or one in all."
        )
    reader = partial(read, settings=reading, site_column="" if is_divided else column)
    training = reader(train_files[0])
    validation = [reader(file, training=[training]) for file in valid_files]
    warn(training)
    shared = validation[0] if len(validation) == 1 else None
    if is_divided:
        divided = _divided(training, partition or "even", parts, seed)
        return divided, validation if len(validation) > 1 else shared
    sites = _by_column(train_files[0], training, column)
    if shared is None:
        return sites, None
    try:
        return sites, _by_column(valid_files[0], shared, column)
    except InputError:
        # The validation file does not say which site each row belongs to.
        return sites, shared


def _sites_of_files(
    train_files: Sequence[str], valid_files: Sequence[str], reading: ReadingSettings
) -> tuple[dict[str, DataSource], dict[str, DataSource]]:
    """Read one site's rows from each file, and name the site after its file.

    If there is a validation file for each site that trains, those come first, in the same order.
    Any other belongs to the site of its name, which may be a site that only evaluates.
    """
    if not (train_files or valid_files):
        raise InputError("Give --train-data, or --valid-data alone with --rounds 0.")
    names = _names_of(train_files, 1)
    training = {name: read(file, reading) for name, file in zip(names, train_files, strict=True)}
    paired = names if len(valid_files) >= len(names) else []
    others = _names_of(valid_files[len(paired) :], len(names) + 1, taken=paired)
    validation = {}
    for name, file in zip([*paired, *others], valid_files, strict=True):
        # With missing=mean, a site that only evaluates takes the means of all training rows.
        trained_on = [training[name]] if name in training else list(training.values())
        validation[name] = read(file, reading, training=trained_on or None)
    return training, validation


def _names_of(files: Sequence[str], first: int, taken: Sequence[str] = ()) -> list[str]:
    """Return the files' stems, numbered from `first` if they would clash."""
    stems = [Path(file).stem for file in files]
    if len({*stems, *taken}) == len(stems) + len(taken):
        return stems
    return [f"{stem}-{number}" for number, stem in enumerate(stems, first)]


def _warn_if_unlabelled(data: DataSource) -> None:
    if data.columns and data.y is None:
        logger.warning("No --label was given, so every column is an input.")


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

"""Labelled rows from files or arrays, in the form that a model takes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from sedna_like.data import DataSource, Schema
from sedna_like.data.images import SUFFIXES, Images
from sedna_like.data.readers.image_sets import LITTER
from sedna_like.data.schema.encoding import conform
from sedna_like.data.source import as_source
from sedna_like.errors import InputError
from sedna_like.models.model import read_rows
from sedna_like.storage.locations import open_store

logger = logging.getLogger(__name__)


def gather(data: Any, schema: Schema, reading: Mapping[str, Any]) -> list[DataSource]:
    """Return arrays, a file, or each file in a folder, in the form that the model takes."""
    if isinstance(data, str | Path):
        read = partial(read_rows, schema=schema, reading=reading)
        named = {file: read(file) for file in _files_at(str(data), read)}
    else:
        named = {} if data is None else {"The data": as_source(data)}
    for name, source in named.items():
        if not isinstance(source, DataSource) or source.y is None:
            raise InputError(f"{name} has no labels. Give x and y, or name the label's column.")
        if isinstance(source.x, Mapping | tuple) or isinstance(source.y, Mapping | tuple):
            raise InputError(f"{name} has several inputs or targets. Give one array of each.")
    return [_as_in_training(source, schema) for source in named.values() if len(source)]


def _as_in_training(source: DataSource, schema: Schema) -> DataSource:
    if isinstance(source.x, Images) and schema.images:
        source = replace(source, x=source.x.at(schema.images))
    conformed: DataSource = conform(source, schema)
    return conformed


def _files_at(location: str, read: Callable[[str], DataSource]) -> list[str]:
    """A file, and a folder of images by class, are one data set each."""
    if "://" not in location and not Path(location).expanduser().is_dir():
        return [location]
    store = open_store(location)
    # A leading dot lets a file be copied in under one name, and renamed once it is whole.
    files = [store.url(key) for key in store.keys("") if not LITTER.search(key)]
    nested = [key for key in store.walk("") if "/" in key and not LITTER.search(key)]
    has_images = any(key.lower().endswith(SUFFIXES) for key in nested)
    if has_images and not any(_is_data(file, read) for file in files):
        return [location]
    if files and nested:
        logger.warning("Only the files directly in %s are read, and not its folders.", location)
    # In S3, an empty folder cannot be told from a file but by its name.
    is_file = "://" in location and not location.endswith("/") and PurePath(location).suffix
    return files or ([location] if nested or is_file else [])


def _is_data(file: str, read: Callable[[str], DataSource]) -> bool:
    """Tell a note beside folders of images from an index of them, or from a table."""
    try:
        return file.lower().endswith(".npz") or read(file).y is not None
    except InputError:
        return False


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

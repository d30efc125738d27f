"""Labelled rows from files or arrays, in the form that a model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sedna_like.data import DataSource, Schema
from sedna_like.data.images import Images
from sedna_like.data.schema.encoding import conform
from sedna_like.data.source import as_source
from sedna_like.errors import InputError


def labelled(data: Any, schema: Schema, name: str = "The data") -> DataSource:
    """Encode and scale rows and their labels as in training, refusing data that has no labels."""
    source = as_source(data)
    if not isinstance(source, DataSource) or source.y is None:
        raise InputError(f"{name} has no labels. Give x and y, or name the label's column.")
    if isinstance(source.x, Mapping | tuple) or isinstance(source.y, Mapping | tuple):
        raise InputError(f"{name} has several inputs or targets. Give one array of each.")
    if isinstance(source.x, Images) and schema.images:
        source = replace(source, x=source.x.at(schema.images))
    conformed: DataSource = conform(source, schema) if len(source) else source
    return conformed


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

"""What the columns and labels mean: each site describes its own, and all adopt one schema."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sedna_like.data.source import DataSource
from sedna_like.errors import printable


@dataclass(frozen=True)
class Description:
    """What a site tells the aggregator about its data. It holds no rows."""

    columns: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    """The text labels that occur."""


@dataclass(frozen=True)
class Schema:
    """The job's column order and class numbering. Each is empty where the data has none."""

    columns: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """A text label becomes its index here."""


def describe(train_data: Any, valid_data: Any = None) -> Description:
    sources = [data for data in (train_data, valid_data) if isinstance(data, DataSource)]
    labels = {label for source in sources for label in _text_labels(source)}
    columns = next((source.columns for source in sources if source.columns), ())
    return Description(columns, tuple(sorted(labels)))


def agree(descriptions: Mapping[str, Description]) -> Schema:
    """Take the columns of the first site by name, and the sorted union of all labels."""
    sites = [descriptions[name] for name in sorted(descriptions)]
    columns = next((site.columns for site in sites if site.columns), ())
    return Schema(columns, tuple(sorted({label for site in sites for label in site.labels})))


def mismatch(description: Description, schema: Schema) -> str | None:
    """Say why a site's data cannot be brought to `schema`."""
    if description.columns and schema.columns:
        if missing := set(schema.columns) - set(description.columns):
            return f"its data lacks the job's columns {_listed(missing)}"
        if extra := set(description.columns) - set(schema.columns):
            return f"its data has the columns {_listed(extra)}, which the job has not"
    if unknown := set(description.labels) - set(schema.classes):
        return f"its labels {_listed(unknown)} are not among the job's classes"
    return None


def conform(data: Any, schema: Schema) -> Any:
    """Return `data` with the schema's column order, and its text labels as class numbers."""
    if not isinstance(data, DataSource):
        return data
    if data.columns and schema.columns and data.columns != schema.columns:
        order = [data.columns.index(column) for column in schema.columns]
        data = replace(data, x=np.asarray(data.x)[:, order], columns=schema.columns)
    if _text_labels(data):
        data = replace(data, y=np.searchsorted(schema.classes, np.asarray(data.y, str)))
    return data


def _text_labels(source: DataSource) -> list[str]:
    y = source.y
    if isinstance(y, np.ndarray) and y.ndim == 1 and len(y) and isinstance(y[0], str):
        return [str(label) for label in np.unique(y)]
    return []


def _listed(names: set[str]) -> str:
    return printable(", ".join(map(repr, sorted(names))), 200)

"""Encode a site's table as the `SiteRows` that an analysis sums over."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sedna_like.analyses.base import Analysis, SiteRows, name_of
from sedna_like.data import Schema
from sedna_like.data.names import key_of, listed, places_in
from sedna_like.data.source import DataSource, as_source, as_table, text_labels
from sedna_like.errors import SetupError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.weights.layout import Array


def reading_for(analysis: Analysis | None, reading: ReadingSettings) -> ReadingSettings:
    """Return the settings with which to read a file: gaps are kept if the analysis takes them."""
    keeps_gaps = analysis is not None and analysis.takes_gaps and reading.missing == "refuse"
    return replace(reading, missing="keep") if keeps_gaps else reading


def site_rows(analysis: Analysis, data: Any, schema: Schema) -> SiteRows:
    """Encode a table for `analysis`. Raise `SetupError` if it cannot take the table.

    Rows of a class that the schema lacks are left out.
    """
    table = table_of(analysis, data)
    x, y = encoded_inputs(table, schema), _labels(analysis, table, schema)
    allowed = ~np.isinf(x) if analysis.takes_gaps else np.isfinite(x)
    if not allowed.all():
        names = [schema.inputs[place] for place in np.flatnonzero(~allowed.all(axis=0))]
        raise SetupError(
            f"The analysis {name_of(analysis)} cannot take the empty or infinite cells in "
            f"{listed(names)}. Fill them in, or leave out their rows. For a file, `missing` does "
            "either."
        )
    if text_labels(table.y) and not (is_known := y[:, 0] >= 0).all():
        x, y = np.asfortranarray(x[is_known]), y[is_known]
    x.flags.writeable = y.flags.writeable = False
    return SiteRows(x, y, schema)


def table_of(analysis: Analysis, data: Any) -> DataSource:
    """Return a site's data as a table with named columns, which is all that an analysis takes."""
    source = source_of(data)
    table = as_table(source) if isinstance(source, DataSource) else None
    if isinstance(source, DataSource) and source.text:
        raise SetupError(f"An analysis takes no free text. Leave out {listed(source.text)}.")
    # A survival curve needs only its label.
    is_unnamed = table is None or not (
        table.columns or (analysis.labels and np.shape(table.x)[1:] == (0,))
    )
    if table is None or is_unnamed or np.ndim(table.x) != 2:
        raise SetupError(
            f"The analysis {name_of(analysis)} needs a table with named columns. Give a file such "
            "as a CSV, a DataFrame with its labels as (frame, y), or DataSource(x, y, columns=...)."
        )
    if not table._unrounded:
        return table
    x = _unrounded(table.x, table.columns or (), table._unrounded)
    y = _unrounded(table.y, table.label_columns, table._unrounded)
    return replace(table, x=x, y=y, _unrounded={})


def source_of(data: Any) -> Any:
    """Return an `(x, y)` pair, or a DataFrame without labels, as a `DataSource`."""
    return DataSource(data) if hasattr(data, "iloc") else as_source(data)


def _unrounded(cells: Any, names: Sequence[str], exact: Mapping[str, Array]) -> Any:
    """Return float32 `cells` with all their file's digits, unless they have changed since."""
    if not isinstance(cells, np.ndarray) or cells.dtype != np.float32 or not cells.size:
        return cells
    columns = np.array(cells.reshape(len(cells), -1), np.float64, order="F")
    for name, column in zip(names, columns.T, strict=False):
        if name in exact and np.array_equal(exact[name].astype(np.float32), column, equal_nan=True):
            column[:] = exact[name]
    return columns.reshape(cells.shape)


def encoded_inputs(table: DataSource, schema: Schema) -> Array:
    """Return a table's inputs as float64 in the schema's order, one-hot, unscaled and with gaps.

    A text value that the schema lacks is none of its categories. Each column is contiguous.
    """
    own = {key_of(name): texts for name, texts in table.categories.items()}
    wider = {}
    for name, known in schema.categories.items():
        texts = own.get(key_of(name), ())
        wider[name] = (*known, *sorted(set(texts) - places_in(known, texts).keys()))
    x, start = np.empty((len(table), len(schema.inputs)), order="F"), 0
    for name, cells in replace(schema, categories=wider)._read_columns(table).items():
        is_text, column = name in schema.categories, cells[:, None]
        width = len(schema.categories[name]) if is_text else 1
        x[:, start : start + width] = column == np.arange(width) if is_text else column
        start += width
    return x


def _labels(analysis: Analysis, table: DataSource, schema: Schema) -> Array:
    """Return a table's labels as columns of numbers, with -1 for a class that the schema lacks."""
    name, wanted = name_of(analysis), analysis.labels
    y = np.empty((len(table), 0))
    if texts := text_labels(table.y):
        places = places_in(schema.classes, set(texts))
        y = np.array([places.get(text, -1) for text in texts], np.float64)[:, None]
    elif table.y is not None:
        try:
            y = np.array(table.y, np.float64)
        except (TypeError, ValueError):
            raise SetupError(f"The analysis {name} needs labels that are numbers.") from None
        y = y[:, None] if y.ndim == 1 else y
    if y.shape[1:] != (len(wanted),):
        raise SetupError(
            f"The analysis {name} needs the label {','.join(wanted).upper()}, but the data's has "
            f"{y.shape[1]} columns. Name that many in `label`."
            if wanted
            else f"The analysis {name} takes no label. Leave out `label`."
        )
    if not np.isfinite(y).all():
        raise SetupError("A label is empty or infinite. Fill it in, or leave out its row.")
    if schema.classes and not texts and not np.isin(y, np.arange(len(schema.classes))).all():
        raise SetupError(
            "A label is not the number of one of the job's classes. Count "
            f"{listed(schema.classes)} from 0, or write their names."
        )
    return y

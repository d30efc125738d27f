"""From the cells of any table to a `DataSource`."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sedna_like.data.images import SUFFIXES
from sedna_like.data.names import key_of, listed
from sedna_like.data.precision import needs_float64
from sedna_like.data.readers.cells import MAX_CATEGORIES, Column, Values, text_of
from sedna_like.data.readers.doubts import warn_of_input, warn_of_spelling
from sedna_like.data.readers.files import EXPANSION_ALLOWED_BYTES
from sedna_like.data.readers.header import HEAD_ROWS, Columns
from sedna_like.data.readers.numbers import Notation
from sedna_like.data.source import DataSource, InferredTexts, MeanFilledSource
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

Means = Mapping[str, float]
"""The training data's mean of each column, by the key of its name."""

FEW_CATEGORIES = 20
"""With more than these, a column in which most cells differ is taken for an id."""

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|totale?|totaal|average|mean):?", re.I)


@dataclass(frozen=True)
class Table:
    """The cells of a file, before their types are decided."""

    file: str
    columns: Columns
    cells: pd.DataFrame
    """By column position, and by the row number that the user sees. An empty cell is NaN."""
    notation: Notation
    head: Sequence[Sequence[str]] = ()
    """The first rows as they are written, where `cells` has lost that."""

    def first_cells(self, index: int) -> list[str]:
        if self.head:
            return [row[index] for row in self.head if index < len(row)]
        return [str(cell) for cell in self.cells[index].iloc[:HEAD_ROWS]]


def to_source(table: Table, settings: ReadingSettings, means: Means | None = None) -> DataSource:
    """With missing=mean, gaps take the `means`, or else those of the table's own columns."""
    file, cells, layout = table.file, table.cells, table.columns
    if all(cells[i].hasnans for i in cells) and (empty := cells.isna().all(axis=1)).any():
        cells = cells[~empty]
    if cells.empty:
        raise InputError(f"{file} has a header but no rows. Give a file with data.")
    _check_unnamed_columns(table, cells)
    _check_last_row(table, cells)
    columns = {i: Column(file, layout.names[i], cells[i]) for i in layout.used}
    values = {
        index: column.read(table.notation, settings, as_text=index in layout.as_text)
        for index, column in columns.items()
    }
    for index in layout.labels:
        columns[index].warn_of_merged_labels(values[index].numbers)
    for index in sorted(columns.keys() - layout.as_text):
        name = layout.names[index]
        if index not in layout.labels:
            _check_categories(file, name, values[index])
            if not settings.features:
                warn_of_input(file, name, values[index])
        warn_of_spelling(file, name, values[index], table.first_cells(index))
    first_gaps = {}
    if settings.missing == "drop":
        values = _without_gaps(file, values, layout.names)
    else:
        for index, column in columns.items():
            if values[index].texts is None and (gaps := np.isnan(values[index].numbers)).any():
                first_gaps[index] = gaps.argmax()
            filling = "refuse" if index in layout.labels else settings.missing
            values[index] = _filled(file, column, values[index], filling, means)
    features = {layout.names[index]: values[index] for index in layout.features}
    kind = MeanFilledSource if settings.missing == "mean" and means is None else DataSource
    return kind(
        _side_by_side([column.numbers for column in features.values()]),
        _targets(file, {layout.names[index]: values[index] for index in layout.labels}),
        columns=tuple(features),
        label_columns=tuple(layout.names[index] for index in layout.labels),
        fill_values={
            layout.names[index]: float(values[index].numbers[row])
            for index, row in first_gaps.items()
        },
        categories={
            layout.names[index]: texts if index in layout.as_text else InferredTexts(texts)
            for index in layout.features
            if (texts := values[index].texts) is not None
        },
    )


def _check_unnamed_columns(table: Table, cells: pd.DataFrame) -> None:
    names = table.columns.names
    for index in map(int, cells.columns):
        if (index < len(names) and names[index]) or not (filled := cells[index].notna()).any():
            continue
        if index == 0 and cells[index].is_unique:
            # pandas and R write row names in this way.
            logger.warning("%s: left out the first column, which has no name.", table.file)
            continue
        row = cells.index[filled][0]
        raise InputError(
            f"{table.file}, row {row}, column {index + 1}: {listed([text_of(cells[index][row])])} "
            "has no column name above it. Name the column, or, if the cell before it holds the "
            "separator, put that in quotes."
        )


def _check_last_row(table: Table, cells: pd.DataFrame) -> None:
    for index in map(int, cells.columns):
        cell = cells[index].iloc[-1]
        is_total = isinstance(cell, str) and _TOTAL.fullmatch(cell.strip())
        declared = index in table.columns.as_text
        if is_total and not declared and len(cells) > 2 and (cells[index] == cell).sum() == 1:
            raise InputError(
                f"{table.file}, row {cells.index[-1]}: {listed([cell])} looks like a row of "
                "totals. Remove it. If it is data, name its column in `categories`."
            )


def _check_categories(file: str, name: str, column: Values) -> None:
    # Categories are sent to the aggregator, so names and notes must not become some by accident.
    count, rows = len(column.texts or ()), len(column.numbers)
    if count > min(MAX_CATEGORIES, max(FEW_CATEGORIES, rows / 2)):
        if column.texts and column.texts[0].lower().endswith(SUFFIXES):
            raise InputError(
                f"{file}, column {listed([name])} names images. To learn from them, give a .txt "
                "index of 'path,label' lines, and no `label`. Or leave it out with `ignore`."
            )
        raise InputError(
            f"{file}, column {listed([name])}: {count:,} different texts in {rows:,} rows look "
            "like ids or notes. Leave it out with `ignore` or `features`. If they are categories, "
            "which all sites may see, name it in `categories`."
        )


def _without_gaps(file: str, values: dict[int, Values], names: Sequence[str]) -> dict[int, Values]:
    empty = {names[index]: np.isnan(column.numbers) for index, column in values.items()}
    gaps = np.logical_or.reduce(list(empty.values()))
    if not gaps.any():
        return values
    counts = +Counter({name: int(cells.sum()) for name, cells in empty.items()})
    most = ", ".join(f"{listed([name])} ({count})" for name, count in counts.most_common(5))
    remedy = f"The emptiest columns are {most}, and `ignore` leaves a column out."
    if gaps.all():
        raise InputError(f"{file}: every row has an empty cell, so none would be left. {remedy}")
    logger.warning(
        "%s: dropped %d of %d rows for empty cells. %s", file, gaps.sum(), len(gaps), remedy
    )
    kept = {}
    for index, column in values.items():
        numbers, texts = column.numbers[~gaps], column.texts
        if texts is not None:
            present, numbers = np.unique(numbers, return_inverse=True)
            texts = tuple(texts[int(code)] for code in present)
        kept[index] = Values(numbers, texts)
    return kept


def _filled(file: str, column: Column, values: Values, filling: str, means: Means | None) -> Values:
    gaps = np.isnan(values.numbers)
    if not gaps.any():
        return values
    if filling == "mean" and means is not None and values.texts is None:
        if (mean := means.get(key_of(column.name))) is None:
            column.refuse(
                gaps,
                "is empty, and the training data's mean is not known here",
                "Fill it in, or give `missing` a number. A model that was trained with "
                "`standardize` knows the means, but a server does not hand them out.",
            )
        filling = str(mean)
    if filling == "refuse" or (filling == "mean" and gaps.all()):
        column.refuse(
            gaps,
            f"is empty ({gaps.sum():,} of {len(gaps):,} in this column are)",
            "Fill it in, or set `missing` to drop such rows. In a column other than the label, "
            "`missing` may also be mean or a number.",
        )
    logger.warning("%s: filled %d empty cells of %s.", file, gaps.sum(), listed([column.name]))
    if values.texts is not None:
        return Values(np.where(gaps, 0, values.numbers + 1), ("", *values.texts))
    value = np.nanmean(values.numbers) if filling == "mean" else float(filling)
    return Values(np.where(gaps, value, values.numbers))


def _side_by_side(columns: list[Array]) -> Array:
    dtype = np.float64 if any(map(needs_float64, columns)) else np.float32
    result = np.empty((len(columns[0]), len(columns)), dtype)
    # In blocks that fit the cache: whole columns, written into rows, take several times as long.
    for start in range(0, len(result), 4096):
        block = slice(start, start + 4096)
        np.stack([column[block] for column in columns], axis=1, out=result[block])
    return result


def _targets(file: str, labels: Mapping[str, Values]) -> Array | None:
    if not labels:
        return None
    for name, column in labels.items():
        if column.texts is None:
            continue
        if len(labels) > 1:
            raise InputError(
                f"{file}: the label {listed([name])} holds text, but a job has classes for only a "
                "single label. Write numbers there, or make it the only label."
            )
        # An array of text gives each row the room of the longest, and one of objects 8 bytes.
        longest = max(map(len, column.texts))
        is_large = longest > 16 and 4 * longest * len(column.numbers) > EXPANSION_ALLOWED_BYTES
        return np.array(column.texts, object if is_large else str)[column.numbers.astype(np.intp)]
    columns = [column.numbers for column in labels.values()]
    if all(((each == np.rint(each)) & (np.abs(each) <= 2**53)).all() for each in columns):
        targets = np.stack(columns, axis=1).astype(np.int64)
    else:
        targets = _side_by_side(columns)
    return targets if len(columns) > 1 else targets.reshape(-1)

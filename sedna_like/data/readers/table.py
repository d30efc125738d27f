"""Validate a table's cells and convert them to a `DataSource`, or report all problems at once."""

import logging
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from sedna_like.data.identifiers import why_id, why_private
from sedna_like.data.images import SUFFIXES
from sedna_like.data.names import key_of, listed
from sedna_like.data.readers.cells import (
    AS_FREE_TEXT,
    AS_INPUT,
    AS_TEXT,
    CORRECT,
    IGNORE,
    Column,
    Remedy,
    text_of,
)
from sedna_like.data.readers.files import EXPANSION_ALLOWED_BYTES
from sedna_like.data.readers.header import Table
from sedna_like.data.source import (
    DataSource,
    MeanFilledSource,
    is_rounded_in_float32,
    needs_float64,
)
from sedna_like.errors import InputError, printable
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_TILE_ROWS, _TILE_COLUMNS = 4000, 32

_DROP = Remedy("set `missing` to drop such rows", "missing", "drop")
_MEAN = Remedy("set `missing` to mean")
_FILL = Remedy("give `missing` a number to fill in")
_ONE_HEADER = Remedy("remove the rows that repeat the header")
_PAIRS = Remedy("for segmentation, save the `image,mask` lines as .txt and give no `label`")
_ONE_LABEL = Remedy("write numbers there, or make it the only label")

_TOTAL = r"((grand |sub-? ?)?total[es]?|sum|(zwischen|gesamt)?summe|gesamt|totaal)"
_TOTAL_ALONE = re.compile(rf"{_TOTAL}:? *", re.IGNORECASE)
_TOTAL_WITHIN = re.compile(rf"\b{_TOTAL}\b", re.IGNORECASE)
_AVERAGE = re.compile(r"(average|mean):? *", re.IGNORECASE)


def to_source(
    table: Table,
    means: Mapping[str, float] | None,
    site_column: str,
    fixed: Container[str],
    *,
    is_exact: bool = False,
) -> DataSource:
    """Convert a table to a `DataSource`, or raise one `InputError` that lists all its problems.

    `fixed` names the reading settings that the user cannot change in the current command, so that
    the error does not suggest them as remedies. `is_exact` keeps the inputs in float64, whatever
    their values. Call `warn_of_changes` afterwards.
    """
    file, settings, cells = table.file, table.settings, table.cells
    table.ends_in_average = False
    if all(cells[i].hasnans for i in cells):
        table.cells = cells.dropna(how="all")
    if table.cells.empty:
        raise InputError(f"{file} has a header but no rows. Give a file with data.")
    places = map(int, cells.columns)
    every = {
        i: Column(table, i, cells)
        for i, (_, cells) in zip(places, table.cells.items(), strict=True)
    }
    columns = [every[index] for index in table.used]
    for column in columns:
        column.read()
        if not column.is_text and key_of(column.name) != key_of(site_column):
            _check_meaning(column)
        if column.is_label and column.texts and len(table.labels) > 1:
            column.doubt(None, "holds text, but several labels must all be numbers", _ONE_LABEL)
        _check_gaps(column, means)
    for column in every.values():
        if not column.title:
            _check_unnamed(column)
        if column.cells.dtype.kind == "O":
            texts = [cell for cell in column.cells.unique() if isinstance(cell, str)]
            _check_quotes(column, texts)
            if not column.is_free_text:
                _check_totals(column, texts, columns)
    # A column of numbers has refused a repeated header already.
    if len(columns) > 1 and all(column.title in (column.texts or ()) for column in columns):
        columns[0].doubt(None, "has its own name among its cells, like the others", _ONE_HEADER)
    if any(column.doubts for column in every.values()):
        raise InputError(_refusal(table, [*every.values()], fixed))
    if settings.missing == "drop":
        _drop_gaps(file, columns, can_ignore="ignore" not in fixed)
    kind: Callable[..., DataSource] = DataSource
    if settings.missing == "mean" and means is None:
        gaps = {column.name: np.isnan(column.numbers) for column in columns}
        kind = partial(MeanFilledSource, gaps={name: at for name, at in gaps.items() if at.any()})
    fill_values = {column.name: _fill_gaps(column, means) for column in columns}
    inputs = [column for column in columns if not (column.is_label or column.is_free_text)]
    labels = [column for column in columns if column.is_label]
    free_text = [every[index] for index in table.free_text]
    parts = [_strings(free_text)] if free_text else []
    parts += [_side_by_side([column.numbers for column in inputs], is_exact)] if inputs else []
    parts = parts or [np.empty((len(labels[0].numbers), 0), np.float32)]
    return kind(
        parts[0] if len(parts) == 1 else tuple(parts),
        _targets(labels) if labels else None,
        columns=tuple(column.name for column in inputs),
        text=tuple(column.name for column in free_text),
        label_columns=tuple(column.name for column in labels),
        fill_values={name: value for name, value in fill_values.items() if value is not None},
        categories={column.name: column.texts for column in inputs if column.texts is not None},
        _unrounded={
            column.name: column.numbers
            for column in (*inputs, *labels)
            if is_rounded_in_float32(column.numbers)
        },
    )


def warn_of_changes(table: Table) -> None:
    """Log what `to_source` has left out of a table or filled in, in all of its pieces."""
    if table.has_row_names:
        logger.warning("%s: left out the first column, which has no name.", table.file)
    for name, count in table.filled.items():
        logger.warning("%s: filled %d empty cells of %s.", table.file, count, listed([name]))


def _refusal(table: Table, columns: Sequence[Column], fixed: Container[str]) -> str:
    """Build the error message for a data table that cannot be loaded.

    It lists every problem with advice on fixing it, and then the command-line flags that apply
    those fixes, ready to paste.
    """
    problems: dict[str, list[str]] = {}
    # A flag replaces the list in a --config file, so it repeats what the user has given.
    given = {name: getattr(table.settings, name) for name in ("ignore", "categories", "text")}
    # Prose is the input if leaving columns out would leave no other. So it is in a prediction, the
    # one use that fixes `missing`, since a model with other columns would not have read it at all.
    inputs = [column for column in columns if column.index in table.used and not column.is_label]
    leaves_none = all(any(IGNORE in known[:1] for _, known in each.doubts) for each in inputs)
    flags: dict[str, list[str]] = {}
    for column in columns:
        for problem, known in column.doubts:
            remedies = [remedy for remedy in known if remedy.flag not in fixed] or [CORRECT]
            if (leaves_none or "missing" in fixed) and AS_FREE_TEXT in remedies:
                remedies = [remedy for remedy in remedies if remedy != IGNORE]
            *others, last = (remedy.advice for remedy in remedies)
            advice = f"{', '.join(others)}, or {last}" if others else last
            problems.setdefault(f"{advice[0].upper()}{advice[1:]}.", []).append(problem)
            _, flag, value = remedies[0]
            if flag in given or (flag and flag not in flags):
                flags.setdefault(flag, [*given.get(flag, ())]).append(value or column.name)
    count = sum(map(len, problems.values()))
    lines = [f"{table.file} has {count:,} problems:"]
    for advice, alike in problems.items():
        lines += [*(f"  {problem}." for problem in alike), f"    {advice}"]
        if count == 1:
            lines = [f"{table.file}, {alike[0]}. {advice}"]
    words = [
        f"--{name}{'=' if value.startswith('-') else ' '}{printable(shlex.quote(value))}"
        for name, values in flags.items()
        for value in dict.fromkeys(values)
    ]
    if words:
        lines += ["Where a flag can settle a problem, these do:", "  " + " ".join(words)]
    return "\n".join(lines)


def _check_meaning(column: Column) -> None:
    """Record an error if a table's column seems unfit to be loaded as it is.

    That is so if it looks like people's names, ids, dates, or codes such as postcodes, or if it is
    hidden in Excel. If the user has listed the input columns in `features`, those that hold numbers
    are not checked.
    """
    has_features = column.table.settings.features
    if column.is_label or not has_features:
        column.check_codes()
    if column.is_label:
        if column.texts and all(text.lower().endswith(SUFFIXES) for text in column.texts):
            column.doubt(None, "names image files, which would be read as classes", _PAIRS, AS_TEXT)
        return
    if column.texts:
        rows = np.bincount(column.numbers[~np.isnan(column.numbers)].astype(np.intp)).tolist()
        if reason := why_private(column.name, dict(zip(column.texts, rows, strict=True))):
            if column.texts[0].lower().endswith(SUFFIXES):
                reason += ", and names images. To learn from them, list them in a .txt index"
            is_prose = any(text.count(" ") > 3 for text in column.texts)
            column.doubt(None, reason, IGNORE, *[AS_FREE_TEXT] * is_prose, AS_TEXT)
    if not has_features:
        reason = None if column.texts else why_id(column.name, column.numbers)
        if reason := "is hidden in Excel" if column.index in column.table.hidden else reason:
            column.doubt(None, reason, IGNORE, AS_INPUT)


def _check_unnamed(column: Column) -> None:
    filled = column.cells.notna().to_numpy()
    if column.index == 0 and filled.any() and column.cells.is_unique:  # pandas' and R's row names
        column.table.has_row_names = True
    elif filled.any():
        remedy = "name the column, or put quotes around an earlier cell that holds the separator"
        column.doubt(filled, "has no column name above it", Remedy(remedy))


def _check_quotes(column: Column, texts: list[str]) -> None:
    """Record a problem if a stray quote in a CSV file has merged whole rows into one cell."""
    separator, width = column.table.separator, len(column.table.names)
    table = column.table
    labels = set()
    if column.is_free_text and table.labels:
        labels = set(map(text_of, table.cells[table.labels[0]].unique().tolist()))
    for text in (text for text in texts if separator and "\n" in text):
        first, *middle, last = text.split("\n")
        lines = [line for line in (first + last, *middle) if line.strip()]
        fits = [line.count(separator or "") == width - 1 for line in lines]
        if column.is_free_text:
            # Prose has line breaks and commas too, so a line must also hold one of the labels.
            lines = [first if table.labels[:1] > [column.index] else last, *middle]
            rows = [line.split(separator) for line in lines]
            fits = [len(row) >= width and not labels.isdisjoint(row) for row in rows]
        if 2 * sum(fits) > len(fits):
            problem = f"opens a quote, which takes in the next {len(middle) + 1:,} rows"
            remedy = Remedy("remove the quote, or, if the cell is meant so, its line breaks")
            column.doubt(np.asarray(column.cells == text), problem, remedy)
            break


def _check_totals(column: Column, texts: list[str], read: list[Column]) -> None:
    """Record a problem if the table seems to have a row of totals, which is not a sample.

    A row is suspect if its cell in `column` says "total" or the like. It is reported if no other
    row says so, or if at least half of its numbers are the sums of the rows above. The word alone
    is no proof, since "total" may be a kind of knee replacement, and "average" a grade. If the user
    has named `column` in `categories`, the row is reported only if it has two or more numbers and
    all are such sums.
    """
    joined = " ".join(texts).casefold()  # A column of ids has too many texts to search each.
    may_have = any(stem in joined for stem in ("tota", "sum", "gesamt"))
    words = [text for text in texts if _TOTAL_WITHIN.search(text)] if may_have else []
    if words:
        column.table.with_totals.add(column.index)
    elif _AVERAGE.fullmatch(last := str(column.cells.iloc[-1])):
        words, column.table.ends_in_average = [last], True
    if not words or len(rows := column.cells.isin(words).to_numpy()) <= 2:
        return
    first = rows.argmax()
    sums = [
        np.count_nonzero(above := np.nan_to_num(each.numbers[:first])) > 1
        and np.isclose(above.sum(dtype=float), float(each.numbers[first]), rtol=1e-3)
        for each in read
        if each.texts is None and not np.isnan(each.numbers[first])
    ]
    is_only = rows.sum() == 1 and (_TOTAL_ALONE.fullmatch(words[0]) or _AVERAGE.fullmatch(words[0]))
    needed = max(len(sums), 2) if column.is_text else max(len(sums) / 2, 1)
    if sum(sums) >= needed or (is_only and not column.is_text):
        column.doubt(rows, "looks like a row of totals", Remedy("remove all such rows"), AS_TEXT)


def _check_gaps(column: Column, means: Mapping[str, float] | None) -> None:
    """Record an error for a table column whose empty cells can be neither dropped nor filled.

    The user's `missing` setting says whether empty cells are refused, dropped or filled.
    """
    missing = column.table.settings.missing
    if column.is_complete or not (gaps := np.isnan(column.numbers)).any():
        return
    problem = f"is empty ({gaps.sum():,} of {len(gaps):,} in this column are)"
    has_mean = not gaps.all() if means is None else key_of(column.name) in means
    works = {
        _DROP: not gaps.all(),
        _MEAN: not column.is_label and (has_mean or column.texts is not None),
        _FILL: not column.is_label,
        IGNORE: True,
        AS_TEXT: bool(column.texts and column.cells[gaps].notna().any()),  # NA may be Namibia.
    }
    remedies = [remedy for remedy in works if works[remedy]]
    if missing == "mean" and means is not None and not column.is_label:
        problem = (
            "is empty, and the training data's mean is not known here. A model that was trained "
            "with `standardize` knows the means, but a server does not hand them out"
        )
    if gaps.mean() > 0.5:  # It is better to lose the column than most of the rows.
        remedies.sort(key=lambda remedy: remedy != IGNORE)
    if {"refuse": None, "drop": _DROP, "mean": _MEAN}.get(missing, _FILL) not in remedies:
        column.doubt(gaps, problem, *remedies, CORRECT)


def _drop_gaps(file: str, columns: Sequence[Column], *, can_ignore: bool) -> None:
    gaps = np.logical_or.reduce([np.isnan(column.numbers) for column in columns])
    if not gaps.any():
        return
    counts = +Counter({column.name: np.isnan(column.numbers).sum() for column in columns})
    most = ", ".join(f"{listed([name])} ({count})" for name, count in counts.most_common(5))
    advice = "`ignore` leaves a column out" if can_ignore else "`missing` may be a number"
    remedy = f"The emptiest columns are {most}, and {advice}."
    if gaps.all():
        raise InputError(f"{file}: every row has an empty cell, so none would be left. {remedy}")
    logger.warning(
        "%s: dropped %d of %d rows for empty cells. %s", file, gaps.sum(), len(gaps), remedy
    )
    for column in columns:
        column.numbers = column.numbers[~gaps]
        if column.texts is not None:
            present, column.numbers = np.unique(column.numbers, return_inverse=True)
            column.texts = tuple(column.texts[int(code)] for code in present)


def _fill_gaps(column: Column, means: Mapping[str, float] | None) -> float | None:
    """Fill a table column's empty cells with its mean or a fixed number, by the `missing` setting.

    Return the number that was filled in. Return None if no cell was empty, if gaps are kept, or if
    the column is text, in which an empty cell becomes the category "".
    """
    missing = column.table.settings.missing
    if column.is_complete or (missing == "keep" and column.texts is None):
        return None
    if not (gaps := np.isnan(column.numbers)).any():
        return None
    if missing != "keep":
        column.table.filled[column.name] += int(gaps.sum())
    if column.texts is not None:
        column.numbers, column.texts = np.where(gaps, 0, column.numbers + 1), ("", *column.texts)
        return None
    if missing != "mean":
        value = float(missing)
    else:
        value = float(np.nanmean(column.numbers)) if means is None else means[key_of(column.name)]
    column.numbers = np.where(gaps, value, column.numbers)
    return value


def _side_by_side(columns: list[Array], is_exact: bool = False) -> Array:
    dtype = np.float64 if is_exact or any(map(needs_float64, columns)) else np.float32
    result = np.empty((len(columns[0]), len(columns)), dtype)

    # In tiles that fit the cache: whole columns, written into rows, take several times as long.
    def fill(start: int) -> None:
        rows = slice(start, start + _TILE_ROWS)
        for first in range(0, len(columns), _TILE_COLUMNS):
            some = slice(first, first + _TILE_COLUMNS)
            result[rows, some] = np.array([column[rows] for column in columns[some]], dtype).T

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
        list(threads.map(fill, range(0, len(result), _TILE_ROWS)))
    return result


def _strings(columns: Sequence[Column]) -> Array:
    """Return the cells of free text as objects, since an array of text pads each to the longest."""
    cells = [np.array(column.texts, object)[column.numbers.astype(np.intp)] for column in columns]
    return cells[0] if len(cells) == 1 else np.stack(cells, axis=1)


def _targets(labels: Sequence[Column]) -> Array:
    if texts := labels[0].texts:
        # An array of text gives each row the room of the longest, and one of objects 8 bytes.
        codes, longest = labels[0].numbers.astype(np.intp), max(map(len, texts))
        is_large = longest > 16 and 4 * longest * len(codes) > EXPANSION_ALLOWED_BYTES
        return np.array(texts, object if is_large else str)[codes]
    columns = [column.numbers for column in labels]
    if all(((each == np.rint(each)) & (np.abs(each) <= 2**53)).all() for each in columns):
        targets = np.stack(columns, axis=1).astype(np.int64)
    else:
        targets = _side_by_side(columns)
    return targets if len(columns) > 1 else targets.reshape(-1)

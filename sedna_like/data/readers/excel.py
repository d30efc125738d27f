"""Excel workbooks. A formula counts as the value that Excel last saved for it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import pandas as pd

from sedna_like.data.names import key_of, listed
from sedna_like.data.readers import files
from sedna_like.data.readers.cells import text_of
from sedna_like.data.readers.header import HEAD_ROWS, Columns, find_header, names_label
from sedna_like.data.readers.numbers import Notation
from sedna_like.data.readers.table import Table
from sedna_like.errors import InputError, SednaLikeError, printable
from sedna_like.loading import import_extra
from sedna_like.settings.reading import ReadingSettings

MAX_CELLS = 50_000_000
"""Of the rectangle around a sheet's cells: a tiny file can put one in the far corner."""
_EXCEL_ROWS = 2**20


def read_excel(location: str, settings: ReadingSettings) -> Table:
    openpyxl = import_extra("openpyxl", "excel")
    try:
        # Its warnings are about styles and other parts that hold no data.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            content = files.read_archive(location)
            with closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as book:
                sheet = _choose_sheet(location, book.worksheets, settings)
                file = f"{location}, sheet {listed([sheet.title])}"
                rows = list(_rows_of(file, sheet))
    except SednaLikeError:
        raise
    except Exception as error:  # A damaged part raises whatever its parser happens to.
        raise InputError(
            f"Cannot read {location}: {printable(str(error))}. "
            "Save it again as an Excel workbook (.xlsx), without a password."
        ) from error
    head = _as_text(rows[:HEAD_ROWS])
    names, start = find_header(file, head, settings)
    width = max(map(len, [names, *rows[start:]]))
    body = [row + [None] * (width - len(row)) for row in rows[start:]]
    cells = pd.DataFrame(body, dtype=object).infer_objects()
    cells.index = pd.RangeIndex(start + 1, len(rows) + 1)
    notation = Notation(settings.decimal, certain=settings.decimal is not None)
    return Table(file, Columns(file, names, settings), cells, notation)


def _choose_sheet(location: str, sheets: Sequence[Any], settings: ReadingSettings) -> Any:
    if settings.sheet is not None:
        found = [sheet for sheet in sheets if key_of(sheet.title) == key_of(settings.sheet)]
    else:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        heads = {s: _as_text(list(islice(_rows_of(location, s), HEAD_ROWS))) for s in visible}
        filled = [sheet for sheet in visible if any(heads[sheet])] or visible[:1]
        found = [s for s in filled if any(names_label(row, settings) for row in heads[s])] or filled
    if len(found) != 1:
        raise InputError(
            f"{location} has the sheets {listed(sheet.title for sheet in found or sheets)}. "
            "Choose one with `sheet`."
        )
    return found[0]


def _rows_of(file: str, sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # The size that a sheet declares is often wrong.
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        width = max(width, len(values))
        if number > _EXCEL_ROWS or number * width > MAX_CELLS:
            raise InputError(
                f"{file} spans more than {MAX_CELLS:,} cells or {_EXCEL_ROWS:,} rows. "
                "Delete stray cells outside the table, or save it as CSV."
            )
        row = [None if isinstance(v, str) and not v.strip() else v for v in values]
        while row and row[-1] is None:
            row.pop()
        yield row


def _as_text(rows: Sequence[Sequence[Any]]) -> list[list[str]]:
    return [["" if value is None else text_of(value) for value in row] for row in rows]

"""Read a large table for predictions in memory that does not grow with its rows.

Each piece of the file goes through the checks of a whole table, and its numbers are put aside in a
temporary file. So no row is answered before all are known to be sound. If a piece is refused, or if
its meaning could depend on other rows, the file is read whole, which then has the last word.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import IO

import numpy as np

from sedna_like.data.readers.header import Table
from sedna_like.data.readers.loading import read, reading_for
from sedna_like.data.readers.table import to_source, warn_of_changes
from sedna_like.data.readers.table_formats import read_table_pieces
from sedna_like.data.schema.encoding import Schema, coded
from sedna_like.data.source import DataSource
from sedna_like.errors import InputError
from sedna_like.monitoring import progress_bar
from sedna_like.settings.reading import ReadingSettings
from sedna_like.weights.layout import Array


@contextmanager
def table_rows(
    location: str, settings: ReadingSettings, schema: Schema
) -> Iterator[tuple[int, Callable[[int, int], DataSource]]]:
    """Yield a table's number of rows, and a function that returns those from `start` to `stop`.

    The rows have the columns and categories of `schema`, and are not yet scaled or encoded.
    """
    dtype = np.dtype(np.float64 if schema._needs_float64 else np.float32)
    width, row_bytes = len(schema.columns), dtype.itemsize * len(schema.columns)
    known = {name: schema._known(name) for name in schema.categories}
    empty = DataSource(np.empty((0, width)), columns=schema.columns, categories=known)

    def numbers_of(source: DataSource) -> Array:
        return coded(source, schema).astype(dtype, copy=False)

    def stored_rows(start: int, stop: int) -> DataSource:
        spool.seek(start * row_bytes)
        content = bytearray(spool.read((stop - start) * row_bytes))
        return replace(empty, x=np.frombuffer(content, dtype).reshape(-1, width))

    with ExitStack() as stack:
        count = 0
        # Reading the file whole finds the same fault, and needs no room on a disk.
        with suppress(InputError, OSError), ExitStack() as trial:
            spool = trial.enter_context(tempfile.TemporaryFile())
            if count := _put_aside(location, settings, schema, numbers_of, spool):
                stack.push(trial.pop_all())
        if count:
            yield count, stored_rows
            return
    x = numbers_of(read(location, settings, schema, keeps_rows=True))
    yield len(x), lambda start, stop: replace(empty, x=x[start:stop])


def _put_aside(
    location: str,
    settings: ReadingSettings,
    schema: Schema,
    numbers_of: Callable[[DataSource], Array],
    spool: IO[bytes],
) -> int:
    """Write each piece's numbers to `spool`, and count the rows. 0 means: read the file whole."""
    settings, means, fixed = reading_for(location, settings, schema, keeps_rows=True)
    count, last_name, table = 0, -np.inf, None
    first_totals: set[int] = set()
    with (
        closing(read_table_pieces(location, settings)) as pieces,
        progress_bar(f"Reading {location}", 1) as update,
    ):
        for table, share in pieces:
            source = to_source(table, means, "", fixed, is_exact=schema._needs_float64)
            # A row of totals is compared with all rows above it, which only the first piece has.
            first_totals = first_totals if count else set(table.with_totals)
            if table.needs_all_rows or table.with_totals != first_totals:
                return 0
            if table.has_row_names:
                if not _are_rising(table, last_name):
                    return 0
                last_name = table.cells[0].iloc[-1]
            spool.write(numbers_of(source).tobytes())
            count += len(source)
            update(completed=share)
    if table is None or table.ends_in_average:
        return 0
    spool.flush()
    warn_of_changes(table)
    return count


def _are_rising(table: Table, last: float) -> bool:
    """Say whether a piece's row names are rising numbers above `last`, and so differ from all."""
    names = table.cells[0]
    return names.dtype.kind in "iuf" and names.is_monotonic_increasing and names.iloc[0] > last

"""What a job stores of a finished analysis: its table and notes, and how they came about."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sedna_like.errors import DamagedError, InputError, printable

if TYPE_CHECKING:
    import pandas as pd

Cell = bool | int | float | str | None


@dataclass(frozen=True)
class StoredColumn:
    """One column of a table, or one level of its index."""

    name: Cell
    dtype: str
    """pandas's name for a type of numbers, or "object" for anything else."""
    cells: list[Cell]
    """The values, with None for a gap. JSON has no infinity, so that is the text "inf"."""

    @property
    def values(self) -> list[Cell]:
        is_numeric = self.dtype != "object"
        return [float(x) if is_numeric and isinstance(x, str) else x for x in self.cells]


@dataclass(frozen=True)
class StoredTable:
    """A DataFrame as plain values."""

    index: list[StoredColumn]
    columns: list[StoredColumn]

    def rows(self) -> tuple[list[str], list[tuple[Cell, ...]]]:
        """Return a distinct name for each level of the index and each column, and then the rows."""
        header = [str(column.name) for column in self.columns]
        for level in reversed(self.index):
            name = "row" if level.name is None else str(level.name)
            while name in header:
                name += "_"
            header.insert(0, name)
        return header, list(zip(*(c.values for c in (*self.index, *self.columns)), strict=True))

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        try:
            levels, columns = ([_series(c) for c in part] for part in (self.index, self.columns))
            frame = pd.DataFrame(dict(enumerate(columns)), index=range(len(levels[0])))
            index = pd.MultiIndex.from_arrays(levels) if levels[1:] else pd.Index(levels[0])
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise DamagedError(f"The analysis's table is damaged: {error}.") from error
        return frame.set_axis(index).set_axis([column.name for column in self.columns], axis=1)


@dataclass(frozen=True, kw_only=True)
class AnalysisRecord:
    """The stored result of an analysis. It holds none of the totals that have led to it."""

    name: str
    settings: dict[str, Any]
    sites: tuple[str, ...]
    """The sites whose rows it is of."""
    is_masked: bool
    """Whether the sites masked their sums. If not, the aggregator has seen each site's own."""
    min_count: int
    """The largest `min_count` of the sites, which no cell of the table falls below."""
    queries: int
    table: StoredTable
    notes: dict[str, Cell]

    def __post_init__(self) -> None:
        # Sorted as in the store, so that a result is the same before and after it is stored.
        notes = {str(name): _cell(self.notes[name]) for name in sorted(self.notes, key=str)}
        object.__setattr__(self, "notes", notes)

    def in_words(self) -> str:
        """Say what was computed over which sites, and under which protection."""
        sums = "masked sums" if self.is_masked else "each site's own sums"
        return (
            f"{described(self.name, self.settings)}, from {self.queries} queries for {sums}, with "
            f"min_count {self.min_count}, over {', '.join(self.sites)}"
        )


def described(name: str, settings: Mapping[str, Any]) -> str:
    """Return an analysis's name and settings for a message, such as "cox(ridge=0.1)"."""
    return printable(f"{name}({', '.join(f'{k}={value!r}' for k, value in settings.items())})")


def stored_table(table: "pd.DataFrame") -> StoredTable:
    """Convert an analysis's table to plain values. Raise `InputError` if it is no DataFrame."""
    import pandas as pd

    if not isinstance(table, pd.DataFrame) or table.columns.nlevels > 1:
        raise InputError("An analysis's table must be a DataFrame with one row of column names.")
    levels = map(table.index.get_level_values, range(table.index.nlevels))
    return StoredTable(
        [_stored_column(level) for level in levels],
        [_stored_column(column) for _, column in table.items()],
    )


def _stored_column(values: Any) -> StoredColumn:
    dtype = str(values.dtype) if values.dtype.kind in "biuf" else "object"
    cells = [None if gap else _cell(x) for x, gap in zip(values, values.isna(), strict=True)]
    return StoredColumn(_cell(values.name), dtype, cells)


def _cell(value: Any) -> Cell:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, Cell) else str(value)


def _series(column: StoredColumn) -> "pd.Series[Any]":
    import pandas as pd

    dtype = None if column.dtype == "object" else column.dtype
    return pd.Series(column.values, dtype=dtype, name=column.name)

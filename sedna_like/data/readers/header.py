"""Find a data table's header row, and look up in it the columns named in the user's settings."""

import difflib
import logging
from collections import Counter
from collections.abc import Container, Sequence

import pandas as pd

from sedna_like.data.names import key_of, listed, repeated, split_names, tidied, tidy
from sedna_like.data.readers.cells import readings
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings

logger = logging.getLogger(__name__)

MAX_COLUMNS = 250_000
HEAD_ROWS = 200
"""How many rows at the top of a table are searched for its header."""


def names_label(row: Sequence[str], settings: ReadingSettings) -> bool:
    """Say whether a table's row contains all the column names in the `label` setting.

    Such a row may be the table's header. Without a label, the names in `text` are looked for.
    """
    if (names := settings.label or next(iter(settings.text), None)) is None:
        return False
    # Searching the row as one string first spares a wide table the work on each cell.
    joined = ",".join(row)
    is_plain = joined.isascii() and "\x1a" not in joined
    joined = joined.lower() if is_plain else joined + key_of(joined)
    spellings = (key_of(names), " ".join(map(key_of, split_names(names, ()))))
    if not any(all(word in joined for word in each.split()) for each in spellings):
        return False
    keys = set(map(key_of, row))
    return keys.issuperset(map(key_of, split_names(names, keys)))


def find_header(
    file: str, rows: Sequence[Sequence[str]], settings: ReadingSettings
) -> tuple[Sequence[str], int]:
    """Find a table's header row. Return the column names, and the index of the first data row.

    The header is normally the first row that has as many non-empty cells as a typical row. A title
    above the table has fewer, and is skipped. A row that names the label column is preferred.
    """
    filled = [len(row) - tidied(row).count("") for row in rows]
    if not any(filled):
        raise InputError(f"{file} is empty. Give a table with a header and rows of data.")
    counts = Counter(count for count in filled if count > 1) or Counter([1])
    usual = max(counts, key=lambda count: (counts[count], count))
    if settings.column_names:
        return _without_header(file, rows, settings.column_names)
    labelled = [i for i, n in enumerate(filled) if n > usual / 2 and names_label(rows[i], settings)]
    # Beside row names, the header's first cell is empty.
    index = next(
        i for i, row in enumerate(rows) if filled[i] and filled[i] + (not tidy(row[0])) >= usual
    )
    # A label that is named below rows of data, and not just notes, is more likely a value.
    between = [rows[i] for i in range(index, min(labelled, default=0)) if filled[i] >= usual]
    if labelled and len(between) <= 5 and sum(map(_holds_numbers, between)) <= 1:
        index = labelled[0]
    _check_is_header(file, rows, index, index in labelled or bool(settings.features))
    if above := [tidy(" ".join(row)) for i, row in enumerate(rows[:index]) if filled[i]]:
        logger.info("%s: the header is row %d, below %s.", file, index + 1, listed(above))
    return rows[index], index + 1


def _without_header(
    file: str, rows: Sequence[Sequence[str]], names: Sequence[str]
) -> tuple[Sequence[str], int]:
    keys = [key_of(name) for name in names]
    # One setting serves all of a site's files, and some of them may have their header.
    for index, row in enumerate(rows):
        if sorted(key_of(cell) for cell in row if tidy(cell)) == sorted(keys):
            return row, index + 1
    # Cells beyond the names are refused later, with their row.
    if (width := max(map(len, rows))) < len(names):
        raise InputError(
            f"{file} has {width} columns, but `column_names` has {len(names)}. Name each once."
        )
    return names, 0


def _check_is_header(file: str, rows: Sequence[Sequence[str]], index: int, is_named: bool) -> None:
    """Raise `InputError` if the row that was taken for the header looks like a row of data.

    `is_named` means that the user's settings refer to columns by the names in this row.
    """
    row = rows[index]
    cells = {place: text for place, cell in enumerate(row) if (text := tidy(cell))}
    # pandas numbers its columns, and a table by year counts too.
    counted = [int(text) for text in cells.values() if text.isdecimal() and len(text) < 9]
    if is_named and counted and counted == list(range(counted[0], counted[0] + len(cells))):
        return
    below = [each for each in rows[index + 1 :] if each != row]
    is_like_data = all(
        readings(text) or any(each[place].strip() == text for each in below if place < len(each))
        for place, text in cells.items()
    )
    if is_like_data or (not is_named and _holds_numbers(row)):
        raise InputError(
            f"{file} seems to have no header: row {index + 1} holds {listed(row)}. Name the "
            "columns with `column_names`. If these are their names, give them there."
        )


def _holds_numbers(row: Sequence[str]) -> bool:
    cells = [text for cell in row if (text := tidy(cell))]
    return 2 * sum(bool(readings(cell)) for cell in cells) >= max(len(cells), 1)


class Table:
    """A table as read from a file of any format, before its cells are validated.

    It holds the raw cells, the column names, and the positions of the columns that the user's
    settings refer to, such as the label.
    """

    cells: pd.DataFrame
    """The table's unparsed data rows, with columns keyed by position and rows by their number in
    the file. An empty cell is NaN."""
    decimal_mark: str | None = None
    separator: str | None = None
    hidden: Container[int] = ()
    """The positions of the columns that are hidden in Excel."""
    has_row_names = False
    """Whether the first column has no name and a different cell in each row, and so is left out."""
    needs_all_rows = False
    """Whether `cells`, if they are a piece of a file, might be read otherwise beside the rest."""
    ends_in_average = False
    """Whether the last row of `cells` has a word such as "average"."""

    def __init__(self, file: str, header: Sequence[str], settings: ReadingSettings) -> None:
        if len(header) > MAX_COLUMNS:
            raise InputError(
                f"{file} has {len(header):,} columns, but the limit is {MAX_COLUMNS:,}. "
                "Save so wide a table as an .npz."
            )
        self.file, self.settings, self.names = file, settings, [tidy(name) for name in header]
        self.with_totals: set[int] = set()
        """The positions of the columns in which a word such as "total" has been seen."""
        self.filled: Counter[str] = Counter()
        """The number of empty cells that have been filled, by column name."""
        self._places: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._places.setdefault(key_of(name), []).append(index)
        labels = [] if settings.label is None else split_names(settings.label, self._places)
        self.labels = list(dict.fromkeys(self._find(name, "label") for name in labels))
        self.free_text = self._find_all(settings.text, "text")
        categories = self._find_all(settings.categories, "categories")
        ignored = self._find_all(settings.ignore, "ignore")
        others = {"`label`": self.labels, "`categories`": categories, "`ignore`": ignored}
        for setting, places in others.items():
            if both := [self.names[index] for index in self.free_text if index in places]:
                raise InputError(
                    f"{listed(both)} is named in both `text` and {setting}. Take it out of one."
                )
        self.as_text = {*categories, *self.free_text}
        picked = set(self._find_all(settings.features, "features"))
        if both := [self.names[index] for index in self.labels if index in picked]:
            raise InputError(
                f"{listed(both)} is both the label and one of the features, so "
                "the model would be shown the answer. Take it out of `features`."
            )
        left_out = {*self.labels, *ignored}
        named = {index for index, name in enumerate(self.names) if name}
        inputs = sorted({*(picked or named), *self.free_text} - left_out)
        self.used = inputs + self.labels
        if twins := repeated(self.names[index] for index in inputs):
            raise InputError(f"{file}: the columns {listed(twins)} have one name. Rename one.")
        if not inputs and len(self.labels) < 2:  # A survival curve needs only time and event.
            raise InputError(f"{file} has no column to learn from. Give it one beside the label.")

    def _find_all(self, names: Sequence[str], setting: str) -> list[int]:
        parts = (
            part for name in names if name.strip(", ") for part in split_names(name, self._places)
        )
        return list(dict.fromkeys(self._find(name, setting) for name in parts))

    def _find(self, name: str, setting: str) -> int:
        alike = self._places.get(key_of(name), [])
        found = [index for index in alike if self.names[index] == tidy(name)] or alike
        if not found:
            keys = difflib.get_close_matches(key_of(name), self._places, 1)
            close = [self.names[self._places[key][0]] for key in keys]
            hint = f" Did you mean {listed(close)}?" if close else ""
            raise InputError(
                f"{self.file} has no column {listed([name])}.{hint} For `{setting}`, choose from "
                f"{listed(filter(None, self.names))}. For a file without a header, give "
                "`column_names`."
            )
        if len(found) > 1:
            raise InputError(f"{self.file} has {len(found)} columns {listed([name])}. Rename one.")
        return found[0]

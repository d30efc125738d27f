"""Decide whether a table's column holds numbers or text, and parse all its cells accordingly."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from sedna_like.data.identifiers import DATE, MANY_VALUES
from sedna_like.data.names import VISIBLE_ASCII, listed, slips_among, tidy
from sedna_like.weights.layout import Array

if TYPE_CHECKING:
    from sedna_like.data.readers.header import Table

logger = logging.getLogger(__name__)

_Readings = list[dict[str, float]]
MAX_TEXT = 256

# By decimal mark: 1234.5, 1,234.5, 1.234,5 and 1 234,5.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])([1-9][0-9]{{0,2}}([{other} '\u2019][0-9]{{3}})+|[0-9]*)"
        rf"([{mark}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_TO_PYTHON = {mark: str.maketrans(mark, ".", f"{other} '\u2019") for mark, other in (".,", ",.")}
_NO_PUNCTUATION = bytes(set(VISIBLE_ASCII) - set(b".,'|"))
_LARGEST = float(np.finfo(np.float32).max)
_TRUTH = {"true": 1.0, "false": 0.0}
_SHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
# In a text column, markers of a missing value are case-sensitive: Na is sodium and Nan a name.
_GAP = re.compile(r"NA|N/A|n/a|n\.a\.|<NA>|NaN|nan|NULL|null|\\N|--?|[\u2013\u2014?.]|")
_GAP_AMONG_NUMBERS = re.compile(_GAP.pattern, re.IGNORECASE)
# Such as 12 kg, $5, 30%, (7) and <0.1, which as categories would lose their order and size.
_QUANTITY = re.compile(
    r"""[-+(<>~'="$€£¥ ]*\d[\d.,' ]*(?!st$|nd$|rd$|th$)([%$€£¥°/]|[^\W\d_]){0,5}[-)"]?"""
)
# Such as 3A, 4WD, 65+, <=50K, 7.jpg and 1.2.3, but not 12kg.
_CODE = re.compile(
    r"(?!.*\d([kmcn]?[gmls]|lbs?|oz|ft|in|h|min|y|yrs?|bpm|mmHg|k?Hz|[kMG]B)$)"
    r"([<>]=?\d+[A-Za-z]*|\d+([A-Za-z]{1,5}|[-+]|\.[A-Za-z]{3,4})|\d+(\.\d\d?){2,})"
)


def readings(text: str) -> dict[str, float]:
    """Parse `text` as a number with '.' and with ',' as the decimal mark. Return those that work.

    The result maps each such mark to the value, and is empty if `text` is not a number.
    """
    if text.lower() in _TRUTH:
        return dict.fromkeys(_NUMBER, _TRUTH[text.lower()])
    text = text.replace("\u2212", "-")
    marks = (mark for mark, number in _NUMBER.items() if number.fullmatch(text))
    return {mark: float(text.translate(_TO_PYTHON[mark])) for mark in marks}


def decimal_mark(cells: Iterable[dict[str, float]], default: str | None = None) -> str | None:
    """Infer whether a table writes its numbers with '.' or ',' as the decimal mark.

    `cells` holds the result of `readings` for each cell. Only a cell that parses with just one of
    the marks, such as 0,5, is evidence. Return None if there is evidence for both marks, and
    `default` if there is none for either.
    """
    proven = {mark for cell in cells if len(cell) == 1 for mark in cell}
    return default if not proven else proven.pop() if len(proven) == 1 else None


def decimal_mark_in(rows: Iterable[Sequence[str]]) -> str | None:
    """Return `decimal_mark` for all cells of `rows`, but parse only rows that could change it."""
    proven: set[str] = set()
    for row in rows:
        # 1.5 and 1,234,567 prove a point, and so does 1,234 567.
        signs = (
            "|".join(row)
            .encode(errors="surrogatepass")
            .translate(None, _NO_PUNCTUATION)
            .decode("latin-1")
        )
        has_spaces = len(signs) > sum(map(signs.count, ".,|"))
        for mark, other in (".,", ",."):
            may_prove = mark in signs or other * (1 if has_spaces else 2) in signs
            if (
                may_prove
                and mark not in proven
                and any([*readings(cell)] == [mark] for cell in row)
            ):
                proven.add(mark)
    return proven.pop() if len(proven) == 1 else None


def text_of(value: Any) -> str:
    """Convert a cell's value to a string as a spreadsheet shows it, such as "3" for 3.0."""
    return tidy(str(value).removesuffix(".0") if isinstance(value, float) else str(value))


def may_be_numbered_classes(numbers: "Array | pd.Series[Any]") -> bool:
    """Say whether a numeric label column may hold class codes, such as the diagnosis 250.10.

    That is so if it has at most 1,000 distinct values, and some are not whole numbers.
    """
    distinct = pd.unique(numbers)
    return len(distinct) <= 1000 and bool((np.abs(np.modf(distinct)[0]) > 0).any())


class Remedy(NamedTuple):
    """A suggested fix for a problem in one column of a table, with the flag that applies it.

    `flag` is empty if there is none. The flag's `value` defaults to the column's name.
    """

    advice: str
    flag: str = ""
    value: str = ""


IGNORE = Remedy("leave the column out with `ignore`", "ignore")
AS_TEXT = Remedy("name it in `categories` if it is text that all sites may see", "categories")
AS_INPUT = Remedy("name it in `features` if it is an ordinary input", "features")
AS_FREE_TEXT = Remedy("name it in `text` if the estimator reads it as free text", "text")
CORRECT = Remedy("correct the file")


class Column:
    """One column of a table that is being loaded: its parsed cells, and any problems found."""

    numbers: Array
    """A table column's cells as an array of numbers, which is set by `read`. In a text column, each
    number is the index of the cell's value in `texts`, the column's distinct values. An empty cell
    is NaN."""
    texts: tuple[str, ...] | None = None
    is_complete = False
    """Whether `read` has found that no cell is empty, so that nothing need look for gaps again."""

    def __init__(self, table: "Table", index: int, cells: "pd.Series[Any]") -> None:
        self.table, self.index, self.cells = table, index, cells
        self.title = table.names[index] if index < len(table.names) else ""
        self.name = self.title or str(index + 1)
        self.is_label, self.is_text = index in table.labels, index in table.as_text
        self.is_free_text = index in table.free_text
        self.doubts: list[tuple[str, list[Remedy]]] = []

    def read(self) -> None:
        """Parse a table column's raw cells, as numbers or as text categories.

        It sets `numbers` to each cell's number or category index, and for a text column it sets
        `texts` to the distinct category values.
        """
        if self.cells.dtype.kind in "biuf" and not self.is_text:
            is_narrow = self.cells.dtype == np.float32
            self.numbers = np.asarray(self.cells.values, np.float32 if is_narrow else np.float64)
        elif self.is_free_text:
            codes, distinct = pd.factorize(self.cells)
            self.texts = tuple(v if isinstance(v, str) else text_of(v) for v in distinct.tolist())
            numbers = [code if text.strip() else np.nan for code, text in enumerate(self.texts)]
            self.numbers = np.array([*numbers, np.nan])[codes]
        else:
            # Each distinct cell is examined once. An empty one has the code -1.
            codes, distinct = pd.factorize(self.cells)
            values = distinct.tolist()
            texts = ["" if _SHEET_ERROR.fullmatch(t := text_of(value)) else t for value in values]
            counts = np.bincount(codes[codes >= 0], minlength=len(texts)).tolist()
            if self.is_text:
                numbers = self._text_indices(codes, texts)
            elif _are_numbers(texts, cells := list(map(_readings_of, values, texts)), counts):
                numbers = self._numbers(codes, texts, cells)
            else:
                self.table.needs_all_rows = True
                # If `missing` fills empty cells, a marker such as NA stays a category.
                if self.is_label or self.table.settings.missing in ("refuse", "drop", "keep"):
                    kept = "-" if "+" in texts else ""  # Beside +, a dash is a test's result.
                    texts = ["" if t != kept and _GAP.fullmatch(t) else t for t in texts]
                numbers = self._text_indices(codes, self._in_one_spelling(texts, counts))
            self.numbers = np.array([*numbers, np.nan])[codes]
        # NaN fails both comparisons.
        self.is_complete = self.numbers.min() >= -_LARGEST and self.numbers.max() <= _LARGEST
        if self.is_complete:
            return
        self.numbers = self.numbers.astype(np.float64, copy=False)
        if (huge := np.abs(self.numbers) > _LARGEST).any():
            self.doubt(huge, "is infinite, or too large for float32")
            self.numbers = np.where(huge, 0, self.numbers)

    def check_codes(self) -> None:
        """Record a problem if a column that was parsed as numbers may really hold text codes.

        The signs are a leading zero, as in the postcode 01067, or two labels such as 1.1 and 1.10,
        which would become one class as numbers.
        """
        if self.texts is not None or self.cells.dtype.kind in "biuf":
            return
        may_merge = self.is_label and may_be_numbered_classes(self.numbers)
        spellings: dict[float, str] = {}
        first_rows = np.flatnonzero(~self.cells.duplicated() & self.cells.notna())
        for row, text in zip(first_rows, map(text_of, self.cells.iloc[first_rows]), strict=True):
            number = self.numbers[row]
            if re.fullmatch("0[0-9]+", text):
                problem = "may be a code, which as a number loses its first 0"
            elif may_merge and number % 1 > 0 and spellings.setdefault(number, text) != text:
                problem = f"may be another class than {listed([spellings[number]])}"
            else:
                continue
            # Many different codes may be ids, which a pasted flag must not make public.
            first = (AS_TEXT, IGNORE) if len(first_rows) < MANY_VALUES else (IGNORE, AS_TEXT)
            self.doubt(np.arange(len(self.cells)) == row, problem, *first, AS_INPUT, CORRECT)
            break

    def doubt(self, rows: Array | None, problem: str, *remedies: Remedy) -> None:
        """Record a problem with this table column, which will make loading the table fail.

        `rows` is a boolean mask of the faulty cells, or None. The error message quotes the first
        such cell, and suggests the `remedies`, of which the safest must come first.
        """
        subject = f"column {listed([self.name])}"
        if rows is not None:
            cell = self.cells.iloc[first := int(rows.argmax())]
            text = "" if pd.isna(cell) or self.is_free_text else text_of(cell)[:60]
            shown = listed([text]) if text else "the cell"
            subject = f"row {self.cells.index[first]}, {subject}: {shown}"
        useless = (IGNORE, AS_INPUT, AS_FREE_TEXT) if self.is_label else ()
        if self.is_free_text:
            useless = (IGNORE, AS_TEXT, AS_FREE_TEXT)
        self.doubts.append((f"{subject} {problem}", [r for r in remedies if r not in useless]))

    def _text_indices(self, codes: Array, texts: list[str]) -> list[float]:
        if long := [code for code, text in enumerate(texts) if len(text) > MAX_TEXT]:
            problem = f"is over {MAX_TEXT} characters long"
            self.doubt(codes == long[0], problem, IGNORE, AS_FREE_TEXT, CORRECT)
        self.texts = tuple(sorted(set(texts) - {""}))
        place = {text: index for index, text in enumerate(self.texts)}
        return [place.get(text, np.nan) for text in texts]

    def _in_one_spelling(self, texts: list[str], counts: list[int]) -> list[str]:
        """Return a column's `texts` with each rare spelling replaced by the commonest one.

        'Cat' and 'cat.' may both become 'cat', so that a typo does not make a class or category of
        its own. `counts` is the number of rows with each text.
        """
        rows: Counter[str] = Counter()
        for text, count in zip(texts, counts, strict=True):
            rows[text] += count
        if slips := slips_among(rows):
            logger.warning(
                "%s, column %s: read %s as %s. To keep them apart, name it in `categories`.",
                *(self.table.file, listed([self.name]), listed(slips), listed(slips.values())),
            )
        return [slips.get(text, text) for text in texts]

    def _numbers(self, codes: Array, texts: list[str], cells: _Readings) -> list[float]:
        given, is_english = self.table.settings.decimal, self.table.separator in (",", " ")
        mark = given or decimal_mark(cells, self.table.decimal_mark)
        # Beside 980, the cell 1.250 is more likely a thousand than a fraction.
        has_small_integers = any(text.isdecimal() and len(text) < 4 for text in texts)
        is_point = is_english and not has_small_integers and decimal_mark(cells, ".") == "."
        usual = given or self.table.decimal_mark
        has_two_values = any(len(set(cell.values())) > 1 for cell in cells)
        if self.is_label or (mark != usual if usual else has_two_values):
            self.table.needs_all_rows = True
        numbers = []
        faults: dict[int, int] = {}  # The first bad cell that parses in 0, in 1 and in 2 ways
        for code, (text, cell) in enumerate(zip(texts, cells, strict=True)):
            if mark in cell:
                numbers.append(cell[mark])
            elif len(set(cell.values())) == 1 and not given:
                numbers.append(min(cell.values()))
            elif len(cell) == 2 and is_point and "." in text:
                numbers.append(cell["."])
            elif _GAP_AMONG_NUMBERS.fullmatch(text):
                numbers.append(np.nan)
            else:
                numbers.append(max(cell.values(), default=0))
                faults.setdefault(len(cell), code)
        for count, code in faults.items():
            rows, cell = codes == code, cells[code]
            if count == 2:
                either = " or ".join(f"{value:.15g}" for value in sorted(cell.values()))
                likelier = (max if has_small_integers else min)(cell, key=lambda m: abs(cell[m]))
                remedy = Remedy("give the file's decimal mark with `decimal`", "decimal", likelier)
                self.doubt(rows, f"could be {either}", remedy)
            elif count == 1:
                self.doubt(rows, "has another decimal mark than `decimal`")
            else:
                is_date = DATE.fullmatch(texts[code][:MAX_TEXT])
                problem = "is a date or a time" if is_date else "is not a number"
                self.doubt(rows, problem, IGNORE, Remedy("write bare numbers"), AS_TEXT)
        return numbers


def _readings_of(value: Any, text: str) -> dict[str, float]:
    if isinstance(value, Real | Decimal):
        return dict.fromkeys(".,", float(value if isinstance(value, bool) else text))
    return readings(text)


def _are_numbers(texts: list[str], cells: _Readings, counts: list[int]) -> bool:
    """Say whether a table's column should be parsed as numbers, and not as categories.

    It should if at least half of its filled cells look like numbers, quantities or dates, or if
    most of its distinct values are numbers. The second test finds a measurement that most rows
    lack, written as 'None' or 'not done'.
    """
    by_rows, by_values, has_numbers = 0, 0, any(cells)
    for text, cell, count in zip(texts, cells, counts, strict=True):
        if not _GAP_AMONG_NUMBERS.fullmatch(short := text[:MAX_TEXT]):
            # Beside plain numbers, 3O is more likely a typo than a code.
            is_amount = _QUANTITY.fullmatch(short) and (has_numbers or not _CODE.fullmatch(short))
            by_rows += count if cell or is_amount or DATE.fullmatch(short) else -count
            by_values += 1 if cell else -1
    return by_rows >= 0 or by_values > 0

"""Read the cells of a table from delimited text, JSON Lines, Excel or Parquet."""

import codecs
import csv
import io
import json
import re
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import compress, islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

import pandas as pd
from pandas.api.types import infer_dtype

from sedna_like.data.names import key_of, listed, tidied
from sedna_like.data.readers import files
from sedna_like.data.readers.cells import decimal_mark_in, may_be_numbered_classes, text_of
from sedna_like.data.readers.header import HEAD_ROWS, Table, find_header, names_label
from sedna_like.errors import InputError, SetupError, printable
from sedna_like.loading import import_extra
from sedna_like.settings.reading import ReadingSettings

MAX_CELLS = 50_000_000
"""The limit on an Excel sheet's rows times columns. One stray cell can make a tiny file huge."""
PIECE_BYTES = 2**22
_SMALL_BYTES, _WIDE_COLUMNS = 2**25, 1000
_PIECES_AHEAD = 2
_PARQUET = (".parquet", ".pq")
_EXCEL_ROWS = 2**20
# The comma is last, and so loses a tie: it occurs in numbers and in titles too.
_SEPARATORS = "\t;|,"
_SEP_LINE = re.compile(r'"?sep=(.)"?[ \t,;]*\n', re.IGNORECASE)


def read_table(location: str, settings: ReadingSettings) -> Table:
    """Read a file as a `Table`, choosing the format by its suffix."""
    if location.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        return _read_json_lines(location, settings)
    if Path(location.lower().removesuffix(".gz")).suffix in (*files.TEXT_TABLES, ".zip"):
        return _read_delimited(location, settings)
    if location.lower().endswith((".xlsx", ".xlsm")):
        return _read_excel(location, settings)
    if location.lower().endswith(_PARQUET):
        return _read_parquet(location, settings)
    raise SetupError(
        f"Cannot tell from its name how to read {location}. Give CSV, TSV, .csv.gz, .zip, "
        ".xlsx, .parquet, .jsonl, .npz, a folder of images by class, or a .txt index of images. "
        "If it is a table in plain text, end its name in .csv."
    )


def read_table_pieces(
    location: str, settings: ReadingSettings
) -> Generator[tuple[Table, float], None, None]:
    """Yield one `Table` again and again, with the file's next rows and the share read by then.

    It yields nothing unless the file is local, larger than one piece, and Parquet or plain text in
    UTF-8. It raises `InputError` for any rows that only `read_table` can judge.
    """
    path = Path(location).expanduser()
    if not path.is_file() or path.stat().st_size <= PIECE_BYTES:
        return
    if location.lower().endswith(_PARQUET):
        with _open_parquet(location, settings) as (table, file, used):
            size, done = max(HEAD_ROWS, PIECE_BYTES // 8 // len(used)), 0
            for batch in file.iter_batches(size, columns=used):
                _fill_from_arrow(table, batch, used)
                done += len(batch)
                yield table, done / file.metadata.num_rows
    elif path.suffix.lower() in files.TEXT_TABLES:
        yield from _delimited_pieces(location, path, settings)


def _delimited_pieces(
    location: str, path: Path, settings: ReadingSettings
) -> Iterator[tuple[Table, float]]:
    parser, size = None, path.stat().st_size
    ahead: deque[tuple[Future[pd.DataFrame], float]] = deque()
    # pandas parses without Python's lock, so the next pieces are parsed while one is checked.
    with path.open("rb") as file, ThreadPoolExecutor(_PIECES_AHEAD) as threads:
        while content := _next_lines(file):
            if not _is_utf8(content, settings):
                raise InputError(f"{location} is not UTF-8.")
            text = files.decode(content, location, settings.encoding)
            if parser is None:
                parser = _Delimited(location, text, settings)
                skipped, is_sound = parser.start, len(parser.head) == HEAD_ROWS
            else:
                # pandas would take the surplus cells of a first row for the names of rows.
                skipped, first = 0, _first_rows(text, parser.separator, 1)
                is_sound = bool(first) and len(first[0]) <= parser.width
            if not is_sound:
                raise InputError(f"{location} cannot be read in pieces.")
            has_zeros = bool(parser.table.labels) and parser.has_zeros(text)
            parsed = threads.submit(parser.parse, text.encode(), skipped, has_zeros=has_zeros)
            ahead.append((parsed, file.tell() / size))
            while len(ahead) > (_PIECES_AHEAD if file.peek(1) else 0):
                parsed, share = ahead.popleft()
                parser.table.cells = parsed.result()
                yield parser.table, share


def _next_lines(file: IO[bytes]) -> bytes:
    """Read about `PIECE_BYTES` of whole lines, and try not to stop between a cell's two quotes.

    Where that fails, pandas refuses the piece for its open quote.
    """
    lines = [file.read(PIECE_BYTES), *islice(file, HEAD_ROWS + 1)]
    quotes = sum(line.count(b'"') for line in lines if b'"' in line)
    while quotes % 2 and len(lines) < 10 * HEAD_ROWS and (line := file.readline()):
        lines.append(line)
        quotes += line.count(b'"')
    return b"".join(lines)


class _Delimited:
    """A parser for one CSV or TSV file. Its first rows show the layout, and pandas parses it."""

    def __init__(self, location: str, text: str, settings: ReadingSettings) -> None:
        rows_by = cache(partial(_first_rows, text))
        declared = _SEP_LINE.match(text)
        self.separator = declared[1] if declared else _best_separator(text, rows_by, settings)
        self.head = head = rows_by(self.separator)
        names, start = find_header(location, [[], *head[1:]] if declared else head, settings)
        self.start = max(start, 1) if declared else start
        self.width = max(map(len, [names, *head[self.start :]]))
        self.table = table = Table(location, names, settings)
        amounts = _first_amounts(table, head[self.start :])
        table.decimal_mark = settings.decimal or decimal_mark_in(amounts)
        table.separator = self.separator
        self._has_whole_numbers = any(any(map(str.isdecimal, row)) for row in amounts)

    def has_zeros(self, text: str) -> bool:
        """Say whether `text` has a number with a leading zero, such as 007."""
        # The search is slow, so it is skipped for a table whose first rows hold no whole number.
        edge = re.escape(f'{self.separator}\n" ')
        padded_number = f"0(?<![^{edge}]0)[0-9]+(?![^{edge}])"
        return self._has_whole_numbers and bool(re.search(padded_number, text))

    def parse(self, source: Path | bytes, skipped: int, *, has_zeros: bool) -> pd.DataFrame:
        """Return the cells of the file, or of some of its lines, below the `skipped` rows."""
        table = self.table
        cells, used = self._parsed(source, skipped, table.as_text), set(table.used)
        mark, labels = table.decimal_mark, table.labels
        kinds = enumerate(dtype.kind for dtype in cells.dtypes)
        # Taking a column out of the frame is slow, and most need no second look.
        plain = "" if has_zeros else "iuf" if mark else "iu"
        doubtful = (i for i, kind in kinds if i in used and (i in labels or kind not in plain))
        if lost := [i for i in doubtful if _needs_text(cells[i], mark, has_zeros, i in labels)]:
            del cells  # Frees memory for the second parse.
            return self._parsed(source, skipped, [*table.as_text, *lost])
        return cells

    def _parsed(self, source: Path | bytes, skipped: int, as_text: Iterable[int]) -> pd.DataFrame:
        is_large = isinstance(source, Path) or len(source) > _SMALL_BYTES
        # Only `low_memory` warns, and the pieces' threads must not change the warning filters.
        quiet = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
        try:
            with quiet if is_large else nullcontext():
                return pd.read_csv(
                    io.BytesIO(source) if isinstance(source, bytes) else source,
                    sep=r"\s+" if self.separator == " " else self.separator,
                    header=None,
                    skiprows=skipped,
                    names=list(range(self.width)),
                    dtype=dict.fromkeys(as_text, object) or None,
                    decimal=self.table.decimal_mark or ".",
                    keep_default_na=False,
                    na_values=["", "\x1a"],  # DOS programs end a file with Ctrl-Z
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    low_memory=is_large,
                )
        except (ValueError, OverflowError) as error:
            raise InputError(_explained(self.table.file, str(error))) from error


def _read_delimited(location: str, settings: ReadingSettings) -> Table:
    is_compressed = location.lower().endswith((".gz", ".zip"))
    content = files.read_compressed(location) if is_compressed else files.read(location)
    text = files.decode(content, location, settings.encoding)
    parser = _Delimited(location, text, settings)
    table, start, has_zeros = parser.table, parser.start, parser.has_zeros(text)
    # Given a path, pandas parses on every core, but only lines of UTF-8 that end in LF.
    is_plain = (
        not is_compressed
        # Dividing the work has a cost for each column, which a few long rows do not repay.
        and (parser.width < _WIDE_COLUMNS or len(content) > _SMALL_BYTES)
        and Path(location).is_file()
        and _is_utf8(content, settings)
        and not (b"\r" in content and re.search(b"\r[^\n]", content))
        and not any("\n" in cell for row in parser.head[:start] for cell in row)
    )
    content = b"" if is_plain else text.encode()
    del text
    table.cells = parser.parse(Path(location) if is_plain else content, start, has_zeros=has_zeros)
    table.cells.index = pd.RangeIndex(start + 1, start + 1 + len(table.cells))
    return table


def _is_utf8(content: bytes, settings: ReadingSettings) -> bool:
    is_marked = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return settings.encoding == "utf-8" and not is_marked


def _first_amounts(table: Table, rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Return the cells in a table's first rows from which its decimal mark is detected.

    They come from the columns that are loaded, except those that the user wants read as text.
    """
    places = {*table.used} - table.as_text
    is_amount = [index in places for index in range(len(table.names))]
    return [tidied(list(compress(row, is_amount))) for row in rows]


def _needs_text(cells: "pd.Series[Any]", mark: str | None, has_zeros: bool, is_label: bool) -> bool:
    """Say whether a column must be parsed again as strings, to see how its cells are written.

    Parsing as numbers loses the difference between 01 and 1, 1.10 and 1.1, or 1.250 and 1.25.
    """
    if cells.dtype.kind not in "iuf":
        # pandas infers the type anew for each piece of a large file.
        return cells.dtype == object and infer_dtype(cells).startswith("mixed")
    if cells.dtype.kind == "f" and (not mark or (is_label and may_be_numbered_classes(cells))):
        return True
    return has_zeros and not (cells % 1 > 0).any()


def _best_separator(
    text: str, rows_by: Callable[[str], list[list[str]]], settings: ReadingSettings
) -> str:
    """Guess a CSV file's delimiter, by splitting its first rows with each candidate.

    A delimiter that yields a row with the label column's name wins. Next comes the one that gives
    the most rows of equal length.
    """

    def fit(separator: str) -> tuple[bool, int]:
        split = [row for row in rows_by(separator) if len(row) > 1] if separator in text else []
        lengths = Counter(map(len, split))
        return any(names_label(row, settings) for row in split), max(lengths.values(), default=0)

    # One column of prose has no separator, but many semicolons and bars.
    if not settings.label and names_label([text.partition("\n")[0].strip('"')], settings):
        return ","
    fits = {separator: fit(separator) for separator in _SEPARATORS}
    # Spaces are the last resort, and only where one column alone cannot be what was meant.
    needs_several = settings.label or settings.column_names or len(settings.features) > 1
    if needs_several and not any(rows for _, rows in fits.values()):
        fits[" "] = fit(" ")
    return max(fits, key=fits.__getitem__)


def _first_rows(text: str, separator: str, count: int = HEAD_ROWS) -> list[list[str]]:
    rows: list[list[str]] = []
    lines = (line[0] for line in re.finditer(r".+\n?|\n", text))
    # Under the wrong separator, a whole line is one cell, which may be too long for csv.
    with suppress(csv.Error):
        rows += islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), count)
    return rows


def _explained(location: str, error: str) -> str:
    if long := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", error):
        problem = f"row {long[2]}: there are {long[3]} cells, but {long[1]} columns"
        return f"{location}, {problem}. Put quotes around a cell that holds the separator."
    if quote := re.search(r"EOF inside string starting at row (\d+)", error):
        problem = f"row {int(quote[1]) + 1}: a quote is opened and never closed"
        return f"{location}, {problem}. Close it, or remove it."
    return f"Cannot read {location}: {printable(error)}. Save it again as CSV."


def _read_excel(location: str, settings: ReadingSettings) -> Table:
    """Read one sheet of an Excel workbook. A formula gives the value that was last saved for it."""
    openpyxl = import_extra("openpyxl", "excel")
    with (
        files.parsing(location, "Save it again as an Excel workbook (.xlsx), without a password."),
        # Its warnings are about styles and other parts that hold no data.
        warnings.catch_warnings(action="ignore", category=UserWarning),
        files.opened(location) as content,
        files.open_zip(content, location),
        closing(openpyxl.load_workbook(content, True, data_only=True)) as book,
    ):
        sheet = _choose_sheet(location, book.worksheets, settings)
        file = f"{location}, sheet {listed([sheet.title])}"
        rows, hidden = list(_rows_of(file, sheet)), _hidden_columns(sheet)
    names, start = find_header(file, _head_of(rows), settings)
    width = max(map(len, [names, *rows[start:]]))
    body = [row + [None] * (width - len(row)) for row in rows[start:]]
    table = Table(file, names, settings)
    table.cells = pd.DataFrame(body, range(start + 1, len(rows) + 1), dtype=object).infer_objects()
    texts = [[cell if isinstance(cell, str) else "" for cell in row] for row in body[:HEAD_ROWS]]
    table.decimal_mark = decimal_mark_in(_first_amounts(table, texts))
    table.hidden = hidden
    return table


def _choose_sheet(location: str, sheets: Sequence[Any], settings: ReadingSettings) -> Any:
    if settings.sheet is not None:
        found = [sheet for sheet in sheets if key_of(sheet.title) == key_of(settings.sheet)]
    else:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        heads = {sheet: _head_of(_rows_of(location, sheet)) for sheet in visible}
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


def _hidden_columns(sheet: Any) -> set[int]:
    """Return the indices of an Excel sheet's hidden columns, which openpyxl's streaming omits."""
    hidden: set[int] = set()
    with sheet._get_source() as xml:
        for _, element in iterparse(xml, ["start"]):
            if element.tag.endswith("}sheetData"):
                break
            if element.tag.endswith("}col") and element.get("hidden") in ("1", "true"):
                first, last = (min(abs(int(element.attrib[end])), 2**14) for end in ("min", "max"))
                hidden.update(range(first - 1, last))
    return hidden


def _head_of(rows: Iterable[Sequence[Any]]) -> list[list[str]]:
    return [["" if v is None else text_of(v) for v in row] for row in islice(rows, HEAD_ROWS)]


def _read_parquet(location: str, settings: ReadingSettings) -> Table:
    with _open_parquet(location, settings) as (table, file, used):
        _fill_from_arrow(table, file.read(used), used)
    # Arrow would keep the memory that it has freed, beside the array that is made next.
    import_extra("pyarrow", "parquet").default_memory_pool().release_unused()
    return table


@contextmanager
def _open_parquet(
    location: str, settings: ReadingSettings
) -> Iterator[tuple[Table, Any, list[str]]]:
    """Yield a table that has no cells yet, the open file, and the names of the columns to read."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    with (
        files.opened(location) as content,
        files.parsing(location, "Save it again as Parquet."),
        # Arrow's own files are read without Python's lock.
        arrow.BufferReader(content.getvalue())
        if isinstance(content, io.BytesIO)
        else arrow.OSFile(content.name) as source,
    ):
        file = parquet.ParquetFile(source)
        fields, layout = file.schema_arrow, file.metadata
        # pandas stores a frame's unnamed index as a column.
        names = ["" if name.startswith("__index_level_") else name for name in fields.names]
        table = Table(location, names, settings)
        used = [names[index] for index in table.used]
        _refuse_nested(location, [n for n in used if arrow.types.is_nested(fields.field(n).type)])
        stored = sum(layout.row_group(i).total_byte_size for i in range(layout.num_row_groups))
        files.check_expansion(location, source.size(), max(stored, 4 * layout.num_rows * len(used)))
        # As a dictionary, a long text that every row repeats is held once.
        options = {"read_dictionary": used, "buffer_size": 2**16, "pre_buffer": False}
        yield table, parquet.ParquetFile(source, metadata=layout, **options), used


def _fill_from_arrow(table: Table, columns: Any, used: list[str]) -> None:
    # Split, so that pandas takes a column's memory over, and does not copy it.
    cells = columns.replace_schema_metadata().select(used).to_pandas(split_blocks=True)
    cells.columns, cells.index = pd.Index(table.used), pd.RangeIndex(1, len(cells) + 1)
    table.cells = cells


def _refuse_nested(location: str, columns: Sequence[str]) -> None:
    if columns:
        raise InputError(
            f"{location}: the columns {listed(columns)} hold lists or records. "
            "Give each value a column of its own, or leave them out with `ignore`."
        )


def _read_json_lines(location: str, settings: ReadingSettings) -> Table:
    """Read one JSON object from each line. A key that a line lacks is an empty cell, as null is."""
    is_compressed = location.lower().endswith(".gz")
    content = files.read_compressed(location) if is_compressed else files.read(location)
    # Not splitlines(), which also splits at characters that JSON allows within a string.
    lines = enumerate(files.decode(content, location, settings.encoding).split("\n"), 1)
    records = {number: _record(location, number, line) for number, line in lines if line.strip()}
    if not (names := list({name: None for record in records.values() for name in record})):
        raise InputError(f"{location} is empty. Give one JSON object on each line.")
    table = Table(location, names, settings)
    files.check_expansion(location, len(content), 8 * len(records) * len(table.used))
    columns = {i: [record.get(names[i]) for record in records.values()] for i in table.used}
    nested = (i for i, cells in columns.items() if not {list, dict}.isdisjoint(map(type, cells)))
    _refuse_nested(location, [names[index] for index in nested])
    # pandas would round a long id in a column with gaps, and take true for 1.
    for index in table.as_text & columns.keys():
        cells = columns[index]
        columns[index] = [cell if isinstance(cell, str | None) else text_of(cell) for cell in cells]
    table.cells = pd.DataFrame(columns, list(records), dtype=object).infer_objects()
    return table


def _record(location: str, number: int, line: str) -> dict[str, Any]:
    """Parse a line of JSON Lines. An error does not quote the line, which may be private."""
    problem = "is not a JSON object"
    try:
        record = json.loads(line)
        if "\\u" in line:
            json.dumps(record, ensure_ascii=False).encode()
        if isinstance(record, dict):
            return record
    except UnicodeEncodeError:
        problem = "holds half of a surrogate pair, which is no character"
    except json.JSONDecodeError as error:
        problem += f" ({error.msg.removesuffix(' at')} at character {error.colno:,})"
    except (ValueError, RecursionError):
        problem += " of ordinary numbers and strings"
    raise InputError(
        f"{location}, line {number} {problem}. Write each row on a line of its own, as in "
        '{"note": "All is well.", "label": "fine"}.'
    )

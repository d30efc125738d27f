"""Write the answers of `sedna-like predict` as they come: as a table, JSON, CSV or Parquet."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sedna_like import durable
from sedna_like.cli.output import as_text, padded
from sedna_like.errors import InputError, SetupError, printable
from sedna_like.inference.answers import Answers, Part
from sedna_like.loading import import_extra
from sedna_like.monitoring import progress_bar
from sedna_like.weights.layout import Array

_MOST_SHOWN = 12
"""The most outputs of one row that a table shows. Of more, it shows the first and last three."""


class _Answer(msgspec.Struct, gc=False):
    """The answer for one row, as `predict --json` prints it."""

    row: int | str
    class_name: str | None = msgspec.field(name="class")
    output: Any
    version: int


def writer_for(file: str, output: str | None, *, json: bool) -> Callable[[Answers], None]:
    """Return the function that writes the answers for `file` as the command's flags ask."""
    if output is None:
        return _print_json if json else _print_table
    if json:
        raise InputError("Give --json or --output, but not both.")
    path = Path(output).expanduser()
    write = {".csv": _write_csv, ".parquet": _write_parquet}.get(path.suffix.lower())
    if write is None or "://" in output or path.is_dir():
        raise SetupError(f"Cannot write {output}. Name a local file that ends in .csv or .parquet.")
    if path.resolve() == Path(file).expanduser().resolve():
        raise SetupError(f"The answers would replace the rows in {file}. Give another --output.")
    if write is _write_parquet:
        import_extra("pyarrow.parquet", "parquet")

    def save(answers: Answers) -> None:
        try:
            with durable.drafted(path) as draft, closing(_columns(answers)) as parts:
                write(draft, parts)
        except OSError as error:
            cause = error.strerror or printable(str(error))
            raise SetupError(f"Cannot write {output}: {cause}. Give another --output.") from error
        print(f"Wrote the answers for {len(answers.rows):,} rows to {output}.")

    return save


def _parts(answers: Answers, *, are_printed: bool) -> Iterator[Part]:
    """Yield the answers' parts under a progress bar, unless they are printed to the terminal."""
    if are_printed and sys.stdout.isatty():
        yield from answers
        return
    with progress_bar("Predicting", len(answers.rows)) as update:
        for part in answers:
            yield part
            update(advance=len(part.rows))


def _print_json(answers: Answers) -> None:
    opening = "["
    for rows, classes, outputs, versions in _parts(answers, are_printed=True):
        each = list(map(_Answer, rows, classes, outputs.tolist(), versions.tolist()))
        items = msgspec.json.format(msgspec.json.encode(each)).decode()[1:-2]
        print(opening, items, sep="", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _print_table(answers: Answers) -> None:
    rows = answers.rows
    names = map(_shown, rows[-1:] if isinstance(rows, range) else rows)
    row_width = max(map(len, ["Row", *names]))
    class_width = max(map(len, ["Class", *map(_shown, answers.schema.classes)]))
    as_class = cache(lambda name: padded(_shown(name or ""), class_width))
    header = f"{'Row':{row_width}}  {'Class':{class_width}}  Output\n"
    for part in _parts(answers, are_printed=True):
        outputs = part.outputs.reshape(len(part.rows), -1)
        forms = ["%.6g" if outputs.dtype.kind == "f" else "%r"] * outputs.shape[1]
        if len(forms) > _MOST_SHOWN:
            outputs, forms = outputs[:, [0, 1, 2, -3, -2, -1]], [*forms[:3], "...", *forms[:3]]
        if outputs.dtype == object:  # Unlike a string, any other object may print as it likes.
            outputs = outputs.astype(str)
        first = part.rows if isinstance(rows, range) else map(_shown, part.rows)
        line = f"%-{row_width}s  %s  [{' '.join(forms)}]\n"
        columns = [first, map(as_class, part.classes), *outputs.T.tolist()]
        print(header, _lines(line, columns), sep="", end="")
        header = ""
    print(header, end="")


def _shown(name: int | str) -> str:
    return printable(str(name))


def _lines(form: str, columns: Sequence[Iterable[Any]]) -> str:
    return "".join(map(form.__mod__, zip(*columns, strict=True)))


def _columns(answers: Answers) -> Generator[dict[str, Array], None, None]:
    """Yield each part of the answers as named columns, in which text has the dtype `object`."""
    classes = answers.schema.classes
    none = Part(range(0), [], np.empty(0), np.empty(0, np.int64))
    for part in _parts(answers, are_printed=False) if answers.rows else [none]:
        outputs = part.outputs.reshape(len(part.rows), -1 if part.rows else 0)
        if outputs.dtype.kind not in "biuf":
            outputs = outputs.astype(str).astype(object)
        count = outputs.shape[1]
        names = [f"output_{name}" for name in (classes if len(classes) == count else range(count))]
        yield {
            "row": np.array(part.rows, np.int64 if isinstance(part.rows, range) else object),
            "class": np.array(part.classes, object),
            **dict(zip(["output"] if count == 1 else names, outputs.T, strict=True)),
            "version": part.versions,
        }


def _write_csv(path: Path, parts: Iterator[dict[str, Array]]) -> None:
    def quoted(text: str | None) -> str:
        return "" if text is None else '"{}"'.format(as_text(text).replace('"', '""'))

    first = next(parts)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(quoted, first)) + "\n")
        for part in chain([first], parts):
            # Nine digits tell any two float32 apart.
            forms = ["%.9g" if each.dtype == np.float32 else "%s" for each in part.values()]
            columns = [
                map(cache(quoted), each) if each.dtype == object else each.tolist()
                for each in part.values()
            ]
            file.write(_lines(",".join(forms) + "\n", columns))


def _write_parquet(path: Path, parts: Iterator[dict[str, Array]]) -> None:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")

    def as_column(cells: Array) -> Any:
        if cells.dtype != object:
            return arrow.array(cells)
        # A file's name need not be UTF-8.
        valid = cache(lambda text: text and text.encode(errors="backslashreplace"))
        return arrow.array(list(map(valid, cells)), arrow.string())

    with ExitStack() as stack:
        writer = None
        for part in parts:
            table = arrow.table({name: as_column(cells) for name, cells in part.items()})
            writer = writer or stack.enter_context(parquet.ParquetWriter(path, table.schema))
            if table.schema != writer.schema:
                raise InputError(
                    "predict() returned another kind of number for later rows than for the first. "
                    "Return one dtype for all."
                )
            writer.write_table(table)

"""Print a command's result as a table, as JSON or as CSV."""

import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from sedna_like.errors import InputError, printable

if TYPE_CHECKING:
    from sedna_like.storage.analysis_record import Cell
    from sedna_like.storage.checkpoints import Checkpoint


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    if not sys.stdout.isatty():
        # In a pipe, a row stays on one line, which needs none of rich's slow layout.
        lines = [header, *rows]
        widths = [max(map(_width, column)) for column in zip_longest(*lines, fillvalue="")]
        print("\n".join("  ".join(map(padded, line, widths)).rstrip() for line in lines))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # Wrapped in Text, because a string from a worker must not be read as rich's markup.
    columns = [Column(Text(name), overflow="fold") for name in header]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def padded(text: str, width: int) -> str:
    """Fill `text` up with spaces, until it takes `width` columns of a terminal."""
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def print_json(value: Any) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def check_formats(*, json: bool, csv: bool, is_analysis: bool) -> None:
    """Raise `InputError` unless a command can print its result as its flags ask."""
    if json and csv:
        raise InputError("Give --json or --csv, but not both.")
    if csv and not is_analysis:
        raise InputError("--csv prints the table of an analysis, and this job is none. Use --json.")


def result_fields(checkpoint: "Checkpoint") -> dict[str, Any]:
    """Return what JSON output holds of an analysis's result, or nothing for another job."""
    if (result := checkpoint._analysis) is None:
        return {}
    header, rows = result.table.rows()
    facts = ("name", "settings", "sites", "is_masked", "min_count", "queries")
    return {
        "analysis": {name: getattr(result, name) for name in facts},
        "table": [dict(zip(header, row, strict=True)) for row in rows],
        "notes": result.notes,
    }


def print_result(checkpoint: "Checkpoint", *, json: bool = False, csv: bool = False) -> None:
    """Print an analysis's table with its notes and its model's metrics. CSV has only the table."""
    from sedna_like.metrics.statistics import without_class_values

    check_formats(json=json, csv=csv, is_analysis=checkpoint._analysis is not None)
    assert checkpoint._analysis is not None
    header, rows = checkpoint._analysis.table.rows()
    if json:
        print_json(result_fields(checkpoint) | {"eval_metrics": checkpoint.eval_metrics})
    elif csv:
        _print_csv([header, *rows])
    else:
        print_table(list(map(printable, header)), (list(map(_shown, row)) for row in rows))
        metrics = without_class_values(checkpoint.eval_metrics)
        notes = checkpoint.notes | {f"Evaluation {name}": x for name, x in metrics.items()}
        for name, value in notes.items():
            print(f"{printable(name)}: {_shown(value)}")


def _shown(cell: "Cell") -> str:
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 1e15 else f"{cell:.6g}"
    return "" if cell is None else printable(str(cell), 2000)


def _print_csv(rows: Iterable[Sequence["Cell"]]) -> None:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)


def as_text(text: str) -> str:
    """Return text for a CSV file, such that neither a spreadsheet nor a terminal would run it."""
    text = printable(text, 10 * len(text))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

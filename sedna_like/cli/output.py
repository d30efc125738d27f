"""Print a command's result as a table or as JSON."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # Wrapped in Text, because a string from a worker must not be read as rich's markup.
    columns = [Column(Text(name), overflow="fold") for name in header]
    terminal = sys.stdout.isatty()
    table = Table(*columns, box=box.SIMPLE_HEAD if terminal else None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    # In a pipe, a row stays on one line.
    Console(width=None if terminal else 100_000).print(table)


def print_json(value: Any) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())

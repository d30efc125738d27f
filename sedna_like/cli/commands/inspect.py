"""A look at a site's data."""

from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import printable
from sedna_like.settings.reading import ReadingSettings


def inspect(
    file: str,
    /,
    *,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    json: bool = False,
) -> None:
    """Show how a data file will be read: its rows, columns, types and label counts.

    Args:
        file: A table, an .npz, a folder of images or an index of them, as a path or s3://.
        json: Print JSON.
    """
    from sedna_like.data import load
    from sedna_like.data.summary import summarize

    summary = summarize(load(file, **vars(reading)), reading.label)
    if json:
        print_json(summary)
        return
    print(f"{summary.rows:,} rows")
    parts = [(part, "input") for part in summary.columns]
    parts += [(summary.label, "label")] if summary.label else []
    print_table(
        ("Column", "Role", "Type", "Values"),
        ((printable(part.name), role, part.type, part.values) for part, role in parts),
    )
    if summary.label_counts:
        counts = summary.label_counts.items()
        print_table(("Label", "Rows"), ((printable(name), f"{n:,}") for name, n in counts))

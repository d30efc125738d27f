"""The command `inspect`, which shows how a data file will be read."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from sedna_like.cli.flags import Flags
from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import printable
from sedna_like.settings.reading import ReadingSettings

MAX_COUNTED_NUMBERS = 100
"""The most distinct numeric labels for which `sedna-like inspect` prints a row count per label.

If a data file has more, the labels are only summarised by their range and mean.
"""
_IMAGES_AT_ONCE = 32


@dataclass(frozen=True)
class ColumnSummary:
    """The name, type and range of values of one input or label column in a data file."""

    name: str
    type: Literal["number", "text", "free text", "image"]
    values: str


@dataclass(frozen=True)
class Summary:
    """The JSON of `inspect --json`: a data file's row count, columns, labels and label counts.

    `label` is a list if there are several label columns.
    """

    rows: int
    columns: list[ColumnSummary]
    label: ColumnSummary | list[ColumnSummary] | None
    label_counts: dict[str, int]


def inspect(
    file: str,
    /,
    *,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    json: bool = False,
) -> None:
    """Show how a data file will be read: its rows, columns, types and label counts.

    Args:
        file: A table, an .npz file, a folder of images, or an index file that lists images and
            their labels. Give a path or an s3:// URL.
        json: Print JSON.
    """
    from sedna_like.data.images import Images
    from sedna_like.data.readers.loading import read
    from sedna_like.data.source import as_table
    from sedna_like.monitoring import progress_bar

    source = read(file, reading)
    x, y = as_table(source)
    if isinstance(x, Images):
        # Every image is read, so that a damaged one shows before a job starts.
        with progress_bar(f"Reading {file}", len(x)) as update:
            for start in range(0, len(x), _IMAGES_AT_ONCE):
                update(advance=len(x[start : start + _IMAGES_AT_ONCE]))
        inputs = [ColumnSummary("image", "image", f"{x.format}, in {len(x):,} files")]
    elif source.columns:
        named = zip(source.columns, x.T, strict=True)
        inputs = [_summary(name, source.categories.get(name, cells)) for name, cells in named]
    else:
        inputs = [] if source.text else [_summary(f"x {x.shape[1:]}", x)]
    for place, name in enumerate(source.text):
        strings = (source.x[0] if source.columns else x).reshape(len(source), -1)[:, place]
        lengths = f"{min(map(len, strings)):,} to {max(map(len, strings)):,} characters"
        inputs.insert(place, ColumnSummary(name, "free text", f"{lengths}, kept at the site"))
    if len(source.label_columns) > 1:
        labels = list(map(_summary, source.label_columns, y.T))
    else:
        labels = [] if y is None else [_summary(reading.label or "label", y)]
    counts = Counter(y.tolist() if labels and y.ndim == 1 and y.dtype.kind in "biuUO" else ())
    if len(counts) > MAX_COUNTED_NUMBERS and labels[0].type == "number":
        counts.clear()
    rows = {str(value): counts[value] for value in sorted(counts)}
    if json:
        label = labels[0] if len(labels) == 1 else labels or None
        print_json(Summary(len(source), inputs, label, rows))
        return
    print(f"{len(source):,} rows")
    roles = [*((each, "input") for each in inputs), *((each, "label") for each in labels)]
    print_table(
        ("Column", "Role", "Type", "Values"),
        ((printable(each.name), role, each.type, each.values) for each, role in roles),
    )
    if rows:
        print_table(("Label", "Rows"), ((printable(name), f"{n:,}") for name, n in rows.items()))


def _summary(name: str, cells: Any) -> ColumnSummary:
    """Summarise a data column: the range and mean of its numbers, or its distinct text values."""
    from sedna_like.data.names import listed

    if isinstance(cells, tuple) or cells.dtype.kind not in "biuf":
        texts = cells if isinstance(cells, tuple) else sorted(set(cells.ravel().tolist()))
        return ColumnSummary(name, "text", f"{len(texts):,}: {listed(texts)}")
    if not cells.size:
        return ColumnSummary(name, "number", "none")
    values = f"{cells.min():.6g} to {cells.max():.6g}, mean {cells.mean(dtype=float):.6g}"
    return ColumnSummary(name, "number", values)

"""Read a site's data from a file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from sedna_like.data.source import DataSource
from sedna_like.errors import InputError, printable


def load(source: str | Path, *, label: str | None = None) -> DataSource:
    """Read an .npz with the arrays `x` and `y`, or a comma-separated .csv with a header.

    `label` names the column, or the array, that holds the targets.
    """
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no data file {path.absolute()}. Check the path.")
    reader = {".npz": _read_npz, ".csv": _read_csv}.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"Cannot read {path}: give an .npz or a .csv file.")
    return reader(path, label)


def _read_npz(path: Path, label: str | None) -> DataSource:
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Save it with numpy.savez(path, x=..., y=...)."
        ) from error
    for name in ("x", label or "x"):
        if name not in arrays:
            raise InputError(
                f"{path} has no array {name!r}, only {printable(', '.join(arrays))}. "
                "Save it with numpy.savez(path, x=..., y=...)."
            )
    return DataSource(arrays["x"], arrays.get(label or "y"))


def _read_csv(path: Path, label: str | None) -> DataSource:
    import pandas as pd  # slow to import, and an aggregator reads no tables

    try:
        table = pd.read_csv(path, na_filter=False, skipinitialspace=True, low_memory=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path}: {str(error).strip()}. Save it as comma-separated UTF-8."
        ) from error
    if not isinstance(table.index, pd.RangeIndex):
        raise InputError(f"{path} has more cells in a row than in its header. Name every column.")
    if label not in table.columns:
        raise InputError(
            f"{path} has no label column {label!r}. With --label, name one of its comma-separated "
            f"columns: {printable(', '.join(table.columns))}."
        )
    cells = table.drop(columns=label)
    x = cells.apply(pd.to_numeric, errors="coerce").to_numpy(np.float32)
    for row, column in np.argwhere(~np.isfinite(x))[:1]:
        raise InputError(
            f"{path}, row {row + 1}, column {cells.columns[column]!r}: "
            f"{str(cells.iat[row, column])!r} is not a number. Correct the cell or remove the row."
        )
    y = table[label].to_numpy()
    if y.dtype == object:
        y = np.char.strip(y.astype(str))
        for row in np.flatnonzero(y == "")[:1]:
            raise InputError(f"{path}, row {row + 1}: the label is empty. Fill it in.")
    return DataSource(x, y, tuple(cells.columns))

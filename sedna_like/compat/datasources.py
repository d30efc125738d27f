"""Sedna-compatible parsers of text and CSV data files.

New code should use `sedna_like.data.load`, which validates the data more thoroughly.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from sedna_like.compat.common.file_ops import FileOps, NoSuchFileError, is_file
from sedna_like.data.names import listed
from sedna_like.data.readers import files
from sedna_like.errors import InputError

__all__ = ["BaseDataSource", "CSVDataParse", "TxtDataParse"]


class BaseDataSource:
    """The base class of the Sedna-compatible data file parsers.

    A parser reads files into the inputs `x` and the targets `y`. The optional function `func`
    preprocesses each line or table that is read.
    """

    def __init__(self, data_type: str = "train", func: Callable[[Any], Any] | None = None) -> None:
        self.data_type = data_type
        self.process_func = func
        self.x: Any = None
        self.y: Any = None
        self.meta_attr: Any = None

    def num_examples(self) -> int:
        """Return the number of examples that have been parsed into the inputs `x`."""
        return 0 if self.x is None else len(self.x)

    def __len__(self) -> int:
        return self.num_examples()

    @property
    def is_test_data(self) -> bool:
        """Whether this data source was created with `data_type="test"`, and so needs no labels."""
        return self.data_type == "test"

    def parse(self, *paths: Any, **options: Any) -> None:
        """Read data files into the inputs `x` and the targets `y`. Subclasses implement this."""
        raise NotImplementedError("Use TxtDataParse or CSVDataParse, or set x and y yourself.")

    def save(self, output: str = "") -> str:
        """Pickle this data source to `output` or a temporary file, and return that location."""
        return FileOps.dump(self, output)

    def _existing(self, paths: Iterable[Any]) -> Iterator[Any]:
        """Yield each of `paths`, and raise `NoSuchFileError` if one names no existing file.

        A path that is empty or None is skipped unless this data source holds training data, since a
        script's validation data is often optional.
        """
        for path in paths if self.data_type == "train" else filter(None, paths):
            if not (isinstance(path, Mapping) or (path and is_file(str(path)))):
                raise NoSuchFileError(
                    f"There is no data file {path or repr(path)}. Correct the path or its "
                    "variable, or leave it out of parse()."
                )
            yield path


class TxtDataParse(BaseDataSource):
    """A Sedna-compatible parser of text files that have one example per line.

    Each line is split at whitespace, or by the function `func`, into an input and its target.
    """

    def parse(self, *paths: Any, use_raw: bool = False, **options: Any) -> None:
        """Read text files into the inputs `x` and the targets `y`, one example per line.

        Each line is split into fields: the first is the input, and the second is the target. With
        `use_raw`, `x` holds all the fields of each line, and `y` is empty. If no line has a target,
        every target is 0, as in Sedna. It is an error if only some lines have one.
        """
        split = self.process_func or str.split
        lines = [
            (path, number, split(line.strip()))
            for path in self._existing(paths)
            for number, line in enumerate(files.read_text(str(path)).split("\n"), 1)
            if line.strip()
        ]
        labelled = [] if use_raw or self.is_test_data else lines
        bare = [f"Line {number} of {path}" for path, number, row in labelled if len(row) < 2]
        if 0 < len(bare) < len(labelled):
            raise InputError(
                f"{bare[0]} has no label, though {len(labelled) - len(bare):,} of the "
                f"{len(labelled):,} lines have one. Label every line, or pass use_raw=True."
            )
        self.x = _array([row if use_raw else row[0] for _, _, row in lines])
        self.y = _array([0 if bare else row[1] for _, _, row in labelled])


class CSVDataParse(BaseDataSource):
    """Parses CSV files with `pandas.read_csv`, into a DataFrame `x` and the `label` column `y`."""

    def parse(self, *paths: Any, label: str = "", usecols: Any = None, **options: Any) -> None:
        """Read CSV files that have a header line into the inputs `x` and the labels `y`.

        `label` names the label column, and `usecols` the columns to read. A dict may be given in
        place of a path, and is read as one row.
        """
        import pandas as pd

        wanted = usecols.split(",") if isinstance(usecols, str) else usecols
        wanted = [name for name in wanted if name != ""] if wanted else None
        if wanted and label and label not in wanted and isinstance(wanted[0], str):
            wanted.append(label)
        tables = []
        for source in self._existing(paths):
            if isinstance(source, Mapping):
                table = pd.DataFrame([source]).filter(wanted or list(source))
            elif "encoding" in options:
                table = pd.read_csv(io.BytesIO(files.read(str(source))), usecols=wanted, **options)
            else:
                text = io.StringIO(files.read_text(str(source)))
                table = pd.read_csv(text, usecols=wanted, **options)
            table = self.process_func(table) if self.process_func else table
            if label and label not in table.columns and not self.is_test_data:
                raise InputError(
                    f"{source} has no column {label!r}. For label, choose from "
                    f"{listed(table.columns)}."
                )
            tables.append(table)
        whole = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        self.y = whole.pop(label) if label in whole.columns else pd.Series()
        self.x = whole


def _array(items: list[Any]) -> Any:
    try:
        return np.array(items)
    except ValueError:  # They differ in length.
        return np.fromiter(items, object, len(items))

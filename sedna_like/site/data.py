"""The columns that a site offers of a data set, a job's choice among them, and reading those."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sedna_like.analyses.base import Analysis
from sedna_like.data import DataSource
from sedna_like.data.names import key_of, listed, split_names
from sedna_like.data.readers.loading import is_table, read
from sedna_like.durable import write_file
from sedna_like.errors import InputError, SetupError
from sedna_like.hub.job import Job
from sedna_like.settings.reading import ReadingSettings
from sedna_like.site.config import DataSet
from sedna_like.storage import records


@dataclass(frozen=True, kw_only=True)
class _Shown:
    """The stored record of the columns that a data set offered when a job was shown."""

    format_version: int = 1
    columns: list[str]
    reading: str
    """The data set's reading settings at that time, as text that is only compared."""


def offered_columns(data: DataSet) -> list[str]:
    """Return the columns that a job may use, or none if the data set is not a table.

    This reads the table with pandas, so the service leaves it to a short-lived process.
    """
    location = str(data.train_data or data.valid_data)
    if not is_table(location, data.reading):
        return []
    from sedna_like.data.readers.table_formats import read_table

    table = read_table(location, data.reading)
    # Naming a column in `features` is how a user says that a hidden one is meant to be read.
    hidden = () if data.reading.features else table.hidden
    return [table.names[i] for i in sorted(table.used) if i in table.labels or i not in hidden]


def keep_shown_columns(path: Path, data: DataSet, offered: list[str]) -> None:
    record = _Shown(columns=offered, reading=repr(data.reading))
    write_file(path, [records.encode(record)], mode=0o600)


def shown_columns(path: Path, data: DataSet) -> list[str]:
    """Return the columns that a data set offered when a job was shown, and that it still offers.

    An approval covers no others. The table is read only if its settings have changed since.
    """
    shown = records.decode(path.read_bytes(), _Shown, str(path))
    columns = shown.columns
    if shown.reading != repr(data.reading):
        keys = set(map(key_of, columns))
        columns = [name for name in offered_columns(data) if key_of(name) in keys]
    if bool(columns) != is_table(str(data.train_data or data.valid_data), data.reading):
        raise InputError(f"The data set {data.name} has other data than when the job was shown.")
    return columns


def reading_for(job: Job, data: DataSet, offered: Sequence[str]) -> ReadingSettings:
    """Return the site's reading settings, narrowed by a job's choice of columns.

    The job's names are looked up in `offered` alone, and never reach a reader themselves. So an
    error reads the same for a column that the site keeps back as for one that it does not have.
    """
    own, asked = data.reading, ReadingSettings(**job.reading)
    if not offered:
        # There, a label would name a folder of masks, or another array of the file.
        if asked not in (ReadingSettings(), ReadingSettings(label=own.label)):
            raise SetupError(
                f"The data set {data.name} is not a table, so a job cannot choose its label or "
                "columns. Leave them out of the job."
            )
        return own
    columns = {key_of(name): name for name in offered}

    def chosen(names: Iterable[str]) -> tuple[str, ...]:
        try:
            parts = [part for name in names for part in split_names(name, columns)]
        except csv.Error:
            raise SetupError("One of the job's names of columns is too long.") from None
        if unknown := [name for name in parts if key_of(name) not in columns]:
            raise SetupError(
                f"The data set {data.name} does not offer {listed(unknown)}. Choose from "
                f"{listed(offered)}."
            )
        return tuple(columns[key_of(name)] for name in parts)

    label = asked.label or (None if job.analysis else own.label)
    labels = chosen([label] if label else [])
    ignored, categories = chosen(asked.ignore), chosen(asked.categories)
    own_text = chosen(own.text)
    if texts := [name for name in (*labels, *categories) if name in own_text]:
        raise SetupError(
            f"The data set {data.name} keeps {listed(texts)} as text that never leaves, so a job "
            "cannot have it as a label or as categories."
        )
    features = chosen(asked.features)
    text = chosen(asked.text)
    # The reader takes a column of text whether or not it is among the features.
    if features or job.analysis:
        ignored += tuple(name for name in own_text if name not in (*features, *text))
    if own.features and not features:
        features = tuple(name for name in offered if name not in labels)
    return replace(
        own,
        label=list(labels),  # type: ignore[arg-type]  # The settings join a list's names.
        features=features,
        ignore=(*own.ignore, *ignored),
        categories=(*own.categories, *categories),
        text=(*(name for name in own_text if name not in ignored), *text),
    )


def read_for(
    job: Job, data: DataSet, offered: Sequence[str], analysis: Analysis | None = None
) -> tuple[DataSource | None, DataSource | None]:
    """Return the training and the validation data that a job gets of a data set.

    One data set serves all kinds of job, so an `analysis` gets only those parts that it takes.
    Likewise, gaps are dropped or filled with means only for the jobs that cannot take them.
    Otherwise a Table 1 would describe only the complete rows, or count no cell as missing.
    """
    reading = reading_for(job, data, offered)
    if analysis and analysis.takes_gaps and reading.missing in ("refuse", "drop", "mean"):
        reading = replace(reading, missing="keep")
    if analysis and not analysis.is_model and data.train_data:
        data = replace(data, valid_data=None)
    training = read(data.train_data, reading) if data.train_data else None
    trained_on = None if training is None else [training]
    validation = read(data.valid_data, reading, training=trained_on) if data.valid_data else None
    # A file may have gained a column. With another label, another row could pass for its header.
    keys = set(map(key_of, offered))
    for source in (each for each in (training, validation) if offered and each is not None):
        used = (*(source.columns or ()), *source.label_columns, *source.text)
        if extra := [name for name in used if key_of(name) not in keys]:
            raise InputError(
                f"The job would get {listed(extra)}, which the data set {data.name} did not offer "
                "when the job was shown. Give all its files the same columns, or choose them with "
                "`features` in site.toml."
            )
    return training, validation

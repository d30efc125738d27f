"""Parquet files."""

import pandas as pd

from sedna_like.data.names import listed
from sedna_like.data.readers import files
from sedna_like.data.readers.header import Columns
from sedna_like.data.readers.numbers import Notation
from sedna_like.data.readers.table import Table
from sedna_like.errors import InputError, SednaLikeError, printable
from sedna_like.loading import import_extra
from sedna_like.settings.reading import ReadingSettings


def read_parquet(location: str, settings: ReadingSettings) -> Table:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    content = files.read(location)
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
        fields, layout = file.schema_arrow, file.metadata
        # pandas stores a frame's unnamed index as a column.
        names = ["" if name.startswith("__index_level_") else name for name in fields.names]
        columns = Columns(location, names, settings)
        used = [names[index] for index in columns.used]
        if nested := [name for name in used if arrow.types.is_nested(fields.field(name).type)]:
            raise InputError(
                f"{location}: the columns {listed(nested)} hold lists or records. "
                "Give each value a column of its own, or leave them out with `ignore`."
            )
        stored = sum(layout.row_group(i).total_byte_size for i in range(layout.num_row_groups))
        files.check_expansion(location, len(content), max(stored, 4 * layout.num_rows * len(used)))
        # As a dictionary, a long text that every row repeats is held once.
        file = parquet.ParquetFile(arrow.BufferReader(content), read_dictionary=used)
        cells = file.read(used).replace_schema_metadata().to_pandas()[used]
    except (SednaLikeError, MemoryError):
        raise
    except Exception as error:  # A damaged part raises whatever its parser happens to.
        raise InputError(
            f"Cannot read {location}: {printable(str(error))}. Save it again as Parquet."
        ) from error
    cells.columns, cells.index = columns.used, pd.RangeIndex(1, len(cells) + 1)
    notation = Notation(settings.decimal or ".", certain=settings.decimal is not None)
    return Table(location, columns, cells, notation)

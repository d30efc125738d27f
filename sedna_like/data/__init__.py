"""A site's data, the schema that all sites share, and partitions for a simulation."""

from sedna_like.data.images import ImageFormat
from sedna_like.data.partitioners import (
    partition_by_column,
    partition_by_dirichlet,
    partition_by_labels,
    partition_evenly,
)
from sedna_like.data.readers.loading import load
from sedna_like.data.schema.encoding import Schema
from sedna_like.data.source import DataSource

__all__ = [
    "DataSource",
    "ImageFormat",
    "Schema",
    "load",
    "partition_by_column",
    "partition_by_dirichlet",
    "partition_by_labels",
    "partition_evenly",
]

"""A site's data, and the schema that all sites share."""

from sedna_like.data.readers import load
from sedna_like.data.schema import Schema
from sedna_like.data.source import DataSource

__all__ = ["DataSource", "Schema", "load"]

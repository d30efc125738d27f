"""What the columns and labels mean: each site describes its own, and all adopt one schema."""

from sedna_like.data.schema.agreement import agree, mismatch
from sedna_like.data.schema.description import Description, describe
from sedna_like.data.schema.encoding import Schema, conform

__all__ = ["Description", "Schema", "agree", "conform", "describe", "mismatch"]

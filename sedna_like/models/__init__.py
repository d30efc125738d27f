"""The model registry: store, export, score and load named model versions, in a folder or S3."""

from sedna_like.catalog.versions import ModelVersion
from sedna_like.models.exporting import export
from sedna_like.models.model import Model
from sedna_like.models.store import ModelStore

__all__ = ["Model", "ModelStore", "ModelVersion", "export"]

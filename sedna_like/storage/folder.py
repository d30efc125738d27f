"""Moved to `storage.store`."""

from sedna_like.storage.store import FolderStore

__all__ = ["FolderStore"]

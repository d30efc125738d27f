"""Moved to `storage.store`."""

from sedna_like.storage.store import check_writable, open_store, split_location

__all__ = ["check_writable", "open_store", "split_location"]

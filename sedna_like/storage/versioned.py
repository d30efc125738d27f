"""Moved to `storage.records`."""

from sedna_like.storage.records import Record, Versioned, decode, encode

__all__ = ["Record", "Versioned", "decode", "encode"]

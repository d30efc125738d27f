"""Moved to `storage.round_store`."""

from sedna_like.storage.round_store import header_of, parse_tensors, payload_of

__all__ = ["header_of", "parse_tensors", "payload_of"]

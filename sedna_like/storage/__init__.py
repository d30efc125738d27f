"""Stores, and the checkpoints that a job keeps in them."""

from sedna_like.storage.checkpoints import Checkpoint, Checkpoints

__all__ = ["Checkpoint", "Checkpoints"]

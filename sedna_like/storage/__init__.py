"""Stores, and the checkpoints that a job keeps in them."""

"""A whole job on one machine: the real aggregator, and many workers on a few processes."""

from sedna_like.simulation.job import simulate

__all__ = ["simulate"]

"""Simulate a whole job on one machine: the real aggregator, and many workers in a few processes."""

"""A whole job on one machine: the real aggregator, and many workers on a few processes."""

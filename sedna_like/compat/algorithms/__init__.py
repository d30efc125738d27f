"""Sedna-compatible algorithms: rules to aggregate weights, and filters to find hard examples."""

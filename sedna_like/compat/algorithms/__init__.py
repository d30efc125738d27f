"""Aggregation, and the mining of hard examples."""

"""The inside of the aggregator."""

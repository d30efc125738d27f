"""The Sedna-compatible aggregation server."""

"""Sedna-compatible job classes: federated learning, incremental learning and joint inference."""

"""A federated job: its round logic, its aggregator and its workers."""

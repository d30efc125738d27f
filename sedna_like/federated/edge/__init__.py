"""The parts of a worker: its connection, tasks, local training, saved state and privacy policy."""

"""How a process is watched: its log, its Prometheus endpoint, and a record of how it ended."""

"""A standing federation's site: the service that runs a hub's jobs, once they are approved here."""

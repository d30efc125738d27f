"""Configuration, the log, the registry and files."""

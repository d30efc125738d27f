"""Sedna-compatible utilities: configuration, logging, the class registry and file operations."""

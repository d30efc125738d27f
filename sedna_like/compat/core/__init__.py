"""Sedna's kinds of job."""

"""Sedna's servers."""

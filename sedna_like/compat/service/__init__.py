"""Sedna's servers."""

from sedna_like.compat.absent import explain_absent_names

__all__: list[str] = []
explain_absent_names(__name__)

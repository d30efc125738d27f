"""Sedna's kinds of job."""

from sedna_like.compat.absent import explain_absent_names

explain_absent_names(__name__)

"""Stored models as data: their records, their files and the references that name them."""

"""Sedna's import paths: change `from sedna.` to `from sedna_like.compat.`.

docs/migrating.md lists what is offered, and every difference.
"""

from sedna_like.compat.absent import explain_absent_names

__all__: list[str] = []
explain_absent_names(__name__)

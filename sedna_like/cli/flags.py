"""The types of command-line flags that several commands share, such as KEY=VALUE pairs."""

import ast
from collections.abc import Iterable
from typing import Annotated

from cyclopts import Parameter

from sedna_like.errors import InputError

Flags = Parameter(name="*")
Pairs = Annotated[
    tuple[str, ...],
    Parameter(metavar="KEY=VALUE", show_default=False, env_var_split=lambda _, text: text.split()),
]


def parse_pairs(pairs: Iterable[str], flag: str) -> dict[str, object]:
    """Parse KEY=VALUE arguments into a dict.

    A value is read as a Python literal, or as true or false, and otherwise stays text.
    """
    parsed: dict[str, object] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise InputError(f"{flag} is {pair!r}. Write KEY=VALUE, such as learning_rate=0.01.")
        try:
            parsed[key] = ast.literal_eval(text.title() if text in ("true", "false") else text)
        except (ValueError, SyntaxError):
            parsed[key] = text
    return parsed


def check_one_given(estimator: str | None, analysis: str | None) -> None:
    """Raise `InputError` unless a command has either --estimator or --analysis."""
    if (estimator is None) == (analysis is None):
        raise InputError("Give either --estimator, to train a model, or --analysis.")

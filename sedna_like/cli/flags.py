"""Kinds of flags that several commands have."""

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
    """Read KEY=VALUE. A value is a Python literal or true or false, and otherwise text."""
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

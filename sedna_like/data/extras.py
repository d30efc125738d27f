"""The readers that are not installed by default."""

from importlib import import_module
from typing import Any

from sedna_like.errors import InputError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This data needs the reader for {extra}, which is not installed ({error}). "
            f"Run: pip install 'sedna-like[{extra}]'"
        ) from None

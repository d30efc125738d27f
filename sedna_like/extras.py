"""The packages that are not installed by default."""

from importlib import import_module
from typing import Any

from sedna_like.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    """Import a module that the pip extra of this name installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the extra '{extra}', which is not installed ({error}). "
            f"Run: pip install 'sedna-like[{extra}]'"
        ) from None

"""Explain, when a script imports one, that a name of Sedna's is not offered here."""

import sys
from typing import NoReturn

from sedna_like.errors import SednaLikeError

_ROOT = "sedna_like.compat"


class NotOfferedError(SednaLikeError, ImportError):
    """A script has imported a name of Sedna's that this package does not have."""

    exit_code = 2


class _LastFinder:
    """The import hook that explains an absent module.

    Python asks it only for modules that no other finder has.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(f"{_ROOT}."):
            raise NotOfferedError(_explanation(name))


def explain_absent_names(module: str) -> None:
    """Make a missing name of this module raise an error that points to the migration guide."""

    def absent(name: str) -> NoReturn:
        raise AttributeError(_explanation(f"{module}.{name}"))

    # `from module import Name` discards an AttributeError's text. In anything with a __path__, it
    # first looks for a submodule of that name, and so reaches the finder.
    contents = vars(sys.modules[module])
    contents.setdefault("__path__", [])
    contents["__getattr__"] = absent


def _explanation(name: str) -> str:
    return (
        f"{_ROOT} does not offer sedna{name.removeprefix(_ROOT)}. "
        "See docs/migrating.md for what it offers, and for what to use instead."
    )


sys.meta_path.append(_LastFinder())

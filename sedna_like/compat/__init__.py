"""Run scripts written for KubeEdge Sedna: change `from sedna.` to `from sedna_like.compat.`.

docs/reference/sedna.md lists what is offered, and every difference. An import of anything else
raises an error that points there.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from sedna_like.errors import SednaLikeError

__all__: list[str] = []


class NotOfferedError(SednaLikeError, ImportError):
    """A script imports a name from the Sedna library that the compatibility layer lacks."""

    exit_code = 2


class _Finder:
    """An import hook that raises a helpful error for a Sedna module that is not offered here."""

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        if (spec := PathFinder.find_spec(name, path)) is None:
            raise NotOfferedError(_explanation(name))
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    """Loads a compatibility module, and makes its missing attributes raise a helpful error."""

    def exec_module(self, module: ModuleType) -> None:
        def absent(name: str) -> NoReturn:
            raise AttributeError(_explanation(f"{module.__name__}.{name}"))

        super().exec_module(module)
        vars(module)["__getattr__"] = absent
        # `from module import Name` discards an AttributeError's text. In anything with a __path__,
        # it first looks for a submodule of that name, and so reaches the finder.
        vars(module).setdefault("__path__", [])


def _explanation(name: str) -> str:
    return (
        f"{__name__} does not offer sedna{name.removeprefix(__name__)}. "
        "See docs/reference/sedna.md for what it offers, and for what to use instead."
    )


sys.meta_path.insert(0, _Finder())

"""Import by name: the user's `file.py:Name` or `package.module:Name`, and optional packages."""

import importlib
import importlib.util
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from sedna_like.errors import InputError, SetupError

# A file is in sys.modules before it has run, where another thread would find it half empty.
_IMPORTING = threading.RLock()


def load_object(reference: str) -> Any:
    """Import and return the object that `file.py:Name` or `package.module:Name` refers to.

    If the user's module raises while it is imported, that exception is the error's `__cause__`.
    """
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise SetupError(
            f"{reference!r} does not name a Python object. "
            "Write file.py:Name or package.module:Name."
        )
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise SetupError(f"Cannot load {reference}: there is no file {Path(source).resolve()}.")
    try:
        if is_file:
            # Links are not followed: in a ConfigMap they lead to a folder that an edit removes.
            with _IMPORTING:
                module = _import_file(Path(source).absolute())
        else:
            module = _import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise UserModuleError(
            f"Cannot load {reference}: importing it raised {type(error).__name__}:",
            private=f"{error}. Fix the module, or install what it needs.",
        ) from error
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        raise SetupError(
            f"Cannot load {reference}: {source} has no {name!r}. "
            f"It defines: {', '.join(defined) or 'nothing'}."
        )
    return getattr(module, name)


class UserModuleError(SetupError):
    """The user's module raised while it was imported, so its traceback is worth showing."""


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SetupError(
            f"There is no module {name!r}. Install it, or give a path such as model.py:Name."
        ) from None


def _import_file(path: Path) -> ModuleType:
    # A file such as keras.py or model.py must not take the place of a module that is in use.
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    # Like a script, the file can import its neighbours.
    sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_extra(module: str, extra: str) -> Any:
    """Import a module that needs an optional dependency, or say which pip extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"This needs the extra '{extra}', which is not installed ({error}). "
            f"Run: pip install 'sedna-like[{extra}]'"
        ) from None

"""Find what users' programs can depend on: the exported names, and the commands."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from cyclopts import App, Argument

from sedna_like.cli.app import app

ROOT = Path(__file__).resolve().parent.parent

_PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def public_modules() -> Iterator[ModuleType]:
    """A module is public exactly when it has an `__all__`."""
    paths = (path for path in (ROOT / "sedna_like").rglob("*.py") if "__all__" in path.read_text())
    parts = (path.relative_to(ROOT).with_suffix("").parts for path in paths)
    for name in sorted(".".join(each).removesuffix(".__init__") for each in parts):
        yield import_module(name)


def exports(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in sorted(module.__all__)}


def is_exported(thing: Any) -> bool:
    return any(thing is each for each in _all_exports())


def methods(cls: type) -> dict[str, Any]:
    """Return the public methods that a class adds to its exported bases, or overrides."""
    found = {}
    for owner in _owners(cls):
        for name in vars(owner):
            member = getattr(cls, name, None)
            if (
                callable(member)
                and inspect.isroutine(member)
                and (not name.startswith("_") or name in _PROTOCOLS)
            ):
                found[name] = member
    return found


def attributes(cls: type) -> dict[str, str]:
    """Like `methods`, for fields, properties and attributes. Each comes with its docstring."""
    found: dict[str, str] = {}
    for owner in _owners(cls):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        functions = [node for node in definition.body if isinstance(node, ast.FunctionDef)]
        constructors = [each.body for each in functions if each.name == "__init__"]
        for body in (definition.body, *constructors):
            for name, text in _assigned(body, in_class=body is definition.body):
                found[name] = text or found.get(name, "")
        for name, member in vars(owner).items():
            if isinstance(member, property | cached_property):
                found[name] = inspect.getdoc(member) or found.get(name, "")
    routines = methods(cls)
    return {n: text for n, text in found.items() if not n.startswith("_") and n not in routines}


def parameters(function: Any) -> list[inspect.Parameter]:
    """Return what a caller passes. A constructor that is Python's own has no signature."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return []
    given = (p for p in signature.parameters.values() if p.name != "self" and p.name[0] != "_")
    # Keywords have no order, and a reader looks for the required ones first.
    return sorted(
        given, key=lambda p: (p.kind, p.kind == p.KEYWORD_ONLY and p.default is not p.empty)
    )


def commands(parent: App = app, path: str = "sedna-like") -> Iterator[tuple[str, App]]:
    """Yield each command that can be run. The first has the flags that all of them take."""
    if parent is app:
        yield path, app.meta
    for name in parent:
        if not name.startswith("-"):
            if parent[name].default_command:
                yield f"{path} {name}", parent[name]
            yield from commands(parent[name], f"{path} {name}")


def flags(command: App) -> list[Argument]:
    arguments = command.assemble_argument_collection(parse_docstring=True)
    return sorted((each for each in arguments if each.show), key=lambda each: not each.required)


@cache
def _all_exports() -> list[Any]:
    return [thing for module in public_modules() for thing in exports(module).values()]


def _owners(cls: type) -> list[type]:
    """Return the class and our private bases of it, the most distant first."""
    covered = {each for base in cls.__mro__[1:] if is_exported(base) for each in base.__mro__}
    ours = (each for each in reversed(cls.__mro__) if each.__module__.startswith("sedna_like"))
    return [each for each in ours if each not in covered]


def _assigned(body: list[ast.stmt], *, in_class: bool) -> Iterator[tuple[str, str]]:
    for statement, following in pairwise([*body, None]):
        match following:
            case ast.Expr(ast.Constant(str(text))):
                pass
            case _:
                text = ""
        match statement:
            case ast.AnnAssign(target) | ast.Assign([target]):
                for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                    match each:
                        case ast.Name(name) if in_class:
                            yield name, text
                        case ast.Attribute(ast.Name("self"), name):
                            yield name, text

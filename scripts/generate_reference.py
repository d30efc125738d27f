"""Write docs/reference/ from the docstrings of the exported names and of the commands."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import docstring_parser
from cyclopts import Argument

from scripts import surface

TARGET = surface.ROOT / "docs/reference"
EXAMPLES = TARGET / "examples.py"

_NOTICE = "<!-- Written by `make reference` from the docstrings. Do not edit. -->"
_WIDTH = 100


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield (
        "These names, and [Sedna's import paths](sedna.md), are kept from release to "
        "release. All other modules are private. Times are seconds. The examples share the "
        "estimator `Line` and its `data`, and run in order as [examples.py](examples.py)."
    )
    modules = [module for module in surface.public_modules() if ".compat" not in module.__name__]
    contents = [
        (f"`{module.__name__}`", ", ".join(map(_link, surface.exports(module))))
        for module in modules
    ]
    yield _table(("Module", "Names"), contents)
    shown: list[Any] = []
    for module in modules:
        yield f"## {module.__name__}"
        yield inspect.getdoc(module)
        for name, thing in surface.exports(module).items():
            if not any(thing is each for each in shown):
                shown.append(thing)
                yield f"### {name}"
                if inspect.isclass(thing):
                    yield from _class(name, thing)
                elif inspect.isroutine(thing):
                    yield from _function(name, thing)
                else:
                    yield f"```python\n{name} = {thing!r}\n```"


def commands_page() -> Iterator[str]:
    yield "# The `sedna-like` command"
    yield (
        "Each flag can also be set in the environment: `--round-timeout` as "
        "`SEDNA_LIKE_ROUND_TIMEOUT`. A flag that takes a list takes several values, and can be "
        "repeated. Times are seconds. A command exits with 0 when it is done, 1 when it has "
        "failed, and 2 for bad usage or input."
    )
    (_, shared), *commands = surface.commands()
    summaries = {path: docstring_parser.parse(each.help) for path, each in commands}
    yield _table(
        ("Command", "What it does"),
        [(_link(path), text.short_description) for path, text in summaries.items()],
    )
    yield "Every command takes these:"
    yield _flag_table(surface.flags(shared))
    for path, command in commands:
        yield f"## {path}"
        yield _escaped(summaries[path].description.strip())
        yield _flag_table(surface.flags(command))


PAGES = {"api.md": api_page, "commands.md": commands_page}


def text_of(page: str) -> str:
    return "\n\n".join([_NOTICE, *filter(None, PAGES[page]())]) + "\n"


def _class(name: str, cls: type) -> Iterator[str]:
    if not issubclass(cls, BaseException):
        yield _signature(name, cls)
    yield _prose(cls.__doc__ or "")
    if not issubclass(cls, BaseException):
        yield _example(name)
    if base := next(filter(surface.is_exported, cls.__mro__[1:]), None):
        yield f"It derives from {_link(base.__name__)}."
    explained = {name: text for name, text in surface.attributes(cls).items() if text}
    # In the order of the signature, and then the rest.
    order = [each.name for each in surface.parameters(cls) if each.name in explained]
    if explained:
        rows = [(f"`{each}`", explained[each]) for each in dict.fromkeys([*order, *explained])]
        yield _table(("Attribute", "Meaning"), rows)
    for member, method in surface.methods(cls).items():
        if method.__doc__:
            yield from _function(f"{name}.{member}", method)


def _example(name: str) -> str:
    """Return the cell that names this class, or a link to the class that it names first."""
    for cell in EXAMPLES.read_text().split("\n# %% ")[1:]:
        title, code = cell.split("\n", 1)
        first, *others = title.split(", ")
        if name == first:
            return f"Example:\n\n```python\n{code.strip()}\n```"
        if name in others:
            return f"See the example of {_link(first)}."
    raise LookupError(f"{name} has no example. Add a cell to {EXAMPLES}.")


def _function(name: str, function: Any) -> Iterator[str]:
    yield _signature(name, function)
    yield _prose(function.__doc__ or "")


def _prose(docstring: str) -> str:
    """Turn the sections Args and Raises into lists."""
    text = _escaped(inspect.cleandoc(docstring))
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return (
        text.replace("Args:\n", "")
        .replace("Raises:\n", "Raises:\n\n")
        .replace("\n        ", "\n  ")
    )


def _signature(name: str, function: Any) -> str:
    typed = [
        each if each.annotation is each.empty else each.replace(annotation=_Type(each.annotation))
        for each in surface.parameters(function)
    ]
    text = f"{name}{inspect.Signature(typed)}"
    returned = (
        inspect.get_annotations(function).get("return") if inspect.isroutine(function) else None
    )
    if returned not in (None, Any):
        text += f" -> {_short_type(returned)}"
    # Lines break only before a parameter.
    text = re.sub(r", (?=\**\w+[:=]|\*,)", ",\n", text).replace(" ", "\0")
    lines = textwrap.fill(text, _WIDTH, subsequent_indent="    ", break_long_words=False)
    return "```python\n" + lines.replace("\0", " ") + "\n```"


class _Type:
    """An annotation that a signature shows without its modules."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    def __repr__(self) -> str:
        return _short_type(self._annotation)


def _short_type(annotation: Any) -> str:
    text = annotation.__name__ if inspect.isclass(annotation) else str(annotation)
    text = re.sub(r"numpy\.ndarray\[tuple\[.*?\], numpy\.dtype\[.*?\]\]", "ndarray", text)
    return re.sub(r"\b(\w+\.)+", "", text)


def _flag_table(flags: Sequence[Argument]) -> str:
    rows = []
    for flag in flags:
        default = flag.field_info.default
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
        if flag.required:
            shown = "required"
        elif default is None or default is False or default == ():
            shown = ""
        else:
            shown = f"`{shown}`"
        choices = ", ".join(f"`{each}`" for each in flag.get_choices() or ())
        meaning = f"{flag.parameter.help} One of: {choices}." if choices else flag.parameter.help
        rows.append((f"`{flag.name}`", shown, meaning))
    return _table(("Flag", "Default", "Meaning"), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[" ".join(_escaped(cell).split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])


def _link(name: str) -> str:
    return f"[{name}](#{name.lower().replace(' ', '-')})"


def _escaped(text: str) -> str:
    """Keep the stars of a formula from being read as emphasis, except where they are code."""
    return re.sub(r"`[^`]*`|\*", lambda found: r"\*" if found[0] == "*" else found[0], text)


if __name__ == "__main__":
    for page in PAGES:
        (TARGET / page).write_text(text_of(page))

"""Work with a model's several inputs or outputs, which are arrays in lists, tuples or dicts."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from sedna_like.data.names import listed
from sedna_like.errors import SetupError


def leaves(parts: Any) -> list[Any]:
    """Flatten nested lists, tuples and dicts of arrays into one list of arrays.

    A dict's values are taken in the order of its sorted keys, as in Keras.
    """
    if isinstance(parts, Mapping):
        parts = [parts[key] for key in sorted(parts)]
    if isinstance(parts, list | tuple):
        return [leaf for part in parts for leaf in leaves(part)]
    return [parts]


def mapped(function: Callable[..., Any], parts: Any, *others: Any) -> Any:
    """Map `function` over the arrays in nested lists, tuples or dicts, keeping the structure.

    `others` have the same structure, and their arrays are passed as further arguments.
    """
    if isinstance(parts, Mapping):
        return {
            key: mapped(function, part, *(other[key] for other in others))
            for key, part in parts.items()
        }
    if isinstance(parts, list | tuple):
        results = [mapped(function, *group) for group in zip(parts, *others, strict=True)]
        return results if isinstance(parts, list) else tuple(results)
    return function(parts, *others)


def as_inputs(data: Any, names: Collection[str]) -> dict[str, Any]:
    """Return a dict that maps each of an exported model's input `names` to its array in `data`.

    `data` is a single array, a list or tuple of arrays in input order, or a dict of them by name.
    """
    keys = {signature_name(str(key)): key for key in getattr(data, "keys", tuple)()}
    if all(signature_name(name) in keys for name in names):
        return {name: data[keys[signature_name(name)]] for name in names}
    if len(names) == 1:
        return dict.fromkeys(names, data)
    if isinstance(data, list | tuple) and set(names) == set(numbered("input", len(data))):
        return {name: data[int(name.removeprefix("input_"))] for name in names}
    raise SetupError(f"The model has the inputs {listed(sorted(names))}. Give a dict of them.")


def from_outputs(outputs: Mapping[str, Any]) -> Any:
    """Convert an exported model's dict of `outputs` to what the original model would return.

    A single output becomes one array, and outputs named "output_0", "output_1" and so on become a
    list. Outputs with any other names stay a dict.
    """
    if len(outputs) == 1:
        return next(iter(outputs.values()))
    in_order = numbered("output", len(outputs))
    return [outputs[name] for name in in_order] if outputs.keys() == set(in_order) else outputs


def signature_name(key: str) -> str:
    """Return an input's name as an ASCII identifier, which an exported model's signature needs."""
    name = re.sub(r"\W", "_", key.encode("ascii", "backslashreplace").decode())
    return name if name[:1].isalpha() else f"x{name}"


def numbered(prefix: str, count: int) -> list[str]:
    """Return `count` names such as "input_0", "input_1", for an export's inputs or outputs."""
    return [f"{prefix}_{index}" for index in range(count)]

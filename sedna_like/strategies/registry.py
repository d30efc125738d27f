"""Create a strategy from its name, and describe it so that a resumed job can notice a change."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Set
from enum import Enum
from functools import partial
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

from sedna_like.errors import InputError
from sedna_like.loading import load_object
from sedna_like.strategies.robust import Clipped, Median, TrimmedMean
from sedna_like.strategies.server_optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
from sedna_like.strategies.strategy import FedAvg, FedProx, Strategy

BY_NAME: dict[str, Callable[..., Strategy]] = {
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedadagrad": FedAdagrad,
    "fedprox": FedProx,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}

_DEEPEST = 16
"""The nesting depth at which hashing a strategy's settings stops, since they may form a cycle."""


def create_strategy(name: str, parameters: Mapping[str, Any]) -> Strategy:
    """Create a strategy from a built-in name or from file.py:Name, with these parameters.

    The parameter `clip_norm` works with any strategy, and wraps it in `Clipped`.
    """
    kind = load_object(name) if ":" in name else BY_NAME.get(name.lower())
    if not callable(kind):
        raise InputError(
            f"There is no strategy {name!r}. Choose from: {', '.join(BY_NAME)}; "
            "or give a class of your own as file.py:Name."
        )
    own = {key: value for key, value in parameters.items() if key != "clip_norm"}
    valid = [*inspect.signature(kind).parameters, "clip_norm"]
    try:
        if unknown := sorted(own.keys() - set(valid)):
            raise TypeError(f"it has no parameter {unknown[0]!r}")
        strategy = checked(kind(**own))
    except TypeError as error:
        raise InputError(
            f"Cannot make the strategy {name}: {error}. It takes: {', '.join(valid)}."
        ) from error
    return Clipped(strategy, parameters["clip_norm"]) if "clip_norm" in parameters else strategy


def checked(strategy: object) -> Strategy:
    """Return `strategy`, or raise `InputError` if it is not a `Strategy`."""
    if not isinstance(strategy, Strategy):
        raise InputError(
            f"{strategy!r} is not a strategy. Give a name, or an instance of a class that derives "
            "from sedna_like.strategies.Strategy."
        )
    return strategy


def describe_strategy(strategy: Strategy) -> str:
    """Return a strategy's name with its numeric parameters, such as "FedProx(mu=0.01)".

    Manifests store this text, so it must stay the same in every process and release.
    """
    if isinstance(strategy, Clipped):
        return f"Clipped({describe_strategy(strategy.inner)}, clip_norm={strategy.clip_norm:g})"
    kind: type = type(strategy)
    names = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    values = [(name, getattr(strategy, name, None)) for name in sorted(names)]
    values += [("slots", strategy.slots)] if strategy.slots else []
    listed = (f"{name}={float(value):g}" for name, value in values if isinstance(value, Real))
    return f"{kind.__name__}({', '.join(listed)})"


def setting_digests(strategy: Strategy) -> dict[str, str]:
    """Return a hash of each of a strategy's settings, by name, which is the same in every process.

    Manifests store these in place of the values, since a setting may be a secret.
    """
    return {
        name: xxhash.xxh3_64_hexdigest(ascii(_plain(value, _DEEPEST)).encode())
        for name, value in _settings_of(strategy).items()
    }


def _settings_of(holder: object) -> dict[str, object]:
    """Return an object's settings: its dataclass fields, or else its constructor's arguments.

    Other attributes, such as a counter, may change as the job runs, and are left out. But if an
    argument is not kept under its own name, any attribute could be a setting, and all are returned.
    """
    kind = type(holder)
    if dataclasses.is_dataclass(holder) and "__dataclass_fields__" in vars(kind):
        return {f.name: getattr(holder, f.name) for f in dataclasses.fields(holder) if f.init}
    if kind.__init__ is object.__init__:
        return {}
    names = list(inspect.signature(kind.__init__).parameters)[1:]
    if all(hasattr(holder, name) for name in names):
        return {name: getattr(holder, name) for name in names}
    return dict(getattr(holder, "__dict__", {}))


def _plain(value: object, depth: int) -> object:
    """Convert a setting to built-in values whose `repr` is the same in every process."""
    inner = partial(_plain, depth=depth - 1)
    match value:
        case _ if value is None or depth == 0:
            return None
        case str() | bytes() | Enum() | PurePath() | np.dtype():
            return str(value)
        case Integral() | np.bool_():
            return int(value)
        case Real():
            return int(float(value)) if float(value).is_integer() else float(value)
        case np.ndarray() if value.dtype != object:
            return value.shape, xxhash.xxh3_64_hexdigest(value.tobytes())
        case list() | tuple() | range() | np.ndarray():
            return [inner(item) for item in value]
        case Set():
            return sorted(map(inner, value), key=ascii)
        case Mapping():
            return sorted(map(inner, value.items()), key=ascii)
        case partial():
            return inner([value.func, value.args, value.keywords])
        case _ if callable(value) and hasattr(value, "__name__"):
            return value.__name__
    # Settings that are None are left out, so that a later release can add one.
    given = {name: each for name, each in _settings_of(value).items() if each is not None}
    return type(value).__name__, inner(given)

"""Give a user's function the arguments that its signature takes."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `offered` keywords that `function` names, or all if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return dict(offered)
    return named(function, offered)


def named(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `offered` keywords for which `function` has a parameter of that name."""
    parameters = inspect.signature(function).parameters.values()
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return {name: value for name, value in offered.items() if name in names}


def takes_validation_data(train: Callable[..., Any], keywords: Mapping[str, Any]) -> bool:
    """Return whether `train` has a second parameter for validation data, unlike `epochs=1`."""
    parameters = list(inspect.signature(train).parameters.values())
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters[:2]):
        return True
    return any(
        second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
        and (second.default is None or second.default is second.empty)
        and second.name not in keywords
        for second in parameters[1:2]
    )


def is_unbuilt(estimator: Any) -> bool:
    """Return whether this is a class or a function that makes an estimator, and no instance."""
    return isinstance(estimator, type | partial) or inspect.isroutine(estimator)


def instantiate(estimator: Any, **offered: Any) -> Any:
    """Call a class or a function with the keywords that it names. Return an instance as it is."""
    return estimator(**named(estimator, offered)) if is_unbuilt(estimator) else estimator


def takes_session(estimator: Any) -> bool:
    """Return whether a class or a function has a `sess` parameter, itself or in its `build()`."""
    makers = (estimator, getattr(estimator, "build", None)) if is_unbuilt(estimator) else ()
    return any(callable(maker) and named(maker, {"sess": None}) for maker in makers)

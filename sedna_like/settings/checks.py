"""Check the values of settings, with one message for each fault, and make their paths absolute."""

import math
import re
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

from sedna_like.errors import InputError, printable

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_URL = re.compile(r"\w{2,}:[/\\]|s3:", re.IGNORECASE)


def check_name(name: str, what: str) -> None:
    """Raise unless `name` is safe as a storage key, a file name and a Kubernetes label."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(
            f"'{printable(str(name), 80)}' cannot be the name of a {what}. Use 1 to 63 ASCII "
            "letters, digits, '.', '_' or '-', and start with a letter or a digit."
        )


def check_count(value: object, setting: str, least: int, most: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{setting} is {value!r}. Give a whole number from {least} to {most:,}.")


def check_seconds(value: object, setting: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{setting} is {value!r}. Give a number of seconds above 0.")


def check_above_zero(value: object, setting: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{setting} is {value!r}. Give a finite number above 0.")


def check_delta(value: object, setting: str) -> None:
    if not isinstance(value, Real) or not 1e-12 <= float(value) <= 0.1:
        raise InputError(f"{setting} is {value!r}. Give a number from 1e-12 to 0.1, such as 1e-5.")


def check_budget(settings: object, epsilon: str, delta: str, file: str) -> None:
    """Validate the three settings of a differential privacy budget, which must be set together.

    `epsilon`, `delta` and `file` are the names of those attributes of `settings`. The file holds a
    secret, so it must be local. It is valid to leave all three unset.
    """
    values = {name: getattr(settings, name) for name in (epsilon, delta, file)}
    missing = [name for name, value in values.items() if value in (None, "")]
    if len(missing) == len(values):
        return
    if missing:
        raise InputError(
            f"Differential privacy needs {epsilon}, {delta} and {file} together. "
            f"Give {' and '.join(missing)} too."
        )
    check_above_zero(values[epsilon], epsilon)
    check_delta(values[delta], delta)
    if "://" in str(values[file]):
        raise InputError(f"{file} holds a secret, so it must be a file on this machine.")


def check_threshold(value: float | None) -> None:
    if value is not None and not math.isfinite(value):
        raise InputError(f"threshold is {value!r}. Give a finite number, such as 0.3.")


def check_goal(value: object, setting: str) -> None:
    if not re.fullmatch("(max|min):.+", str(value)):
        raise InputError(
            f"{setting} is {value!r}, so no model can be called the better. "
            "Give a metric and its direction, such as max:accuracy or min:loss."
        )


def with_absolute_paths(settings: Any, kind: Any = None) -> dict[str, Any]:
    """Return the settings as keyword arguments, with each local path made absolute.

    The paths then stay right if the user's code calls `os.chdir`.

    With `kind`, a class of settings, only its fields are returned.
    """
    keywords = {}
    for field in fields(kind or settings):
        value = keywords[field.name] = getattr(settings, field.name)
        is_path = Path in get_args(field.type) and isinstance(value, str | Path)
        if is_path and value and not _URL.match(str(value)):
            slash = "/" if str(value).endswith("/") else ""  # it marks a folder
            keywords[field.name] = f"{Path(value).expanduser().absolute()}{slash}"
    return keywords

"""Describe a site's code and settings for the job's record, without any path or secret."""

import hashlib
import importlib.util
import inspect
import math
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.protocol import Method, takes_validation_data
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import SitePolicy, demands_masking
from sedna_like.storage.job_record import WITHHELD_VALUE, SiteRecord, is_secret_name

_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "torch")
_MOST_HYPERPARAMETERS, _MOST_ITEMS, _LONGEST_TEXT = 64, 32, 64
_ABOUT_NO_ROW = ("epochs", "batch_size", "learning_rate", "proximal_mu", "shuffle")


class Code(NamedTuple):
    """An estimator's name, and the SHA-256 of its file if it has one."""

    name: str = ""
    sha256: str | None = None


def identify(estimator: Any) -> Code:
    """Return the name and the file's hash of an estimator, in any form that a user may give.

    For "file.py:Name" the file is the one named, and otherwise the one that defines the class or
    function. A framework's own class has none, since its file is the same for every model.
    """
    if isinstance(estimator, BackendBase):
        return identify(estimator._recipe)
    if isinstance(estimator, partial):
        return identify(estimator.func)
    if not isinstance(estimator, str | type) and not inspect.isroutine(estimator):
        estimator = type(estimator)
    name = estimator.rpartition(":")[2] if isinstance(estimator, str) else estimator.__name__
    digest = None
    with suppress(OSError, TypeError, ValueError, ImportError):
        if file := _file_of(estimator):
            digest = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return Code(name[:_LONGEST_TEXT], digest)


def _file_of(estimator: Any) -> str | None:
    if isinstance(estimator, str):
        if (source := estimator.rpartition(":")[0]).endswith(".py"):
            return source
        spec = importlib.util.find_spec(source)
        return spec.origin if spec else None
    module = f"{estimator.__module__}."
    is_generic = module.startswith(("sedna_like.backend.", "sedna_like.compat."))
    if is_generic or module.partition(".")[0] in _FRAMEWORKS:
        return None
    return inspect.getfile(inspect.unwrap(estimator))


@cache
def own_versions() -> dict[str, str]:
    """Return the versions of sedna_like, Python and NumPy in this process."""
    versions = {"python": platform.python_version(), "numpy": np.__version__}
    with suppress(metadata.PackageNotFoundError):
        versions = {"sedna_like": metadata.version("sedna-like")} | versions
    return versions


def site_record(
    code: Code,
    settings: WorkerSettings,
    policy: SitePolicy,
    hyperparameters: Mapping[str, Any],
    method: Method,
    *,
    trains: bool,
) -> SiteRecord:
    """Return a site's record. `method` is its `train`, or its `evaluate` if it does not train."""
    declared = list(inspect.signature(method).parameters.values()) if method else []
    takes_any = trains and any(each.kind == each.VAR_KEYWORD for each in declared)
    has_valid = trains and bool(method) and takes_validation_data(method, hyperparameters)
    named = {
        each.name: each
        for each in declared[1 + has_valid :]
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    # The job supplies these two, unless the site has a seed of its own.
    values = {
        name: None if each.default is each.empty else each.default
        for name, each in named.items()
        if name not in ("seed", "round_number")
    }
    for name, value in hyperparameters.items():
        if takes_any or name in named:
            values[name] = value if _may_leave(name, policy) else WITHHELD_VALUE
    names = [name for name in values if name.isidentifier() and len(name) <= _LONGEST_TEXT]
    shown = {n: _shown(n, values[n], named.get(n)) for n in names[:_MOST_HYPERPARAMETERS]}
    loaded = {name: getattr(sys.modules.get(name), "__version__", "") for name in _FRAMEWORKS}
    return SiteRecord(
        trains=trains,
        estimator=code.name,
        sha256=code.sha256,
        versions=own_versions() | {name: str(text) for name, text in loaded.items() if text},
        protections=_protections(settings, policy, trains=trains),
        hyperparameters=shown,
        locked=tuple(sorted(policy.locked(hyperparameters) & shown.keys())),
        takes_any=takes_any,
    )


def shows_own_numbers(policy: SitePolicy) -> bool:
    """Return whether any number that the site has set as a hyperparameter may leave.

    A class weight, for one, is a statistic of the site's rows, and can show a class of one row.
    """
    guards_rows = policy.is_strict or "statistics" in policy.withheld | policy.masked_only
    return "statistics" in policy.settings.disclose or not guards_rows


def _may_leave(name: str, policy: SitePolicy) -> bool:
    return name in _ABOUT_NO_ROW or shows_own_numbers(policy)


def _shown(name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    """Return a hyperparameter's value as JSON holds it, or the placeholder if it must stay.

    No rule tells "adam" from a password, so text leaves only as a choice of a `Literal` annotation.
    """
    if value is not None and is_secret_name(name):
        return WITHHELD_VALUE
    if isinstance(value, str) and parameter and get_origin(parameter.annotation) is Literal:
        is_choice = value in get_args(parameter.annotation) and value.isidentifier()
        return str(value)[:_LONGEST_TEXT] if is_choice else WITHHELD_VALUE
    with suppress(TypeError):
        if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
            numbers = [_number(each) for each in value]
            # Whole numbers may be the ids of rows, as in exclude=[1001, 1002].
            return WITHHELD_VALUE if int in map(type, numbers) else numbers
        if isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
            return {str(_number(key)): _number(each) for key, each in value.items()}
        return _number(value)
    return WITHHELD_VALUE


def _number(value: Any) -> bool | int | float | str | None:
    """Return a number, a truth value or None as JSON holds it. Raise `TypeError` for any other."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if type(value) is float:
        return value if math.isfinite(value) else str(value)
    if value is None or (type(value) in (bool, int) and abs(value) < 2**53):
        return value  # type: ignore[no-any-return]
    raise TypeError


def _protections(settings: WorkerSettings, policy: SitePolicy, *, trains: bool) -> dict[str, Any]:
    """Return the privacy settings that are in force. For a file, it says only that there is one."""
    protections: dict[str, Any] = {
        "tls": bool(settings.tls_dir),
        "min_count": int(policy.floor),
        "withhold": sorted(policy.withheld),
        "disclose": sorted(set(settings.disclose)),
        "lock_params": bool(settings.lock_params),
        "audit_log": bool(settings.audit_log),
    }
    if demands_masking(settings):
        protections["require_secure_aggregation"] = True
        protections |= {"min_peers": int(settings.min_peers), "peers": len(settings.peers)}
    if settings.epsilon and trains:
        names = ("epsilon", "delta", "gradient_clip")
        protections |= {name: float(getattr(settings, name)) for name in names}
    return {name: value for name, value in protections.items() if value}

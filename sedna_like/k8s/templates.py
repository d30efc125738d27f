"""Lay one pod template over another."""

from typing import Any

from sedna_like.errors import InputError
from sedna_like.k8s.objects import Object

_MERGED_BY_NAME = ("containers", "initContainers")
# Not merged, because a volume or a variable has only one source.
_REPLACED_BY_NAME = ("env", "volumes")
_APPENDED = ("envFrom", "imagePullSecrets", "ports", "tolerations", "volumeMounts")
# Their keys are the user's words, so a label called env is not a list of variables.
_MAPS = ("annotations", "labels", "nodeSelector")


def overlay(base: Object, top: Object) -> Object:
    """Merge objects key by key. A list that is not named above replaces the base's."""
    return base | {key: _merged(key, base.get(key), value) for key, value in top.items()}


def _merged(key: str, base: Any, top: Any) -> Any:
    if isinstance(base, dict) and isinstance(top, dict):
        return base | top if key in _MAPS else overlay(base, top)
    if isinstance(base, dict):
        raise InputError(f"In a pod template, {key} must be an object. Check its indentation.")
    if key not in (*_MERGED_BY_NAME, *_REPLACED_BY_NAME, *_APPENDED):
        return top
    items = _objects(key, base or []) + _objects(key, top)
    if key in _APPENDED:
        return items
    named: dict[str, Object] = {}
    for item in items:
        if not isinstance(name := item.get("name"), str):
            raise InputError(f"In a pod template, each of the {key} needs a name.")
        named[name] = overlay(named.get(name, {}), item) if key in _MERGED_BY_NAME else item
    return list(named.values())


def _objects(key: str, value: Any) -> list[Object]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"In a pod template, {key} must be a list of objects. Start each with -.")
    return value

"""Read and merge Kubernetes objects, which this package handles as plain JSON."""

from datetime import datetime
from typing import Any

from sedna_like.errors import InputError

Object = dict[str, Any]
"""The type of a Kubernetes object, or of a part of one, as a dict parsed from JSON."""


def is_owned(child: Object, owner: Object) -> bool:
    references = child["metadata"].get("ownerReferences", [])
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def is_terminating(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def annotation_of(item: Object, key: str) -> str:
    return str(item["metadata"].get("annotations", {}).get(key, ""))


def condition_of(item: Object, kind: str, status: str = "True") -> Object | None:
    conditions = item.get("status", {}).get("conditions", [])
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def has_ended(batch_job: Object) -> bool:
    return bool(condition_of(batch_job, "Complete") or condition_of(batch_job, "Failed"))


def own_containers(pod_spec: Object) -> list[str]:
    """Return the names of a pod's init containers and, last, its main one, without sidecars.

    These are the containers that must succeed for the pod to succeed.
    """
    steps = [each for each in pod_spec.get("initContainers", []) if "restartPolicy" not in each]
    return [each["name"] for each in (*steps, *pod_spec["containers"][:1])]


def timestamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"


_MERGED_BY_NAME = ("containers", "initContainers")
# Not merged, because a volume or a variable has only one source.
_REPLACED_BY_NAME = ("env", "volumes")
_APPENDED = ("envFrom", "imagePullSecrets", "ports", "tolerations", "volumeMounts")
# The user chooses the keys of these maps, so a label called env is not a list of variables.
_MAPS = ("annotations", "labels", "nodeSelector")


def overlay(base: Object, top: Object) -> Object:
    """Return the Kubernetes object `base` with `top` merged over it, key by key.

    Containers, variables and volumes are matched by name, and lists such as ports and tolerations
    are joined. Any other list in `top` replaces the one in `base`.
    """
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

"""Sedna's class registry, in which scripts register filters, aggregations and callbacks by name."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from sedna_like.errors import InputError

__all__ = ["ClassFactory", "ClassType"]

Registered = TypeVar("Registered", bound=Callable[..., Any])


class ClassType:
    """The categories under which `ClassFactory` registers classes, such as aggregation rules."""

    GENERAL = "general"
    HEM = "hard_example_mining"
    FL_AGG = "aggregation"
    MTL = "multi_task_learning"
    UTD = "unseen_task_detect"
    OF = "optical_flow"
    ALGORITHM = "algorithm"
    DATASET = "data_process"
    CALLBACK = "post_process_callback"
    UTP = "unseen_task_processing"
    KM = "knowledge_management"
    STP = "seen_task_processing"


class ClassFactory:
    """Sedna's registry, in which classes and functions are looked up by category and name."""

    _registry: ClassVar[dict[str, dict[str, Any]]] = {}

    @classmethod
    def register(
        cls, type_name: str = ClassType.GENERAL, alias: str | None = None
    ) -> Callable[[Registered], Registered]:
        """Return a decorator that registers a class or function in the category `type_name`."""
        return lambda t_cls: cls.register_cls(t_cls, type_name, alias)

    @classmethod
    def register_cls(
        cls, t_cls: Registered, type_name: str = ClassType.GENERAL, alias: str | None = None
    ) -> Registered:
        """Register a class under `alias` or else its own name, replacing any earlier entry."""
        cls._registry.setdefault(type_name, {})[alias or t_cls.__name__] = t_cls
        return t_cls

    @classmethod
    def is_exists(cls, type_name: str, cls_name: str | None = None) -> bool:
        """Return whether a class named `cls_name` is registered in the category `type_name`.

        If `cls_name` is None, return whether the category has any registered class.
        """
        return type_name in cls._registry and cls_name in (None, *cls._registry[type_name])

    @classmethod
    def get_cls(cls, type_name: str, t_cls_name: str | None = None) -> Any:
        """Return the class registered under this category and name, or raise a `ValueError`."""
        known = cls._registry.get(type_name, {})
        if t_cls_name is None or t_cls_name not in known:
            raise InputError(
                f"No {type_name} is registered as {t_cls_name!r}, only: "
                f"{', '.join(known) or 'nothing'}. Register yours with ClassFactory.register. "
                "docs/reference/sedna.md lists which of Sedna's are offered."
            )
        return known[t_cls_name]

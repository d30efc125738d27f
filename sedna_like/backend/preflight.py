"""What a worker asks of a backend before a job is spent on it."""

from collections.abc import Mapping
from typing import Any

from sedna_like.backend.base import BackendBase
from sedna_like.backend.base import check_save_path as check_save_path


def takes_hyperparameter(backend: BackendBase, name: str) -> bool:
    return backend.methods.train.takes(name)


def unused_hyperparameters(backend: BackendBase, offered: Mapping[str, Any]) -> list[str]:
    return backend.methods.unused(offered)


def layout_framework(backend: BackendBase) -> str:
    return backend.methods.framework

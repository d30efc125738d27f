"""The libraries of this package are an optional install."""

from collections.abc import Iterator
from contextlib import contextmanager

from sedna_like.errors import InputError


@contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This command needs {error.name}, from the extra k8s. "
            'In a clone, run: pip install ".[k8s]"'
        ) from error

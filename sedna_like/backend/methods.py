"""Find who answers a call: the user's estimator, or the backend in its place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sedna_like.backend.estimator import Estimator
from sedna_like.errors import InputError

Method = Callable[..., Any]


@dataclass(frozen=True)
class Methods:
    estimator: Any
    defaults: Any

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The endings of the files that the backend can save in the estimator's place."""
        return tuple(getattr(self.defaults, "suffixes", ()))

    @property
    def file_name(self) -> str:
        """What the model is saved as, unless it is given a name."""
        plain = "" if self.own("save") else ".safetensors"
        return f"model{(*self.suffixes, plain)[0]}"

    def own(self, *names: str) -> Method | None:
        """Return the first that the user wrote, as opposed to inherited from this package."""
        for name in names:
            method: Method | None = getattr(self.estimator, name, None)
            home = getattr(method, "__module__", None) or ""
            if callable(method) and not home.startswith(f"{__package__}."):
                return method
        return None

    def find(self, *names: str) -> Method | None:
        if own := self.own(*names):
            return own
        for owner in (self.defaults, self.estimator):
            for name in names:
                method: Method | None = getattr(owner, name, None)
                # Those of Estimator only say that they are missing.
                if callable(method) and getattr(method, "__module__", "") != Estimator.__module__:
                    return method
        return None

    def require(self, *names: str) -> Method:
        if method := self.find(*names):
            return method
        raise InputError(f"{type(self.estimator).__name__} has no {names[0]}(). Define it.")

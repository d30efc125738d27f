"""The table of backends. Reading it imports no framework."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from sedna_like.backend.protocol import has_own
from sedna_like.backend.signatures import is_unbuilt, takes_session


class BackendEntry(NamedTuple):
    """What must be known of a backend before it is imported."""

    location: str
    """Its class, as module:Name. That has the last word on an estimator, in `supports`."""
    framework: str | None
    """The module whose import makes it worth asking. None if it always is, and empty if never."""
    suffixes: tuple[str, ...]
    """The endings of the model files that it reads or writes."""
    recognises: Callable[[Any], bool] = lambda _: False
    """Tells an estimator that is meant for it even before the framework is imported."""

    def may_support(self, estimator: Any) -> bool:
        return self.framework is None or self.framework in sys.modules or self.recognises(estimator)


def is_torch_module(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def needs_torch_backend(estimator: Any) -> bool:
    """Tell a `TorchEstimator`, and a module or its holder that cannot do without that backend."""
    ours = sys.modules.get(f"{__package__}.torch.estimator")
    kind = estimator if isinstance(estimator, type) else type(estimator)
    if ours and issubclass(kind, ours.TorchEstimator):
        return True
    if is_unbuilt(estimator) or "torch" not in sys.modules or has_own(estimator, "get_weights"):
        return False
    if is_torch_module(estimator):
        return not has_own(estimator, "predict")
    only_predicts = has_own(estimator, "load") and not has_own(estimator, "train")
    # Statically, since a property might build another framework's model before its seed is set.
    return not only_predicts and is_torch_module(inspect.getattr_static(estimator, "model", None))


# The first that supports an estimator gets it.
BACKENDS = {
    "torch": BackendEntry(
        "sedna_like.backend:TorchBackend", "", (".pt", ".pth"), needs_torch_backend
    ),
    "tensorflow": BackendEntry(
        "sedna_like.backend:TFBackend", "tensorflow", (".ckpt", ".pb"), takes_session
    ),
    "keras": BackendEntry("sedna_like.backend:KerasBackend", "tensorflow", (".keras", ".h5")),
    "numpy": BackendEntry("sedna_like.backend:BackendBase", None, (".safetensors",)),
}

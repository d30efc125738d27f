"""Local tensors: those that stay at their site, and that the job's layout leaves out."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from sedna_like.errors import SetupError
from sedna_like.weights.layout import LOCAL, Array, check_roles, is_finite, tensor_label

_Item = TypeVar("_Item")


class LocalTensors:
    """Splits a model's tensors into the shared and the local ones, and joins them again.

    The local ones are named arrays, which a worker keeps as part of its carried state.
    """

    def __init__(
        self, roles: Sequence[str] | None, tensor_names: Sequence[str] | None = None
    ) -> None:
        self._tensor_names = dict(enumerate(tensor_names or ()))
        self._roles = roles or ()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.names = {at: f"local tensor {at}" for at, r in enumerate(self._roles) if r == LOCAL}

    def shared(self, tensors: Sequence[_Item]) -> list[_Item]:
        if self.names:
            check_roles(self._roles, len(tensors))
            if len(self.names) == len(tensors):
                raise SetupError("Every tensor is local, so there is nothing to share. Name fewer.")
        return [tensor for position, tensor in enumerate(tensors) if position not in self.names]

    def local(self, weights: Sequence[Array]) -> dict[str, Array]:
        """Return copies of a model's local tensors, by name, and record their shapes."""
        local = {name: weights[position].copy() for position, name in self.names.items()}
        self._shapes = {name: tensor.shape for name, tensor in local.items()}
        # The aggregator never sees them, so it cannot reject them.
        for position in self.names:
            if not is_finite(weights[position]):
                raise SetupError(
                    f"The {self._label(position)} is not finite. Lower the learning rate."
                )
        return local

    def joined(self, shared: Sequence[Array], state: Mapping[str, Array]) -> list[Array]:
        """Return all the model's tensors: the `shared` ones, and copies of the local in `state`."""
        weights = list(shared)
        for position, name in self.names.items():
            if name not in state or state[name].shape != self._shapes[name]:
                raise SetupError(
                    f"The site's stored state has no {self._label(position)} of the shape "
                    f"{self._shapes[name]}. Run the estimator as it was. Or, to start its local "
                    "tensors anew, delete this worker's file from --state-dir and give "
                    "--start-afresh state."
                )
            weights.insert(position, state[name].copy())
        return weights

    def without(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """Return a site's carried state without the local tensors, as `set_state` takes it."""
        local = set(self.names.values())
        return {name: array for name, array in state.items() if name not in local}

    def _label(self, position: int) -> str:
        return f"local {tensor_label(position, self._tensor_names.get(position, ''))}"

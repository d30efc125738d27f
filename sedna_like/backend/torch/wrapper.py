"""`TorchWrapper`, which gets, sets, saves and loads a PyTorch model's weights for an estimator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.data import DataLoader, Dataset

from sedna_like.backend.estimator import PREDICTION_BATCH_SIZE, check_batch_size
from sedna_like.backend.protocol import EstimatorMethods, ModelWrapper
from sedna_like.backend.tensors import Form, LiveTensor, Tensor
from sedna_like.backend.torch import files
from sedna_like.backend.torch.batches import (
    Collate,
    Feeder,
    count_rows,
    joined,
    map_tensors,
)
from sedna_like.backend.torch.carried import (
    OutsideTensors,
    flattened,
    members_of,
    nested,
    stateful_attributes,
)
from sedna_like.backend.torch.epochs import Batch, Batches, without_labels
from sedna_like.backend.torch.weights import (
    Weight,
    copies_in,
    frozen_parts,
    is_weight,
    plain_key,
    weights_of,
)
from sedna_like.data import DataSource
from sedna_like.errors import SetupError
from sedna_like.weights.layout import LOCAL, PYTORCH, Array, Role

_OUTSIDE = "tensors outside the model"


class TorchWrapper(ModelWrapper):
    """Default estimator methods for an `nn.Module`: predict, and get, set, save and load weights.

    The wrapper also gets and sets the optimiser's state, and reports each weight tensor's role.

    The weights are the dense tensors of the `state_dict`, in its order. Tied ones are listed once.

    Args:
        carried: The names of further attributes of the estimator whose `state_dict` is kept between
            rounds. The optimisers, schedulers and parameters that it has when it is wrapped are
            always kept.
        holds_statistics: Whether training leaves the buffers of frozen layers, such as BatchNorm's
            running statistics, unchanged.
        collate: The user's function that turns a list of rows into a batch, if there is one.
    """

    suffixes: tuple[str, ...] = (".safetensors", ".pt", ".pth")
    framework = PYTORCH

    def __init__(
        self,
        estimator: Any,
        carried: Sequence[str] = (),
        *,
        holds_statistics: bool = False,
        collate: Collate | None = None,
    ) -> None:
        self._estimator, self.collate = estimator, collate
        # Without the wrapper of `torch.compile`, which would rename every key.
        self.module = getattr(estimator.model, "_orig_mod", estimator.model)
        self.outside = OutsideTensors(estimator, self.module)
        self._carried = {*carried, *stateful_attributes(estimator)}
        self._holds_statistics = holds_statistics
        # By key, since moving a module to a device replaces its buffers.
        copies, state = copies_in(self.module), self.module.state_dict(keep_vars=True)
        self._look_alikes = {key for key, tensor in state.items() if id(tensor) in copies}
        # peft keeps the original of each layer that it trains as a whole, and never changes it.
        self._copies = {key for key in self._look_alikes if ".original_module." not in key}
        self._infinite = {key for key, tensor in state.items() if _is_infinite_buffer(tensor)}

    def predict(self, data: Any, *, batch_size: int = PREDICTION_BATCH_SIZE) -> Any:
        check_batch_size(batch_size)
        collate = self.collate
        if isinstance(data, DataSource | tuple | list):
            data = DataSource(data.x if isinstance(data, DataSource) else data)
        if collate and not isinstance(data, Dataset | DataLoader):
            collate = without_labels(collate)
        batches = Batches(data, batch_size, collate)
        outputs = self.predict_batches(batches.epoch())
        outputs = outputs or self.predict_batches([Batch(batches.source.take([]), 0)])
        whole = joined(*map(list, zip(*outputs, strict=True)))
        return map_tensors(lambda part: part.numpy() if torch.is_tensor(part) else part, whole)

    def keep_frozen(self, names: set[str]) -> None:
        self._copies = {key for key in self._look_alikes if plain_key(key) not in names}

    def shows_training(self) -> bool:
        return any(parameter.grad is not None for parameter in self.module.parameters())

    def predict_batches(self, batches: Iterable[Batch]) -> list[tuple[Any, int]]:
        """Return the module's output in evaluation mode, and the number of rows, for each batch."""
        model, outputs = self._estimator.model, []
        feeder, training = Feeder(model), [layer for layer in model.modules() if layer.training]
        model.eval()
        try:
            with torch.no_grad():
                for content, rows in batches:
                    inputs, target, _ = feeder.unpack(content)
                    outputs.append((feeder.call(inputs), rows or count_rows(inputs, target)))
        finally:
            for layer in training:
                layer.training = True
        return outputs

    def get_weights(self) -> list[Array]:
        return [weight.read() for weight in weights_of(self.module)]

    def live_weights(self) -> list[LiveTensor]:
        return [weight.live() for weight in weights_of(self.module)]

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        for weight, array in zip(weights_of(self.module), weights, strict=True):
            if isinstance(array, LiveTensor):
                continue
            weight.write(array)
            layer, _, name = weight.keys[0].rpartition(".")
            if name == "_extra_state":  # The layer may have given only a copy.
                self.module.get_submodule(layer).set_extra_state(weight.tensor)

    def weight_roles(self) -> list[str]:
        layers = self._frozen_layers() if self._holds_statistics else []
        frozen = {id(buffer) for layer in layers for buffer in layer.buffers(recurse=False)}
        return [self._role_of(weight, frozen) for weight in weights_of(self.module)]

    def forms(self) -> list[Form]:
        """Return each weight tensor's shape, dtype and name, without reading its values."""
        return [weight.form() for weight in weights_of(self.module)]

    def weight_names(self) -> list[str]:
        return [weight.name for weight in weights_of(self.module)]

    def selectors(self) -> list[set[str]]:
        layers = dict(self.module.named_modules(remove_duplicate=False))

        def names_of(key: str) -> Iterator[str]:
            while key:
                yield from (key, plain_key(key))
                # With its base classes, so that "BatchNorm" stands for all of its kinds.
                kinds = type(layers[key]).__mro__[:-2] if key in layers else ()
                yield from (kind.__name__.lstrip("_") for kind in kinds)
                key = key.rpartition(".")[0]

        weights = weights_of(self.module)
        return [{name for key in weight.keys for name in names_of(key)} for weight in weights]

    def hold_frozen_statistics(self) -> None:
        """Put PyTorch's layers that keep statistics into evaluation mode, where they are frozen.

        A layer of the user's own stays in training mode, since that may be how it learns.
        """
        for layer in self._frozen_layers():
            if isinstance(layer, _NormBase) or type(layer).__module__.startswith("torch."):
                layer.training = False

    @contextmanager
    def keeping_constants(self, roles: Sequence[str]) -> Iterator[None]:
        """Raise `SetupError` if a `with` block changes what a job would not pass on.

        That is a weight that is frozen by `roles`, or an entry of the `state_dict` that is no
        weight, such as a sparse buffer.
        """
        before = self._constants(roles)
        yield
        for key, digest in self._constants(roles).items():
            if digest != before.get(key):
                raise SetupError(
                    f"Training has changed {plain_key(key)!r}, which a job takes for a constant, "
                    f"so the change would be lost. {self._remedy_for(key)} Then start a new job."
                )

    def local_ids(self) -> set[int]:
        """Return the ids of the tensors that stay at the site."""
        if any(map(torch.nn.parameter.is_lazy, self.module.parameters())):
            return set()
        roles = EstimatorMethods(self._estimator, self).roles() or ()
        pairs = zip(weights_of(self.module), roles, strict=False)
        return {id(weight.tensor) for weight, role in pairs if role == LOCAL}

    def get_state(self) -> dict[str, Array]:
        state = {name: part.state_dict() for name, part in self._carried_parts().items()}
        return flattened(state) if state else {}

    def set_state(self, state: Mapping[str, Array]) -> None:
        stored = nested(state) if state else {}
        for name, part in self._carried_parts().items():
            if name in stored:
                part.load_state_dict(stored[name])

    def save(self, path: str) -> None:
        weights_of(self.module)  # It refuses a lazy layer that has not run.
        files.save(self.module, path)

    def load(self, path: str) -> None:
        files.load(self.module, path)

    def load_weights(self, path: str) -> None:
        """Load the module's weights from a file.

        A site-local tensor keeps its value if the file lacks it or has it in another shape.
        """
        files.load(self.module, path, self.local_ids())

    def _carried_parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        for name in sorted(self._carried):
            parts |= members_of(name, getattr(self._estimator, name))
        return parts | ({_OUTSIDE: self.outside} if self.outside.state_dict() else {})

    def _frozen_layers(self) -> list[Any]:
        """Return the layers of the module's frozen parts that have buffers, as BatchNorm does."""
        state = self.module.state_dict(keep_vars=True) if self._copies else {}
        copies = {id(tensor) for key, tensor in state.items() if key in self._copies}
        return [
            layer
            for part in frozen_parts(self.module)
            for layer in part.modules()
            if any(id(buffer) not in copies for buffer in layer.buffers(recurse=False))
        ]

    def _role_of(self, weight: Weight, frozen_buffers: set[int]) -> str:
        tensor, key = weight.tensor, weight.keys[0]
        if key in self._infinite:
            return Role.FROZEN
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
            return Role.TRAINABLE
        is_frozen = isinstance(tensor, torch.nn.Parameter) or id(tensor) in frozen_buffers
        if is_frozen and key not in self._copies:
            return Role.FROZEN
        is_float = tensor.is_floating_point() or tensor.is_complex()
        return Role.STATISTIC if is_float else Role.INTEGER

    def _constants(self, roles: Sequence[str]) -> dict[str, object]:
        """Return a hash of each frozen weight, and of each other entry that a job cannot share."""
        weights = weights_of(self.module)
        # The roles may belong to a get_weights() of the user's own, with other tensors.
        pairs = zip(weights, roles, strict=True) if len(weights) == len(roles) else ()
        constants = {weight.keys[0]: weight.tensor for weight, role in pairs if role == Role.FROZEN}
        state = self.module.state_dict()
        constants |= {key: value for key, value in state.items() if not is_weight(value)}
        return {key: repr(map_tensors(digest_of, value)) for key, value in constants.items()}

    def _remedy_for(self, key: str) -> str:
        if key in self._infinite:
            return "Give it a finite first value, as by calling the model once where it is built."
        if not is_weight(self.module.state_dict()[key]):
            return "Keep it in a dense buffer."
        return (
            "Leave requires_grad on for that layer where the model is built. A train() of your own "
            "may turn it off and on. If it is a moving average, put 'ema' into its name, as in "
            "'ema_head'."
        )


def _is_infinite_buffer(tensor: Any) -> bool:
    """Return whether this is a buffer with infinity or NaN, as a causal mask is.

    It cannot be averaged, so it must be a constant. Parameters with such values are damaged.
    """
    is_buffer = is_weight(tensor) and not isinstance(tensor, torch.nn.Parameter)
    if not is_buffer or torch.nn.parameter.is_lazy(tensor) or tensor.element_size() == 1:
        return False
    return not tensor.isfinite().all()


def digest_of(part: Any) -> object:
    """Return a hash of a tensor of any layout, or `part` itself if it is no tensor."""
    if not torch.is_tensor(part):
        return part
    if part.is_quantized:
        part = part.dequantize()
    if part.layout != torch.strided:
        entries = part.detach().to_sparse_coo().coalesce()
        return digest_of(entries.indices()), digest_of(entries.values())
    flat = part.detach().cpu().resolve_conj().contiguous().reshape(-1)
    return xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy())

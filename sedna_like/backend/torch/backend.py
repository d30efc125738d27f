"""The backend for PyTorch."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from sedna_like.backend.base import BackendBase
from sedna_like.backend.protocol import has_own, instantiate, is_unbuilt, named
from sedna_like.backend.selection import is_torch_module, needs_torch_backend
from sedna_like.backend.torch.estimator import TorchEstimator
from sedna_like.data import Schema
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import PrivateTraining

logger = logging.getLogger(__name__)


class TorchBackend(BackendBase):
    """The backend for a `TorchEstimator`, or for an estimator with an `nn.Module` as `model`.

    An estimator that is no `TorchEstimator` must have its own `train`, which the backend runs with
    the random generators seeded. The backend gets, sets, saves and loads the module's weights.
    Between rounds, it keeps the state of any optimisers and schedulers that are attributes of the
    estimator. If the estimator's constructor has a `device` parameter, it receives the device.
    """

    framework = "pytorch"

    _roles: list[str] | None = None
    """The roles that the tensors had when the model was new, which a job keeps to throughout."""

    _unstored: Any = None
    """The `UnstoredState` that the estimator had before a job first trained it."""

    @classmethod
    def supports(cls, estimator: Any) -> bool:
        """Return whether the PyTorch backend can run `estimator`.

        It accepts a `TorchEstimator`, an `nn.Module`, or an object that has one as `model` and no
        `get_weights` of its own.
        """
        return needs_torch_backend(estimator)

    @cached_property
    def device(self) -> str:
        """The device to use: "cuda" or "mps" where one is available and wanted, or else "cpu"."""
        if find_spec("torch") is None:
            raise SetupError("PyTorch is not installed. Run: pip install 'sedna-like[torch]'")
        from sedna_like.backend.torch.devices import configure

        return configure(self.settings)

    def construct(self, recipe: Any, schema: Schema, seed: int) -> Any:
        self._roles = self._unstored = None
        with self._seeded(seed):
            made = instantiate(recipe, schema=schema, device=self.device)
            estimator = super().construct(made, schema, seed)
            if is_torch_module(estimator) and needs_torch_backend(estimator):
                estimator = TorchEstimator._around(estimator)
            if isinstance(estimator, TorchEstimator):
                self._place(estimator)
            elif self.settings.use_cuda and not (
                is_unbuilt(recipe) and named(recipe, {"device": 0})
            ):
                logger.warning("use_cuda has no effect. Give the constructor a `device` parameter.")
        return estimator

    def defaults_for(self, estimator: Any) -> Any:
        if isinstance(estimator, TorchEstimator):
            return super().defaults_for(estimator)
        if has_own(estimator, "get_weights") or not is_torch_module(
            getattr(estimator, "model", None)
        ):
            return None
        from sedna_like.backend.torch.wrapper import TorchWrapper

        return TorchWrapper(estimator)

    def train(self, train_data: Any, valid_data: Any = None, **hyperparameters: Any) -> Any:
        seed = hyperparameters.get("seed") if self.methods.train.is_own else None
        round_number, estimator = hyperparameters.get("round_number"), self.estimator
        is_round = round_number is not None and isinstance(estimator, TorchEstimator)
        with (
            self._seeded(seed),
            self._keeping_constants(train_data, hyperparameters),
            estimator._in_round(round_number) if is_round else nullcontext(),
        ):
            return super().train(train_data, valid_data, **hyperparameters)

    def evaluate(self, data: Any, **options: Any) -> Any:
        with self._seeded(0 if self.methods.evaluate.is_own else None):
            return super().evaluate(data, **options)

    def _private_training(self, data: Any) -> PrivateTraining:
        # On a GPU, a row that fails a kernel's check breaks every later call of the process. The
        # failed round would show that row, so a GPU is used only by a site that asks for it.
        is_on_unasked_gpu = self.device != "cpu" and not self.settings.use_cuda
        if is_on_unasked_gpu and isinstance(self.estimator, TorchEstimator):
            logger.info("With epsilon, PyTorch runs on the CPU unless use_cuda is set.")
            self.device = "cpu"
            self._place(self.estimator)
        return super()._private_training(data)

    def _place(self, estimator: TorchEstimator) -> None:
        """Move an estimator's module, and its parameters outside that, to the device."""
        from sedna_like.backend.torch.devices import device_for

        self.device = device_for(estimator.model, self.device)
        estimator.model.to(self.device)
        estimator._wrapper.outside.holder.to(self.device)

    @contextmanager
    def _keeping_constants(self, data: Any, hyperparameters: Mapping[str, Any]) -> Iterator[None]:
        """Refuse a job's round that changes frozen tensors, or state outside the `state_dict`.

        Outside a job, nothing is lost between calls, so training may change anything.
        """
        from sedna_like.backend.torch.unstored import UnstoredState

        keeping = getattr(self.methods.wrapper, "keeping_constants", None)
        if not keeping or "round_number" not in hyperparameters:
            yield
            return
        self._prepare_for(data)
        if self.fine_tune:
            self.finetune()
        self._roles = self._roles or self.weight_roles()
        has_our_loop = not self.methods.train.is_own
        self._unstored = self._unstored or UnstoredState(self, has_our_loop=has_our_loop)
        # Frozen tensors that are not uploaded are checked by the worker, against the job's digests.
        with keeping(self._roles if self._roles and self.methods.upload_frozen else ()):
            yield
        self._unstored.check(data)

    def _seeded(self, seed: int | None) -> Any:
        device = self.device
        from sedna_like.backend.torch.devices import seeded

        return seeded(seed, device)

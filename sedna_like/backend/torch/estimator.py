"""`TorchEstimator`, which trains a PyTorch module given the user's `build()` and `loss()`."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sedna_like.backend.estimator import Hyperparameters, ReadyMadeEstimator
from sedna_like.backend.selection import is_torch_module
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import PrivateTraining
from sedna_like.weights.layout import Array

if TYPE_CHECKING:
    from sedna_like.backend.torch.training import Training
    from sedna_like.backend.torch.wrapper import TorchWrapper


class TorchEstimator(ReadyMadeEstimator):
    """Trains the `nn.Module` that `build()` returns, to lower `loss(output, target)`.

    Each round starts from a fresh optimiser and from seeds derived from the round's seed, so its
    result depends only on the starting weights, the data and the seed.
    """

    def loss(self, output: Any, target: Any) -> Any:
        """Compute a batch's loss from the model's `output` and the `target`. Override this.

        Return either the mean loss or one loss per row. Sample weights and class weights work only
        with one loss per row.
        """
        raise SetupError(f"{type(self).__name__} has no loss(output, target). Define it.")

    def build_optimizer(self, parameters: Iterable[Any]) -> Any:
        """Return an optimiser for the parameters that are not frozen. By default, Adam."""
        import torch

        return torch.optim.Adam(parameters)

    def metrics(self, output: Any, target: Any) -> Mapping[str, float]:
        """Compute metrics by name from the model's `output` and the `target`, both on the CPU.

        Use the functions of `sedna_like.metrics`. The default is `accuracy`, if each row has a
        class number and a score for each class. Add the parameter `sample_weight` to get the rows'
        weights.
        """
        from sedna_like.backend.torch.training import default_metrics

        return default_metrics(output, target)

    @cached_property
    def model(self) -> Any:
        """The PyTorch `nn.Module` that `build()` returns, built on first use."""
        model = self.build()
        if not is_torch_module(model):
            raise SetupError(
                f"{type(self).__name__}.build() returned {model!r}. Return a torch.nn.Module."
            )
        return model

    def get_state(self) -> dict[str, Array]:
        """Return the optimiser's state if `keep_optimizer` is set, or else an empty dict."""
        return self._wrapper.get_state()

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Restore the optimiser's state from what `get_state` returned."""
        self._wrapper.set_state(state)

    def _build_for(self, data: Any, seed: int = 0) -> None:
        self._training.build_for(data, seed)

    def _train(self, data: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
        return self._training.train(data, hyperparameters)

    def _evaluate(self, data: Any, batch_size: int) -> dict[str, Any]:
        return self._training.evaluate(data, batch_size)

    def _private_training(self, data: Any) -> PrivateTraining:
        from sedna_like.backend.torch.private import PrivateTorchTraining

        return PrivateTorchTraining(self, data)

    @cached_property
    def _kept_optimizer(self) -> Any:
        return self._training.new_optimizer()

    @cached_property
    def _wrapper(self) -> "TorchWrapper":
        from sedna_like.backend.torch.wrapper import TorchWrapper

        # A loop of the user's own would go on updating a frozen layer's statistics.
        has_our_loop = type(self).train is TorchEstimator.train
        kept = ["_kept_optimizer"] if self.keep_optimizer else []
        return TorchWrapper(self, kept, holds_statistics=has_our_loop)

    @cached_property
    def _training(self) -> "Training":
        from sedna_like.backend.torch.training import Training

        return Training(self)

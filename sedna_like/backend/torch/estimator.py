"""`TorchEstimator`, which trains a PyTorch module given the user's `build()` and `loss()`."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sedna_like.backend.estimator import Hyperparameters, ReadyMadeEstimator
from sedna_like.backend.protocol import has_own
from sedna_like.backend.selection import is_torch_module
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import PrivateTraining
from sedna_like.weights.layout import Array

if TYPE_CHECKING:
    from sedna_like.backend.torch.optimization import Schedule
    from sedna_like.backend.torch.training import Training
    from sedna_like.backend.torch.wrapper import TorchWrapper


class TorchEstimator(ReadyMadeEstimator):
    """Trains the `nn.Module` that `build()` returns, to lower `loss(output, target)`.

    Each round starts from a fresh optimiser and from seeds derived from the round's seed, so its
    result depends only on the starting weights, the data, the seed and the place in any schedule.
    """

    scheduler_interval: str | None = None
    """When the scheduler is stepped: after each "step" of the optimiser, or after each "epoch". By
    default as in PyTorch's manual: "step" for `OneCycleLR` and `CyclicLR`, or else "epoch"."""

    def loss(self, output: Any, target: Any) -> Any:
        """Compute a batch's loss from the model's `output` and the `target`. Override this.

        Return either the mean loss or one loss per row. Sample weights and class weights work only
        with one loss per row.
        """
        raise self._no_loss_error()

    def build_optimizer(self, parameters: Iterable[Any]) -> Any:
        """Return an optimiser for the parameters that are not frozen. By default, Adam."""
        import torch

        return torch.optim.Adam(parameters)

    def build_scheduler(self, optimizer: Any) -> Any:
        """Return a learning-rate scheduler for `optimizer`. By default, there is none.

        One schedule runs through all rounds of a job, and survives a restart. It is stepped as
        `scheduler_interval` says, and `ReduceLROnPlateau` gets each epoch's training loss.
        """
        return None

    def collate(self, rows: list[Any]) -> Any:
        """Turn a list of rows into a batch, as a `DataLoader`'s `collate_fn` does.

        A row is an item of a `Dataset` or a list, or else the tuple of each array's row. Return
        `(x, y)`, `(x, y, sample_weight)` or a dict. By default, the rows are stacked. `predict`
        calls it too, with a stand-in for each label.
        """
        import torch

        return torch.utils.data.default_collate(rows)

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
        """Return what the site carries from round to round, beside the model's weights.

        That is the place in the schedule, any parameters outside the model, and the optimiser's
        state if `keep_optimizer` is set.
        """
        return self._wrapper.get_state()

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Restore the site's carried state from what `get_state` returned."""
        self._wrapper.set_state(state)

    def _build_for(self, data: Any, seed: int = 0) -> None:
        self._training.build_for(data, seed)

    def _in_round(self, round_number: int) -> AbstractContextManager[None]:
        """Return the context in which a job calls `train`, even a subclass's own."""
        return nullcontext()

    def _train(self, data: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
        self._check_loss()
        return self._training.train(data, hyperparameters)

    def _evaluate(self, data: Any, batch_size: int) -> dict[str, Any]:
        self._check_loss()
        return self._training.evaluate(data, batch_size)

    def _private_training(self, data: Any) -> PrivateTraining:
        from sedna_like.backend.torch.private import PrivateTorchTraining

        self._check_loss()
        self._training.check_private()
        return PrivateTorchTraining(self, data)

    def _check_loss(self) -> None:
        if getattr(self.loss, "__func__", None) is TorchEstimator.loss:
            raise self._no_loss_error()

    def _no_loss_error(self) -> SetupError:
        if not hasattr(self, "_given"):
            return SetupError(f"{type(self).__name__} has no loss(output, target). Define it.")
        name = type(self._given).__name__
        remedy = f"`def build(self): return {name}(...)` and `def loss(self, output, target)`"
        if hasattr(self._given, "training_step"):  # It is a LightningModule.
            remedy += (
                " as in training_step. Move configure_optimizers into `def build_optimizer(self, "
                "parameters)` and `def build_scheduler(self, optimizer)`"
            )
        return SetupError(
            f"{name} is a module, of which a job calls only forward(). Give the job a subclass of "
            f"TorchEstimator, with {remedy}."
        )

    @cached_property
    def _schedule(self) -> "Schedule":
        from sedna_like.backend.torch.optimization import Schedule

        return Schedule()

    @cached_property
    def _kept_optimizer(self) -> Any:
        return self._training.new_optimizer()

    @cached_property
    def _wrapper(self) -> "TorchWrapper":
        from sedna_like.backend.torch.wrapper import TorchWrapper

        return self._wrapped_in(TorchWrapper)

    def _wrapped_in(self, kind: "type[TorchWrapper]") -> "TorchWrapper":
        # A loop of the user's own would go on updating a frozen layer's statistics.
        has_our_loop = type(self).train is TorchEstimator.train
        kept = ["_kept_optimizer"] if self.keep_optimizer else []
        kept += ["_schedule"] if has_own(self, "build_scheduler") else []
        collate = self.collate if has_own(self, "collate") else None
        return kind(self, kept, holds_statistics=has_our_loop, collate=collate)

    @cached_property
    def _training(self) -> "Training":
        from sedna_like.backend.torch.training import Training

        return Training(self)

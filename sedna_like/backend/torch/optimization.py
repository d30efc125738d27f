"""Step a PyTorch optimiser and its learning-rate scheduler through one round of training."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch.optim import lr_scheduler

from sedna_like.errors import SetupError


class Schedule:
    """The place that a job has reached in its learning-rate schedule, carried between rounds."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return deepcopy(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = deepcopy(state)


class Optimization:
    """Takes one round's steps. Calling it steps the optimiser on the gradients, and clears them.

    The scheduler is built anew for each round, and continues from the estimator's `Schedule`. Call
    `close` at the end of the round.

    Args:
        learning_rate: The rate that replaces the optimiser's highest, if any.
        pulled: The parameters that FedProx pulls back to their present values, by `proximal_mu`.
    """

    def __init__(
        self,
        estimator: Any,
        optimizer: Any,
        learning_rate: float | None,
        proximal_mu: float,
        pulled: Iterable[Any],
    ) -> None:
        self.optimizer, self._schedule = optimizer, estimator._schedule
        self._proximal_mu = proximal_mu
        self._anchors = [(weight, weight.detach().clone()) for weight in pulled]
        groups = optimizer.param_groups
        stepped = (weight for group in groups for weight in group["params"])
        self._weights = [*{id(w): w for w in (*estimator.model.parameters(), *stepped)}.values()]
        self._wants_closure = _wants_closure(optimizer)
        self._own_options, self._has_stepped = _options_of(optimizer), False
        self._factor = 1.0
        self.scheduler: Any = None
        self.interval = ""
        """When the scheduler is stepped: "step", "epoch", or "" if there is none."""
        highest = max(float(group["lr"]) for group in groups)
        self._rate = highest if learning_rate is None else learning_rate
        if learning_rate is not None:
            # In proportion, so that a base that learns more slowly than its head goes on doing so.
            for group in groups:
                group["lr"] = learning_rate * (group["lr"] / highest if highest else 1)
        self._clear()

    def start_schedule(self, scheduler: Any, interval: str | None) -> None:
        """Step `scheduler` from now on, from where the last round has left it."""
        if not (hasattr(scheduler, "step") and hasattr(scheduler, "state_dict")):
            raise SetupError(
                f"build_scheduler() returned a {type(scheduler).__name__}. Return one scheduler. "
                "SequentialLR and ChainedScheduler combine several."
            )
        if interval not in (None, "step", "epoch"):
            raise SetupError(f"scheduler_interval is {interval!r}. Give 'step' or 'epoch'.")
        self.scheduler = scheduler
        self.interval = interval or ("step" if _is_cyclic(scheduler) else "epoch")
        if self.watches_loss and (scheduler.mode, self.interval) != ("min", "epoch"):
            raise SetupError(
                "ReduceLROnPlateau is given each epoch's training loss. Leave out its `mode`, and "
                "scheduler_interval."
            )
        carried = self._schedule.state_dict()
        # A schedule that began at a rate of 0 cannot be scaled to another.
        if carried and (carried["rate"] or not self._rate):
            scheduler.load_state_dict(carried["scheduler"])
            for group, options in zip(self.optimizer.param_groups, carried["groups"], strict=True):
                group.update(options)
            # The schedule stays in the units of its first rate, and a new rate scales each step.
            self._factor = (
                self._rate / carried["rate"] if self._rate else float(not carried["rate"])
            )
            self._rate = carried["rate"]

    def __call__(self) -> None:
        self._add_proximal_gradients()
        self._step()

    def minimize(self, loss: Any, loss_again: Callable[[], Any]) -> None:
        """Take a step on a batch's `loss`. An optimiser such as L-BFGS also calls `loss_again`."""
        loss.backward()
        if not self._wants_closure:
            self()
            return
        first = self._with_proximal_term(loss)
        at_first = self._fingerprint()

        def closure() -> Any:
            # L-BFGS starts with this call, whereas SAM expects the gradients to be there already.
            if self._fingerprint() == at_first:
                at_first.clear()
                return first
            self._clear()
            with torch.enable_grad():
                (again := loss_again()).backward()
            return self._with_proximal_term(again)

        self._step(closure)

    def end_epoch(self, loss: float | None) -> None:
        """Step a scheduler that counts epochs. `loss` is the epoch's, if it `watches_loss`."""
        if self.interval == "epoch" and self._has_stepped:
            self.scheduler.step(*([loss] if self.watches_loss else []))

    def close(self) -> None:
        """Keep the scheduler's progress, and give the optimiser its own settings back."""
        if self.scheduler is not None and self._has_stepped:
            state = {"scheduler": self.scheduler.state_dict(), "rate": self._rate}
            self._schedule.load_state_dict(state | {"groups": _options_of(self.optimizer)})
        for group, own in zip(self.optimizer.param_groups, self._own_options, strict=False):
            if self.scheduler is None:
                group["lr"] = own["lr"]
            else:
                parameters = group["params"]
                group.clear()
                group.update(own, params=parameters)

    @property
    def watches_loss(self) -> bool:
        return isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)

    def _step(self, *closure: Callable[[], Any]) -> None:
        groups = self.optimizer.param_groups if self._factor != 1 else []
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * self._factor
        self.optimizer.step(*closure)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self._clear()
        self._has_stepped = True
        if self.interval == "step":
            self.scheduler.step()

    def _clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _fingerprint(self) -> list[tuple[int, bool]]:
        """Return a value that changes when a weight is written, or its gradient is cleared."""
        return [(weight._version, weight.grad is None) for weight in self._weights]

    def _add_proximal_gradients(self) -> None:
        for weight, anchor in self._anchors:
            if (gradient := weight.grad) is not None:
                pull = (weight.detach() - anchor).mul_(self._proximal_mu)
                if gradient.is_sparse:  # SparseAdam takes no dense gradient.
                    pull = pull.to_sparse(gradient.sparse_dim())
                weight.grad = pull.add_(gradient)

    def _with_proximal_term(self, loss: Any) -> Any:
        """Add FedProx's term to the gradients, and to `loss`, since a line search reads both."""
        self._add_proximal_gradients()
        squares = sum((w.detach() - anchor).abs().square().sum() for w, anchor in self._anchors)
        return loss.detach() + self._proximal_mu / 2 * squares


def _options_of(optimizer: Any) -> list[Mapping[str, Any]]:
    """Copy the settings of each of an optimiser's parameter groups, such as its learning rate."""
    return [
        deepcopy({name: value for name, value in group.items() if name != "params"})
        for group in optimizer.param_groups
    ]


def _wants_closure(optimizer: Any) -> bool:
    """Return whether an optimiser's `step` may need to compute the loss again.

    Of PyTorch's own, only L-BFGS does. Others, such as SAM, need a closure that looks optional.
    """
    step = type(optimizer).step
    closure = inspect.signature(step).parameters.get("closure")
    is_pytorchs = step.__module__.startswith("torch.")
    return closure is not None and (closure.default is closure.empty or not is_pytorchs)


def _is_cyclic(scheduler: Any) -> bool:
    """Return whether PyTorch's manual steps this scheduler, or a part of it, after each batch."""
    is_cyclic = isinstance(scheduler, lr_scheduler.CyclicLR | lr_scheduler.OneCycleLR)
    return is_cyclic or any(map(_is_cyclic, getattr(scheduler, "_schedulers", ())))

"""A worker's estimator and data. All of it runs on one thread, away from the connection."""

import logging
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.selection import backend_named, select_backend
from sedna_like.data.schema import Schema, conform, describe
from sedna_like.data.source import DataSource, as_source
from sedna_like.errors import EstimatorError, InputError, SednaLikeError
from sedna_like.federated.messages import report_problem
from sedna_like.settings import WorkerSettings
from sedna_like.weights.layout import Array, Layout
from sedna_like.weights.packing import PackedModel, Packings, Payload

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    samples: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Update:
    round: int
    base_digest: str
    report: Report
    payload: Payload | None


class Site:
    def __init__(
        self,
        estimator: Any,
        settings: WorkerSettings,
        train_data: Any,
        valid_data: Any,
        hyperparameters: Mapping[str, Any],
    ) -> None:
        self._recipe = estimator
        self._settings = settings
        self._given = as_source(train_data), as_source(valid_data)
        self._hyperparameters = hyperparameters
        self._output = Path(settings.output).expanduser() if settings.output else None
        self.description = describe(*self._given)
        self.evaluates = valid_data is not None
        self.schema: Schema | None = None
        self.backend: BackendBase
        self.packings: Packings
        self._update: Update | None = None
        self._carried: dict[str, Array] = {}
        if settings.backend is not None:
            backend_named(settings.backend)
        if self._output:
            _check_folder_of(self._output)

    def build(self, schema: Schema, seed: int) -> None:
        self._train_data, self._valid_data = (conform(data, schema) for data in self._given)
        with _blamed_on_estimator("while it was built"):
            self.backend = select_backend(self._recipe, self._settings.backend, schema)
            self.backend.build(schema, seed=seed, data=self._train_data)
            layout = Layout.of(self.backend.get_weights(), self.backend.weight_roles())
            self._carried = self.backend.get_state()
            unused = self.backend.unused(self._hyperparameters)
        if self._output:
            self.backend.check_save_path(self._output)
        if unused:
            logger.warning("The estimator takes no %s, so it has no effect.", ", ".join(unused))
        self.packings, self.schema, self._update = Packings(layout), schema, None

    def donate(self) -> Update:
        with _blamed_on_estimator("in get_weights"):
            return Update(0, "", Report(0, {}), self.packings.whole.pack(self._weights()))

    def evaluate(self, model: PackedModel) -> Report:
        with _blamed_on_estimator("in evaluate"):
            self._adopt(model)
            result = self.backend.evaluate(self._valid_data, **self._hyperparameters)
        return _report_of(result, self._valid_data, "evaluate")

    def train(self, round: int, seed: int, model: PackedModel) -> Update:
        """Train a round from `model`, unless that very thing has been done."""
        if self._update and (self._update.round, self._update.base_digest) == (
            round,
            model.changing.digest,
        ):
            return self._update
        self._update = None
        offered = {"seed": seed, **self._hyperparameters, "round_number": round}
        with _blamed_on_estimator("in train"):
            self._adopt(model)
            # An attempt that failed half-way may have changed it.
            self.backend.set_state(self._carried)
            result = self.backend.train(self._train_data, self._valid_data, **offered)
            report = _report_of(result, self._train_data, "train")
            payload = self.packings.changing.pack(self._weights()) if report.samples else None
            self._carried = self.backend.get_state()
        self._update = Update(round, model.changing.digest, report, payload)
        return self._update

    def finish(self, model: PackedModel) -> None:
        with _blamed_on_estimator("while it took the final model"):
            self._adopt(model)
            if self._output:
                self.backend.save(self._output)
                logger.info("Saved the final model as %s.", self._output)

    def _adopt(self, model: PackedModel) -> None:
        # Copies: an estimator may keep these arrays and train them in place.
        self.backend.set_weights([tensor.copy() for tensor in model.weights()])

    def _weights(self) -> list[Array]:
        weights = self.backend.get_weights()
        layout = self.packings.layout
        if difference := Layout.of(weights).difference(layout, "the job's model", roles=False):
            raise InputError(f"get_weights() has changed: {difference}. Keep shapes and dtypes.")
        return weights


@contextmanager
def _blamed_on_estimator(when: str) -> Iterator[None]:
    try:
        yield
    except SednaLikeError:
        raise
    except Exception as error:
        raise EstimatorError(
            f"The estimator raised {type(error).__name__} {when}: {error}"
        ) from error


def _report_of(result: Any, data: Any, method: str) -> Report:
    result = getattr(result, "history", result)
    if not isinstance(result, Mapping | None):
        raise InputError(
            f"{method}() returned a {type(result).__name__}. Return a dict of metrics."
        )
    metrics = {str(name): _scalar(value) for name, value in (result or {}).items()}
    samples = metrics.pop("num_samples", len(data) if isinstance(data, DataSource) else None)
    if samples is None:
        raise InputError(
            f"The sample count of a {type(data).__name__} is unknown. Return it from {method}() "
            "as num_samples, or pass the data as an (x, y) pair."
        )
    if not float(samples).is_integer():
        raise InputError(f"{method}() returned {samples} as num_samples. Return a whole number.")
    metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    if problem := report_problem(int(samples), metrics):
        raise InputError(f"The result of {method}() cannot be used: {problem}.")
    return Report(int(samples), metrics)


def _scalar(value: Any) -> float:
    """Return a metric as a number, or NaN if it is none. Of a history list, the last counts."""
    if isinstance(value, list) and value:
        value = value[-1]
    try:
        return float(value) if np.ndim(value) == 0 and not isinstance(value, str) else math.nan
    except (TypeError, ValueError):
        return math.nan


def _check_folder_of(output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot save the model as {output}: {error.strerror}. Give another --output."
        ) from error

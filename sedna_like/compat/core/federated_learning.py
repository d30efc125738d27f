"""Sedna's `FederatedLearning` worker class, implemented with `EdgeWorker`."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from sedna_like.backend import BackendBase
from sedna_like.backend.base import check_save_path
from sedna_like.compat.core.base import JobBase, PostProcess, callback
from sedna_like.compat.environment import address, own_settings, variable
from sedna_like.data.source import as_source, without_sample_weights
from sedna_like.federated.worker import EdgeWorker
from sedna_like.settings.peers import WorkerSettings
from sedna_like.weights.layout import Array

__all__ = ["FederatedLearning"]


class FederatedLearning(JobBase):
    """A Sedna-compatible worker that trains in job JOB_NAME with the server at AGG_IP:AGG_PORT.

    `aggregation` has no effect, because the server alone aggregates.
    """

    def __init__(self, estimator: Any, aggregation: Any = "FedAvg") -> None:
        super().__init__(estimator)

    def train(
        self, train_data: Any, valid_data: Any = None, post_process: PostProcess = None, **kw: Any
    ) -> Any:
        """Train as a worker until the job ends, and return the backend with the final model."""
        finish, settings = callback(post_process), self._settings()
        check_save_path(self.estimator, self.model_path)
        self._start_from("PRETRAINED_MODEL_URL")
        site = _Site(self, train_data, valid_data, kw)
        # The data stays with `site`, so that the estimator gets the very objects it was given.
        EdgeWorker(site, **settings).run(site, site if site.evaluates else None)
        self.estimator.save(self.model_path)
        return finish(self.estimator)

    def inference(self, x: Any = None, post_process: PostProcess = None, **kw: Any) -> Any:
        """Predict on `x` with the job's saved model, and return the result after `post_process`."""
        self._load_once()
        return callback(post_process)(self.estimator.predict(x, **kw))

    def _settings(self) -> dict[str, Any]:
        settings = own_settings(
            WorkerSettings,
            job=self.get_parameters("JOB_NAME"),
            name=self.get_parameters("WORKER_NAME"),
            aggregator=address("AGG", 7363, "SEDNA_LIKE_AGGREGATOR"),
            give_up_after=variable("CONNECT_TIMEOUT", float),
            backend="numpy",
        )
        if not settings.get("tls_dir"):  # a certificate brings its own name
            # Sedna lets several workers without a name share a machine.
            settings.setdefault("name", f"{socket.gethostname()[:50]}-{os.getpid()}")
        return {"job": "sedna"} | settings


class _Site:
    """An adapter that lets `EdgeWorker` train a Sedna script's estimator.

    It holds the script's data and `train` keyword arguments, and passes them on in each round.
    """

    def __init__(
        self, job: FederatedLearning, train_data: Any, valid_data: Any, keywords: dict[str, Any]
    ) -> None:
        self._job, self._backend = job, job.estimator
        self._train_data, self._valid_data, self._keywords = train_data, valid_data, keywords
        self._has_trained = self._has_evaluated = False
        if not self.get_weights():
            # Sedna trains before it asks for weights, so a model may have none until then.
            self.train(None)
        self.evaluates = valid_data is not None and hasattr(self._backend.estimator, "evaluate")
        if (roles := self._backend.weight_roles()) is not None:
            self.weight_roles = lambda: roles

    def get_weights(self) -> list[Array]:
        # Not as nested lists, which would lose the dtypes.
        return BackendBase.get_weights(self._backend)

    def set_weights(self, weights: Sequence[Array]) -> None:
        self._backend.set_weights(weights)

    def train(self, _: object) -> dict[str, Any]:
        if self._has_trained:
            self._backend.save(self._job.model_path)  # the last round's global model
        result = self._backend.train(self._train_data, self._valid_data, **self._keywords)
        self._has_trained = True
        return _report(result, self._train_data)

    def evaluate(self, _: object) -> dict[str, Any]:
        """Return the metrics of the Sedna script's `evaluate`, once the model has been trained.

        Sedna itself never calls `evaluate` in a federated job, so a script's may be broken, or may
        rely on `train` to compile the model. If its first call fails, it is not called again.
        """
        if self._has_trained and self.evaluates:
            try:
                report = _report(self._backend.evaluate(self._valid_data), self._valid_data)
                self._has_evaluated = True
                return report
            except Exception as error:
                if self._has_evaluated:  # The job's metrics must not lose this site unnoticed.
                    raise
                self._job.log.warning("evaluate() raised %r, so it is not called again.", error)
                self.evaluates = False
        return {"num_samples": 0}


def _report(result: Any, data: Any) -> dict[str, Any]:
    metrics = getattr(result, "history", result)
    report = dict(metrics) if isinstance(metrics, Mapping) else {}
    if "num_samples" not in report:
        report["num_samples"] = len(as_source(without_sample_weights(data)))
    return report

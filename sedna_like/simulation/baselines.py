"""Train the baselines for a simulated job: each site alone, and all sites' rows pooled."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.protocol import read_result
from sedna_like.backend.selection import build_backend
from sedna_like.backend.tensors import LocalTensors
from sedna_like.data import DataSource
from sedna_like.data.images import Images
from sedna_like.data.schema.encoding import stored_schema
from sedna_like.data.source import as_source, is_frame
from sedna_like.errors import InputError, SednaLikeError
from sedna_like.federated.aggregator import Aggregator
from sedna_like.federated.cloud.user_code import UserCode
from sedna_like.federated.edge.site_data import conform_known, with_job_means
from sedna_like.federated.results import metrics_to_store
from sedna_like.interrupts import contained
from sedna_like.settings.peers import seed_for
from sedna_like.simulation.sharing import EstimatorFactory
from sedna_like.simulation.workers import SimulatedWorker
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.storage.records import Baselines, BaselinesRecord, Contribution, Manifest, Metrics
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.store import open_store
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)


def check_comparable(workers: Sequence[SimulatedWorker]) -> None:
    if all(worker.valid_data is None for worker in workers):
        raise InputError("baselines needs rows on which to compare the models. Give valid_data.")
    if not any(worker.trains for worker in workers):
        raise InputError("baselines needs rows on which to train other models. Give train_data.")


def with_baselines(
    last: Checkpoint, job: Aggregator, workers: Sequence[SimulatedWorker], backend: str | None
) -> Checkpoint:
    """Return a simulation's last checkpoint with the scores of non-federated models to compare.

    These baselines are each site training alone, and all rows pooled. They are trained and stored
    unless the store has them already.
    """
    if not any(last.site_eval_metrics.values()):
        logger.warning("There are no baselines, since no site reported evaluation metrics.")
        return last
    store = RoundStore(open_store(job.store), job.job)
    manifest = store.manifest(last.round, store.generations()[last.round])
    record = store.baselines(manifest)
    if record is None:
        record = _compare(last, workers, _Training(job, manifest, backend))
        store.record_baselines(manifest, record)
    return replace(last, baselines=record.models)


class _Training:
    """Trains a non-federated model for comparison, with the same setup as the simulated job.

    It uses the job's schema, starting weights, seeds, number of rounds and hyperparameters.
    """

    def __init__(self, job: Aggregator, last: Manifest, backend: str | None) -> None:
        self.schema = stored_schema(last.schema, last.round)
        self._layout = last.layout
        self._code = UserCode("fedavg", job.initial_model, job.hyperparameters, None)
        self._seed, self._rounds, self._backend = job.seed, last.round, backend
        self._factories: dict[int, EstimatorFactory] = {}
        self._starts: dict[int, list[Array]] = {}
        self.has_local_tensors = False

    def trained(self, worker: SimulatedWorker, data: Any, valid_data: Any) -> BackendBase:
        key = id(worker.estimator)
        factory = self._factories.setdefault(key, EstimatorFactory(worker.estimator))
        with contained("in a baseline"):
            recipe, seed = factory.next_recipe(), seed_for(self._seed, 0, "")
            backend = build_backend(recipe, self._backend, self.schema, seed=seed, data=data)
            factory.share(backend)
            # Estimators may share one model, which the last baseline has trained.
            start = self._starts.setdefault(key, [w.copy() for w in backend.get_weights()])
            tensors = LocalTensors(backend.weight_roles())
            self.has_local_tensors |= bool(tensors.names)
            if initial := self._code.initial_weights(self._layout):
                initial = self._layout.completed(initial, tensors.shared(start))
                start = tensors.joined(initial, tensors.local(start))
            backend.set_weights([w.copy() for w in start])
            for round in range(1, self._rounds + 1):
                offered = {"seed": seed_for(self._seed, round, worker.name)}
                offered |= self._code.hyperparameters_of(round) | {"round_number": round}
                backend.train(data, valid_data, **offered)
        return backend


def _compare(
    last: Checkpoint, workers: Sequence[SimulatedWorker], training: _Training
) -> BaselinesRecord:
    def conformed(data: Any) -> Any:
        return conform_known(as_source(data), training.schema)

    trainers = [worker for worker in workers if worker.trains]
    train = {worker.name: conformed(worker.train_data) for worker in trainers}
    valid = {
        w.name: conformed(
            w.valid_data if w.trains else with_job_means(w.valid_data, training.schema)
        )
        for w in workers
        if last.site_eval_metrics.get(w.name)
    }
    # If there is only one validation set, every site's model is scored on it.
    is_shared = len(valid) == sum(w.valid_data is not None for w in workers) == 1
    judges = dict.fromkeys(train, *valid) if is_shared else {name: name for name in valid}
    models: Baselines = {
        "alone": {},
        "federated": {site: last.site_eval_metrics[by] for site, by in judges.items()},
    }
    for worker in (w for w in trainers if w.name in judges and _has_rows(train[w.name])):
        logger.info("Training '%s' alone, for comparison.", worker.name)
        rows = valid[judges[worker.name]]
        with training.trained(worker, train[worker.name], valid.get(worker.name)) as backend:
            models["alone"][worker.name] = _evaluate(backend, rows)
    if is_shared and training.has_local_tensors and len(judges) > 1:
        # Each site has a model of its own, and only one of those has been evaluated.
        models["federated"] = {site: last.site_eval_metrics[site] for site in valid}
        logger.warning(
            "With local tensors, only '%s' has a federated score. To compare every site, give "
            "valid_data for each; it may be the same rows.",
            *valid,
        )
    logger.info("Training on all sites' rows together, for comparison.")
    try:
        all_rows = _joined(list(filter(_has_rows, train.values())))
        with training.trained(trainers[0], all_rows, valid.get(trainers[0].name)) as backend:
            scores = {name: _evaluate(backend, rows) for name, rows in valid.items()}
        models["pooled"] = {site: scores[by] for site, by in judges.items()}
    except (TypeError, ValueError, KeyError, SednaLikeError) as error:
        # Sites with heads of their own may have labels that no single model takes.
        logger.warning("There is no baseline on all rows: %s", error)
    return BaselinesRecord(round=last.round, models=models)


def _evaluate(backend: BackendBase, data: Any) -> Metrics:
    """Evaluate a baseline (a model trained without federation) on `data`, and return its metrics.

    They are processed as a site's metrics are, so they can be compared with the federated model's.
    """
    rows = len(data) if isinstance(data, DataSource) else None
    with contained("in a baseline"):
        metrics, statistics = read_result(backend.evaluate(data), "evaluate", backend, rows)
    metrics.pop("num_samples", None)
    sites, _, _ = metrics_to_store({"site": Contribution(1, metrics, statistics=statistics)})
    return sites["site"].metrics


def _has_rows(data: Any) -> bool:
    return not isinstance(data, DataSource) or len(data) > 0


def _joined(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, DataSource):
        return replace(first, x=_joined([p.x for p in parts]), y=_joined([p.y for p in parts]))
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_joined, zip(*parts, strict=True)))
    if isinstance(first, list):
        return [row for part in parts for row in part]
    if isinstance(first, Images):
        return Images([each for part in parts for each in part.locations], parts[0].format)
    if is_frame(first):
        import pandas as pd

        return pd.concat(parts, ignore_index=True)
    if first is None or hasattr(first, "__array__"):
        return None if first is None else np.concatenate(parts)
    raise TypeError(f"A {type(first).__name__} cannot be joined. Give arrays or a DataSource.")

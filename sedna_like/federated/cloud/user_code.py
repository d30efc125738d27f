"""Load the user's strategy, initial model, hyperparameter schedule and `after_round` callback."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sedna_like.catalog.references import NamedWeights, StoredModel, open_model
from sedna_like.data import Schema
from sedna_like.data.schema.agreement import read_declaration
from sedna_like.data.schema.encoding import differing_parts, with_classes
from sedna_like.errors import InputError, blamed_on
from sedna_like.federated.logic.bootstrap import InitialModel
from sedna_like.loading import load_object
from sedna_like.models.formats import read_weights
from sedna_like.settings.peers import AggregatorSettings, Feature
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.strategies import Clipped, Strategy
from sedna_like.strategies.registry import (
    checked,
    create_strategy,
    describe_strategy,
    setting_digests,
)
from sedna_like.strategies.strategy import needs_each_update
from sedna_like.weights.layout import PYTORCH, Array, Layout, is_finite, tensor_digest


class UserCode:
    """Loads and validates the code and the model that the user gives the aggregator.

    These are the aggregation strategy, the initial model, the hyperparameter schedule and the
    `after_round` callback. The constructor runs the user's code, so call it on a thread other than
    the event loop's. It caches the strategy's properties, so that the event loop never has to call
    the strategy to read them.
    """

    def __init__(
        self, strategy: object, initial_model: object, hyperparameters: object, after_round: object
    ) -> None:
        self.strategy = (
            create_strategy(strategy, {}) if isinstance(strategy, str) else checked(strategy)
        )
        self.strategy_name = describe_strategy(self.strategy)
        self.strategy_settings = setting_digests(self.strategy)
        self.has_slots = bool(self.strategy.slots)
        self.unclipped, self.clip_norm = _unwrapped(self.strategy)
        """The aggregation strategy with its `Clipped` wrappers removed, and the smallest
        `clip_norm` of those wrappers. The norm is 0 if the strategy has no such wrapper."""
        self._needs_each_update = needs_each_update(self.unclipped)
        self.required_hyperparameters = list(self.strategy.hyperparameters())
        self.initial_model: InitialModel | None = None
        self.initial_schema = Schema()
        self.initial_arrays: list[Array] = []
        self.initial_origin: dict[str, str | int] = {}
        """What identifies the initial model in the job's record. It holds no path."""
        if initial_model is not None:
            self._read_initial_model(initial_model)
        self.after_round = None if after_round is None else _function_of(after_round, "after_round")
        self._schedule: Callable[[int], Any] = lambda _: hyperparameters or {}
        if not isinstance(hyperparameters, Mapping | None):
            self._schedule = _function_of(hyperparameters, "hyperparameters")
        self.has_hyperparameters = hyperparameters is not None or bool(
            self.required_hyperparameters
        )
        self.hyperparameters_of(1)

    def _read_initial_model(self, given: object) -> None:
        layout = None
        if isinstance(given, str | Path | Checkpoint | StoredModel):
            stored = given if isinstance(given, StoredModel) else open_model(given)
            layout = stored.checkpoint._layout if stored.checkpoint else None
            weights, self.initial_schema = read_weights(stored), stored.schema
            # A `Checkpoint` does not know its job's name.
            kept = ("job_id", "round", *(() if stored.checkpoint is given else ("job", "model")))
            self.initial_origin = {key: x for key, x in stored.origin.items() if key in kept}
            if stored.content:
                self.initial_origin["sha256"] = hashlib.sha256(stored.content).hexdigest()
        elif isinstance(given, list | tuple) and given:
            weights = NamedWeights([np.asarray(tensor) for tensor in given])
            digest = hashlib.sha256()
            for tensor in weights.arrays:
                digest.update(tensor.tobytes())
            self.initial_origin = {"sha256": digest.hexdigest()}
        else:
            raise InputError(
                f"initial_model is a {type(given).__name__} that gives no weights. Give a list of "
                "arrays, a Checkpoint, a model's file, STORE/JOB or MODELS/NAME@VERSION."
            )
        if not (layout and layout.digests):
            layout = weights.layout
        if layout.framework != PYTORCH:  # Only a worker can tell which of its tensors are frozen.
            _check_finite(weights.arrays, layout.stored)
        is_known = weights.framework is not None
        known = [tensor.digest for tensor in layout.tensors]
        digests = tuple(layout.completed(list(map(tensor_digest, weights.arrays)), known))
        self.initial_model = InitialModel(
            layout, self.initial_schema.classes, is_known, weights.is_ordered, digests
        )
        # An empty array keeps the place of each tensor that the model's own job has not stored.
        self.initial_arrays = layout.completed(weights.arrays, [np.empty(0)] * len(known))

    def initial_weights(self, layout: Layout) -> list[Array]:
        """Return the tensors of the job's `initial_model`, in the order of the workers' `layout`.

        The frozen tensors that the sites have for themselves are left out.

        A tensor is padded with zeros where the job has more classes than the initial model. The
        list is empty if the job has no initial model, or if its weights have already been freed.
        """
        if not (self.initial_model and self.initial_arrays):
            return []
        covered, layout = self.initial_model.covered(layout), layout.stored
        positions = covered.stored_of(self.initial_model.positions(covered))
        weights = [self.initial_arrays[at] for at in positions]
        _check_finite(weights, layout)
        for index, (tensor, spec) in enumerate(zip(weights, layout.tensors, strict=False)):
            added = [new - old for old, new in zip(tensor.shape, spec.shape, strict=False)]
            if tensor.ndim == len(spec.shape) and any(added) and min(added) >= 0:
                weights[index] = np.pad(tensor, [(0, count) for count in added])
        return weights

    def declared_schema(self, job: AggregatorSettings) -> Schema:
        """Return the parts of the data schema that the job's settings or initial model fix."""
        schema = self.initial_schema if job.schema is None else given_schema(job.schema)
        schema = with_classes(schema, tuple(job.classes))
        if job.rounds == 0 and (parts := differing_parts(self.initial_schema, schema)):
            raise InputError(
                f"With 0 rounds, initial_model is evaluated as it was trained, but it has other "
                f"{parts} than are given here. Leave out --schema and --classes."
            )
        return schema

    def features_of(self, job: AggregatorSettings) -> set[Feature]:
        """Return the job's optional features, such as compression, for a compatibility check."""
        in_use = {
            Feature.SECURE_AGGREGATION: job.secure_aggregation,
            Feature.SITE_PRIVACY: job.site_epsilon,
            Feature.ASYNCHRONOUS: job.buffer_size,
            Feature.COMPRESSION: job.compression,
            Feature.CLIPPING: self.clip_norm,
            Feature.EACH_UPDATE: self._needs_each_update,
        }
        return {feature for feature, setting in in_use.items() if setting}

    def hyperparameters_of(self, round: int) -> dict[str, Any]:
        """Return the training hyperparameters that workers get for a round, as plain values."""
        with blamed_on("hyperparameters"):
            values = self._schedule(round)
        try:
            # Not JSON, which would turn class_weight's keys into text, and infinity into null.
            packed = msgspec.msgpack.encode(dict(values), enc_hook=lambda array: array.tolist())
            plain = msgspec.msgpack.decode(packed, type=dict[str, Any])
            msgspec.json.encode(plain)  # as the manifest will
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"The hyperparameters of round {round} cannot be sent: {error}. "
                "Give a dict of numbers, text and lists."
            ) from error
        return plain | self.strategy.hyperparameters()


def given_schema(setting: str | Path | Schema) -> Schema:
    """Load the data schema from the `schema` setting: a `Schema`, a TOML file or a saved model."""
    if isinstance(setting, Schema):
        return setting
    if str(setting).lower().endswith(".toml"):
        return read_declaration(str(setting))
    if (schema := open_model(setting).schema) == Schema():
        raise InputError(
            f"schema is {setting!r}, where there is none. Give a .toml file, a job as STORE/JOB, "
            "or a model's file with its record FILE.json beside it."
        )
    return schema


def _unwrapped(strategy: Strategy) -> tuple[Strategy, float]:
    norms = []
    while type(strategy) is Clipped:
        norms.append(float(strategy.clip_norm))
        strategy = strategy.inner
    return strategy, min(norms, default=0.0)


def _function_of(given: object, setting: str) -> Callable[..., Any]:
    function: object = load_object(given) if isinstance(given, str) else given
    if not callable(function):
        raise InputError(f"{setting} is {given!r}. Give a function, or its file.py:Name.")
    return function


def _check_finite(weights: list[Array], layout: Layout) -> None:
    for position, (tensor, spec) in enumerate(zip(weights, layout.tensors, strict=False)):
        if not (layout.allows_infinity(spec.role) or is_finite(tensor)):
            raise InputError(
                f"In initial_model, {layout.label(position)} holds NaN or infinity. "
                "Give a finite model."
            )

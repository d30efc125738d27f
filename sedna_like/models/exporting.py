"""Turn a job's round, or a stored model, into a format that runs elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.data import Schema
from sedna_like.data.readers.loading import read
from sedna_like.errors import DamagedError, InputError
from sedna_like.models import files
from sedna_like.models.aliases import Alias
from sedna_like.models.comparison import check_keeps_classes, sample_rows, trial_rows
from sedna_like.models.conversion import TITLE, ExportSource, converted, module_of
from sedna_like.models.formats import (
    PREDICTION_FORMATS,
    RAW_ROW_FORMATS,
    Artifact,
    formats_in_use,
    load_backend,
)
from sedna_like.models.gate import Gate
from sedna_like.models.labelled import joined, labelled
from sedna_like.models.model import Model
from sedna_like.models.profiles import Profile, profile_of
from sedna_like.models.records import ModelVersion, Reference, check_alias
from sedna_like.models.rounds import StoredRound
from sedna_like.models.scoring import score
from sedna_like.models.store import ModelStore
from sedna_like.settings.checks import check_name
from sedna_like.settings.peers import DEFAULT_MODELS, DEFAULT_STORE
from sedna_like.settings.reading import ReadingSettings

FORMATS = ("keras", "saved_model", "litert", "onnx", "safetensors")

_Sampler = Callable[[BackendBase, Schema], tuple[Any, Any]]


def export(
    estimator: Any = None,
    *,
    job: str | None = None,
    store: str | Path = DEFAULT_STORE,
    round: int | Literal["best"] | None = None,
    model: str | None = None,
    models: str | Path = DEFAULT_MODELS,
    name: str | None = None,
    alias: str | None = None,
    format: Literal["keras", "saved_model", "litert", "onnx", "safetensors"] | None = None,
    quantize: Literal["dynamic", "int8"] | None = None,
    data: Any = None,
    reading: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    output: str | Path | None = None,
    raw_rows: bool = False,
    require: Sequence[str] = (),
) -> ModelVersion:
    """Publish a job's round, or convert a stored model, and return the new version's record.

    The export is loaded again, and is published only if it predicts what the estimator does.

    Args:
        estimator: The job's estimator. An instance is given the round's weights.
        job: The job's name.
        store: Where its rounds are kept: a folder, file:// or s3://bucket/prefix.
        round: A round's number, or "best". By default, the last.
        model: Instead of a job, a stored model to convert, such as "watch@production".
        models: The model store: a folder, file:// or s3://bucket/prefix.
        name: The name to publish it under. By default, the job's.
        alias: An alias to point at it, such as "production".
        format: By default the one that `output` ends in, else litert when quantising, else keras,
            or onnx for PyTorch.
        quantize: For LiteRT: 8-bit weights ("dynamic"), or 8-bit arithmetic too ("int8", which
            needs `data`).
        data: Typical rows as they were measured, or a file of them, on which the export is
            checked. By default, random ones. Their statistics are kept, to measure drift from.
        reading: The keywords with which `sedna_like.data.load` reads that file. A table's columns
            are those that the model takes.
        tolerance: The difference allowed, as a share of the largest output. By default 0.001 in
            any row, or 0.05 on average when quantising.
        output: A file to write it to as well, or a new folder for a SavedModel.
        raw_rows: Put the job's scaling and encoding into the file, which then takes rows as they
            were measured.
        require: Conditions that the export must meet on labelled `data`, such as "accuracy>=0.9"
            or "recall/*>=base", where the base is the model that it is made from.

    Raises:
        InputError: The request is wrong, or the export fails its check. Nothing is published.
    """
    path = Path(output).expanduser() if output else None
    asked = format or _implied_format(path, quantize)
    chosen = asked or "keras"
    name = name or job
    _check_request(chosen, quantize, data, tolerance)
    gate = Gate(require)
    if gate and data is None:
        raise InputError("The conditions of require need labelled rows. Give --data.")
    if raw_rows and chosen not in RAW_ROW_FORMATS:
        raise InputError(f"raw_rows is only for the formats {', '.join(RAW_ROW_FORMATS)}.")
    if name is None:
        raise InputError("Give --job to export a round, or --model and a --name for its export.")
    check_name(name, "model")
    if alias is not None:
        check_alias(alias)
    if path:
        files.check_destination(path, chosen)
    model_store = ModelStore(models)
    sample = partial(_sample, data, ReadingSettings.of(reading))
    if model is not None and job is None and round is None:
        source = _stored(estimator, model_store, model, sample)
    elif job is not None and model is None:
        source = _round_of(estimator, store, job, round, sample)
    else:
        raise InputError("Give either --job, with a --round if you like, or --model.")
    if not asked and not raw_rows and module_of(source) is not None:
        chosen = "onnx"
    artifact, difference = converted(source, chosen, quantize, tolerance, raw_rows)
    origin = source.origin | ({"quantize": quantize} if quantize else {})
    origin |= {"raw_rows": True} if raw_rows else {}
    origin["difference"] = float(f"{difference:.2g}")
    # Quantising changes a model, and raw rows are not the inputs that its profile describes.
    metrics = {} if quantize else source.metrics
    if data is None and not raw_rows and source.model.version:
        artifact = replace(artifact, profile=source.model.version.profile)
    if data is not None:
        judged = _Judged(source, artifact)
        artifact = replace(artifact, profile=judged.profile())
        if gate or quantize:
            metrics = judged.metrics_past(gate)
        if quantize:
            judged.check_keeps_classes()
    version = model_store.put(name, artifact, metrics=metrics, origin=origin)
    if alias:
        model_store._point(alias, version, partial(_is_withdrawn, model_store, model, name))
    if path:
        model_store.download(version, path)
    return version


class _Judged:
    """An export as it comes back from its bytes, with the user's data."""

    def __init__(self, source: ExportSource, artifact: Artifact) -> None:
        estimator = source.estimator if artifact.estimator else None
        self._export = Model(load_backend(artifact, estimator, TITLE), artifact.schema)
        self._base = source.model
        self._has_one_input = isinstance(source.rows, np.ndarray)
        self._data = source.data
        is_raw = artifact.schema != source.model.schema
        self._rows = sample_rows(source.data, artifact.schema) if is_raw else source.rows

    def profile(self) -> Profile | None:
        return profile_of(self._export.backend.predict, self._export.schema, self._rows)

    def check_keeps_classes(self) -> None:
        if self._has_one_input:
            check_keeps_classes(self._base, self._export, self._data)

    def metrics_past(self, gate: Gate) -> dict[str, float]:
        """Return the export's own metrics, if the data has labels. Raise unless it passes."""
        classes = self._base.schema.classes
        if not gate:
            with suppress(InputError):
                return self._score(self._export)
            return {}
        base, own = self._score(self._base), self._score(self._export)
        gate.check_applies(base, classes)
        if unmet := gate.unmet(base, own, classes):
            raise InputError(f"The export is not published: its {', and its '.join(unmet)}.")
        return own

    def _score(self, model: Model) -> dict[str, float]:
        data = joined([labelled(self._data, model.schema)])
        return score(model.backend, data, len(model.schema.classes), None)


def _is_withdrawn(store: ModelStore, source: str | None, name: str, number: int) -> bool:
    """Say whether an export was made from a version that the alias `source` has rolled back."""
    with suppress(DamagedError, InputError):
        if source and (origin := store.resolve(f"{name}@{number}").origin.get("model")):
            alias, made_from = Reference.parse(source), store.resolve(origin)
            if alias.is_alias and alias.name == made_from.name:
                return Alias(store._store, *alias).has_rolled_back(made_from.number)
    return False


def _implied_format(path: Path | None, quantize: str | None) -> str | None:
    return (path and files.format_named_by(path)) or ("litert" if quantize else None)


def _check_request(format: str, quantize: str | None, data: Any, tolerance: object) -> None:
    if format not in FORMATS:
        raise InputError(f"format is {format!r}. Give one of {', '.join(FORMATS)}.")
    if quantize is not None and (format != "litert" or quantize not in ("dynamic", "int8")):
        raise InputError("quantize is dynamic or int8, and is only for the format litert.")
    if quantize == "int8" and data is None:
        raise InputError("int8 needs typical rows to find each layer's range. Give --data.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise InputError(f"tolerance is {tolerance!r}. Give a share from 0 to below 1.")


def _sample(
    data: Any, settings: ReadingSettings, backend: BackendBase, schema: Schema
) -> tuple[Any, Any]:
    """Return the user's data, read if it is a file, and the rows on which to check an export."""
    if formats := formats_in_use():
        formats.check_exportable(backend.estimator)
    if isinstance(data, str | Path):
        data = read(data, settings, schema)
    if data is not None:
        inputs = getattr(getattr(backend.estimator, "model", None), "inputs", None)
        return data, sample_rows(data, schema, len(inputs) if isinstance(inputs, list) else 1)
    if (rows := trial_rows(backend, schema)) is None:
        raise InputError(
            "The export cannot be checked, because the model does not declare inputs that are "
            "numbers of a fixed shape. Give typical rows as --data."
        )
    return None, rows


def _stored(estimator: Any, store: ModelStore, reference: str, sample: _Sampler) -> ExportSource:
    version = store.resolve(reference)
    if version.format in PREDICTION_FORMATS:
        raise InputError(
            f"{version} is in the format {version.format}, which cannot be converted. "
            "Give the job or the model that it was exported from."
        )
    model = store.get(version, estimator=estimator)
    data, rows = sample(model.backend, model.schema)
    origin = {"model": str(version)}
    return ExportSource(model, estimator or model.estimator, data, rows, version.metrics, origin)


def _round_of(
    estimator: Any,
    store: str | Path,
    job: str,
    round: int | Literal["best"] | None,
    sample: _Sampler,
) -> ExportSource:
    stored = StoredRound(store, job, round)
    backend, manifest = stored.build(estimator), stored.manifest
    data, rows = sample(backend, stored.schema)
    model = Model(stored.backend(backend, rows), stored.schema)
    origin = {"job": job, "round": manifest.round, "job_id": manifest.job_id}
    return ExportSource(model, estimator, data, rows, stored.metrics, origin)

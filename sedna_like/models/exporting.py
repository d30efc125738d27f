"""Export a job's checkpoint or a stored model to a deployment format, such as ONNX or LiteRT."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.export.named_tensors import as_records
from sedna_like.backend.torch.text import TextEstimator
from sedna_like.catalog.aliases import Alias, check_alias
from sedna_like.catalog.model_files import ANALYSIS_FORMATS, format_named_by
from sedna_like.catalog.references import StoredModel, find_version, open_round_or_model
from sedna_like.catalog.versions import ModelVersion, OutputKind, VersionStore
from sedna_like.data import Schema
from sedna_like.data.readers.loading import read
from sedna_like.errors import DamagedError, InputError
from sedna_like.models import files
from sedna_like.models.comparison import check_keeps_classes, sample_rows, trial_rows
from sedna_like.models.conversion import ExportSource, check_reproducible, converted, module_of
from sedna_like.models.formats import (
    PREDICTION_FORMATS,
    RAW_ROW_FORMATS,
    build_for,
    formats_in_use,
    load_model,
)
from sedna_like.models.gate import Gate
from sedna_like.models.model import Model
from sedna_like.models.outputs import classify
from sedna_like.models.profiles import with_profile
from sedna_like.models.scoring import joined, labelled, score
from sedna_like.models.store import ModelStore
from sedna_like.monitoring import progress_bar
from sedna_like.settings.checks import check_name
from sedna_like.settings.peers import DEFAULT_MODELS, DEFAULT_STORE
from sedna_like.settings.reading import ReadingSettings

FORMATS = ("keras", "saved_model", "litert", "onnx", "safetensors", "peft", "linear", "xgboost")


@progress_bar("Exporting")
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
    format: Literal[
        "keras", "saved_model", "litert", "onnx", "safetensors", "peft", "linear", "xgboost"
    ]
    | None = None,
    quantize: Literal["dynamic", "int8"] | None = None,
    data: Any = None,
    reading: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    output: str | Path | None = None,
    raw_rows: bool = False,
    keep_output: str | None = None,
    require: Sequence[str] = (),
) -> ModelVersion:
    """Export a job's checkpoint or a stored model to the model store, and return the new version.

    The exported file is loaded again, and is published only if its predictions match the
    estimator's.

    Args:
        estimator: The job's estimator. If it is an instance, the exported weights are loaded into
            it.
        job: The job's name.
        store: Where the job's checkpoints are kept: a folder, file:// or s3://bucket/prefix.
        round: The round to export: a number, or "best". By default, the last.
        model: A model to convert, instead of a job's round: a version in `models`, such as
            "watch@production", or a model file's path, STORE/JOB[@ROUND] or MODELS/NAME[@VERSION].
            STORE and MODELS are locations like `store` and `models`.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        name: The name to publish the export under. By default, the job's name.
        alias: An alias to point at the new version, such as "production".
        format: The format to export to. By default, the one that the extension of `output` stands
            for. Failing that, litert when quantising, peft for an estimator of `sedna_like.text`,
            onnx for any other of PyTorch, and otherwise keras. The model of an analysis is always
            linear or xgboost.
        quantize: For LiteRT: 8-bit weights ("dynamic"), or 8-bit arithmetic too ("int8", which
            needs `data`).
        data: Typical input rows, neither scaled nor encoded, or a file of them. The export is
            checked on them, and their statistics are kept as the baseline for drift. By default, it
            is checked on random rows.
        reading: The keywords with which `sedna_like.data.load` reads the `data` file. Of a table,
            the columns that the model takes are read.
        tolerance: How far the export's outputs may differ from the original's, as a fraction of the
            largest output. By default 0.001 in any row, or 0.05 on average when quantising.
        output: A file to write the export to as well. For saved_model and peft, a new folder.
        raw_rows: Build the job's scaling and category encoding into the file, which then takes rows
            that are neither scaled nor encoded.
        keep_output: For ONNX: the name of the only output to export, such as "logits", or
            "output_0" for the first of a tuple. To be served or evaluated, a model must have one.
        require: Conditions that the export must meet on labelled `data`, such as "accuracy>=0.9" or
            "recall/*>=base", where "base" is the original model's value.

    Raises:
        InputError: The arguments are invalid, or the export fails its check. Nothing is published.
            Or the export would undo a rollback, or the alias that `model` names has moved since
            the export began. No alias is moved.
    """
    path = Path(output).expanduser() if output else None
    asked = format or (path and format_named_by(path)) or ("litert" if quantize else None)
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
    if path and asked:
        files.check_destination(path, asked)
    model_store, settings = ModelStore(models), ReadingSettings.of(reading)
    target = Alias(model_store._store, name, alias) if alias else None
    moves_before = target.last_number() if target else 0
    stored = open_round_or_model(job=job, store=store, round=round, model=model, models=models)
    if isinstance(data, str | Path):
        data = read(data, settings, stored.schema)
    source = _load_source(stored, estimator, data)
    if own := stored.analysis_format:
        if raw_rows or asked not in (None, own):
            raise InputError(
                f"{stored.title} is the model of an analysis, which is exported only as {own}, in "
                "a .json file. Leave out --format, --quantize and --raw-rows."
            )
        chosen = own
    elif chosen in ANALYSIS_FORMATS.values():
        raise InputError(f"Only the model of an analysis can become {chosen}. Leave out --format.")
    if not asked and not raw_rows and module_of(source) is not None:
        chosen = "peft" if isinstance(source.model.estimator, TextEstimator) else "onnx"
    if path:
        files.check_destination(path, chosen)
    check_reproducible(source, stored, chosen, tolerance)
    artifact, backend, difference = converted(
        source, chosen, quantize, tolerance, raw_rows, keep_output
    )
    origin = stored.origin | ({"quantize": quantize} if quantize else {})
    origin |= {"raw_rows": True} if raw_rows else {}
    origin["difference"] = float(f"{difference:.2g}")
    origin |= {"output": keep_output} if keep_output else {}
    has_one_input = isinstance(source.rows, np.ndarray)
    kind: OutputKind | None
    if chosen == "onnx":  # The file may give one array where its source gives an object.
        kind = classify(replace(source.model, backend=backend), as_records(source.rows))[0].kind
    else:
        kind = classify(source.model, source.rows)[0].kind if has_one_input else None
    # Raw rows are not the inputs that the source's profile describes.
    artifact = replace(artifact, output_kind=kind, profile=None if raw_rows else stored.profile)
    exported = Model(backend, artifact.schema, None, stored.output_kind)
    if data is not None:
        artifact = with_profile(artifact, exported, data, None if raw_rows else source.rows)
    if not (gate or quantize):
        artifact = replace(artifact, metrics=stored.metrics, means_of_sites=stored.means_of_sites)
    elif data is not None:
        original = replace(source.model, _output_kind=artifact.output_kind)
        artifact = replace(artifact, metrics=_measure(exported, original, data, gate))
        if quantize and has_one_input:
            check_keeps_classes(original, exported, data)

    def check_current() -> None:
        """Raise if the export has been overtaken, as it can be in the minutes that it takes."""
        _check_source_unmoved(stored, model, models)
        if target and target.has_rolled_back_since(moves_before):
            raise InputError(
                f"{name}@{alias} was rolled back while this export ran, so it stays as it is. "
                "Export again if this model is still wanted."
            )

    check_current()
    version = model_store.put(name, artifact, origin=origin)
    if target:
        with suppress(DamagedError):  # A damaged log is superseded.
            if target.has_rolled_back(version.number):
                raise InputError(
                    f"This export is the same as {version}, from which {name}@{alias} was rolled "
                    "back, so the alias stays as it is. To return to that version, promote it."
                )
        model_store._check_store(name)
        is_withdrawn = partial(_is_withdrawn, model_store, name, model or "", models)
        target.point_at(version.number, is_withdrawn if model else None, check_current)
    if path:
        model_store.download(version, path)
    return version


def _load_source(stored: StoredModel, estimator: Any, data: Any) -> ExportSource:
    if stored.analysis_format:
        rows = (
            np.zeros((1, len(stored.schema.inputs)))
            if data is None
            else sample_rows(data, stored.schema)
        )
        return ExportSource(load_model(stored), None, rows)
    if stored.format in PREDICTION_FORMATS:
        raise InputError(
            f"{stored.title} is in the format {stored.format}, which cannot be converted. "
            "Give the job or the model that it was exported from."
        )
    if stored.checkpoint:
        # The rows come first, since the model may create its weights only when it sees some.
        backend = build_for(stored, estimator)
        rows = _rows_for(backend, stored.schema, data)
        return ExportSource(load_model(stored, backend, rows), estimator, rows)
    model = load_model(stored, estimator)
    rows = _rows_for(model.backend, stored.schema, data)
    return ExportSource(model, estimator or model.estimator, rows)


def _rows_for(backend: BackendBase, schema: Schema, data: Any) -> Any:
    """Return the preprocessed inputs on which to compare an exported model with its original.

    They are a sample of `data`, or random values if `data` is None.
    """
    if formats := formats_in_use():
        formats.check_exportable(backend.estimator)
    if data is not None:
        inputs = getattr(getattr(backend.estimator, "model", None), "inputs", None)
        return sample_rows(data, schema, len(inputs) if isinstance(inputs, list) else 1)
    if isinstance(backend.estimator, TextEstimator):
        return np.array(["Yes.", "This sentence is made up, to compare two models."], object)
    if (rows := trial_rows(backend, schema)) is None:
        raise InputError(
            "The export cannot be checked, because the model does not declare inputs that are "
            "numbers of a fixed shape. Give typical rows as --data."
        )
    return rows


def _measure(exported: Model, source: Model, data: Any, gate: Gate) -> dict[str, float]:
    """Return the exported model's metrics on `data`, or an empty dict if it cannot be scored.

    `gate` holds the user's conditions on those metrics, such as "accuracy>=0.9". If it has any,
    raise `InputError` unless the export can be scored and meets them all.
    """
    classes = source.schema.classes

    def metrics_of(model: Model) -> dict[str, float]:
        rows = joined([labelled(data, model.schema)])
        return score(model.backend, rows, classes, source._output_kind)

    if not gate:
        with suppress(InputError):
            return metrics_of(exported)
        return {}
    base, own = metrics_of(source), metrics_of(exported)
    gate.check_applies(base, classes)
    if unmet := gate.unmet(base, own, classes):
        raise InputError(f"The export is not published: its {', and its '.join(unmet)}.")
    return own


def _check_source_unmoved(stored: StoredModel, reference: str | None, models: str | Path) -> None:
    """Raise if `reference` is an alias that no longer points at `stored`, the export's source."""
    if stored.version and (found := find_version(reference, models)) and found[1].is_alias:
        now = VersionStore(found[0]).resolve(str(found[1]))
        if now.number != stored.version.number:
            raise InputError(
                f"{found[1]} has moved from {stored.version} to {now} while this export ran, so "
                "the export is out of date. Export again."
            )


def _is_withdrawn(
    store: ModelStore, name: str, source: str, models: str | Path, number: int
) -> bool:
    """Return whether an earlier export was converted from a model version that was rolled back.

    The earlier export is version `number` of the model `name` in `store`. `source` is an alias of
    the model that it was converted from, such as "watch@production". The result is True if that
    alias has been rolled back from the version that was converted. It is False if `source` is not
    an alias.
    """
    with suppress(DamagedError, InputError):
        origin = store.resolve(f"{name}@{number}").origin.get("model")
        if origin and (found := find_version(source, models)) and found[1].is_alias:
            sources = VersionStore(found[0])
            if (made_from := sources.resolve(origin)).name == found[1].name:
                return Alias(sources._store, *found[1]).has_rolled_back(made_from.number)
    return False


def _check_request(format: str, quantize: str | None, data: Any, tolerance: object) -> None:
    if format not in FORMATS:
        raise InputError(f"format is {format!r}. Give one of {', '.join(FORMATS)}.")
    if quantize is not None and (format != "litert" or quantize not in ("dynamic", "int8")):
        raise InputError("quantize is dynamic or int8, and is only for the format litert.")
    if quantize == "int8" and data is None:
        raise InputError("int8 needs typical rows to find each layer's range. Give --data.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise InputError(f"tolerance is {tolerance!r}. Give a share from 0 to below 1.")

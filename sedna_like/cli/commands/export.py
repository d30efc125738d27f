"""The command `export`, which turns a job's round into a model that runs elsewhere."""

from typing import Annotated, Literal

from sedna_like.cli.flags import Flags
from sedna_like.loading import load_object
from sedna_like.settings.peers import DEFAULT_MODELS, DEFAULT_STORE
from sedna_like.settings.reading import ReadingSettings


def export(
    *,
    estimator: str | None = None,
    job: str | None = None,
    store: str = DEFAULT_STORE,
    round: int | Literal["last", "best"] = "last",
    model: str | None = None,
    models: str = DEFAULT_MODELS,
    name: str | None = None,
    alias: str | None = None,
    format: Literal["keras", "saved_model", "litert", "onnx", "safetensors"] | None = None,
    quantize: Literal["dynamic", "int8"] | None = None,
    data: str | None = None,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    tolerance: float | None = None,
    output: str | None = None,
    raw_rows: bool = False,
    require: tuple[str, ...] = (),
) -> None:
    """Export a job's trained model to the model store, after checking that it predicts the same.

    Args:
        estimator: The job's estimator, as file.py:Name or package.module:Name.
        job: The job's name.
        store: Where its rounds are kept: a folder, file:// or s3://bucket/prefix.
        round: A round's number, last or best.
        model: Instead of a job, a model to convert: a stored one such as watch@production, a
            model's file, or STORE/JOB[@ROUND].
        models: The model store: a folder, file:// or s3://bucket/prefix.
        name: The name to publish it under. By default, the job's.
        alias: An alias to point at it, such as production.
        format: By default the one that --output ends in, else litert when quantising, else keras,
            or onnx for PyTorch.
        quantize: For LiteRT: 8-bit weights (dynamic), or 8-bit arithmetic too (int8, with --data).
        data: Typical rows, on which the export is checked. By default, random ones. Their
            statistics are kept, to measure drift from.
        tolerance: The difference allowed, as a share of the largest output. By default 0.001 in
            any row, or 0.05 on average when quantising.
        output: A file to write it to as well, or a new folder for a SavedModel.
        raw_rows: Put the job's scaling and encoding into the file, which then takes rows as they
            were measured.
        require: A condition that the export must meet on labelled --data, such as 'accuracy>=0.9'
            or 'recall/*>=base', where the base is the model that it is made from.
    """
    from sedna_like import models as library
    from sedna_like.models.files import describe_written

    version = library.export(
        load_object(estimator) if estimator else None,
        job=job,
        store=store,
        round=None if round == "last" else round,
        model=model,
        models=models,
        name=name,
        alias=alias,
        format=format,
        quantize=quantize,
        data=data,
        reading=vars(reading),
        tolerance=tolerance,
        output=output,
        raw_rows=raw_rows,
        require=require,
    )
    print(
        f"Published {version} ({version.format}, {version.size:,} bytes) in the store '{models}'"
        + (f", which is now {version.name}@{alias}." if alias else ".")
        + f" Its outputs differ from the estimator's by {version.origin['difference']:g}."
    )
    if output:
        print(describe_written(version, output))

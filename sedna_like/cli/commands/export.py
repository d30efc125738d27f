"""The command `export`, which converts a job's trained model to a format such as LiteRT or ONNX."""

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
    format: Literal[
        "keras", "saved_model", "litert", "onnx", "safetensors", "peft", "linear", "xgboost"
    ]
    | None = None,
    quantize: Literal["dynamic", "int8"] | None = None,
    data: str | None = None,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    tolerance: float | None = None,
    output: str | None = None,
    raw_rows: bool = False,
    keep_output: str | None = None,
    require: tuple[str, ...] = (),
) -> None:
    """Convert a job's trained model to a deployable format, and publish it in the model store.

    The exported model is first checked to give the same outputs as the original.

    Args:
        estimator: The job's estimator, as file.py:Name or package.module:Name.
        job: The job's name.
        store: Where the job's checkpoints are kept: a folder, file:// or s3://bucket/prefix.
        round: The round to export: its number, last or best.
        model: A model to convert instead of a job's: a stored version such as watch@production, a
            model file, or STORE/JOB[@ROUND], which is the job's checkpoint store, its name and
            optionally a round.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        name: The name to publish the model under. By default, the job's name.
        alias: An alias to point at the new version, such as production.
        format: The format to export to. By default it follows the extension of --output. Failing
            that, it is litert when quantising, peft for an estimator of sedna_like.text, onnx for
            any other PyTorch model, and otherwise keras. The model of an analysis is always linear
            or xgboost.
        quantize: For LiteRT: 8-bit weights (dynamic), or 8-bit arithmetic too (int8, with --data).
        data: A file of typical input rows, on which the export is checked. By default, random rows
            are used. The file's statistics are stored with the model, to measure drift against.
        tolerance: How far the exported model's outputs may differ from the original's, as a
            fraction of the largest output. By default 0.001 in any row, or 0.05 on average when
            quantising.
        output: A file to write the model to as well. For saved_model and peft, a new folder.
        raw_rows: Build the job's input scaling and encoding into the exported model, so that it
            takes rows without preprocessing.
        keep_output: For ONNX: the name of the only output to export, such as logits, or output_0
            for the first of a tuple. To be served or evaluated, a model must have one.
        require: A condition that the export must meet on labelled --data, such as 'accuracy>=0.9'
            or 'recall/*>=base', where base is the original model's value.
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
        keep_output=keep_output,
        require=require,
    )
    print(
        f"Published {version} ({version.format}, {version.size:,} bytes) in the store '{models}'"
        + (f", which is now {version.name}@{alias}." if alias else ".")
        + f" Its outputs differ from the estimator's by {version.origin['difference']:g}."
    )
    if output:
        print(describe_written(version, output))

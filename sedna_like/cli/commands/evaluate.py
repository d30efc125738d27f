"""The command `evaluate`, which scores a model on a file of labelled rows."""

from typing import Annotated, Literal

from sedna_like.cli.flags import Flags
from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import InputError, printable
from sedna_like.loading import load_object
from sedna_like.settings.checks import check_threshold
from sedna_like.settings.peers import DEFAULT_MODELS, DEFAULT_STORE
from sedna_like.settings.reading import ReadingSettings


def evaluate(
    file: str,
    /,
    *,
    estimator: str | None = None,
    job: str | None = None,
    store: str = DEFAULT_STORE,
    round: int | Literal["last", "best"] = "last",
    model: str | None = None,
    models: str = DEFAULT_MODELS,
    threshold: float | None = None,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    json: bool = False,
) -> None:
    """Print the metrics of a job's checkpoint, or of a stored model, on a file of labelled rows.

    Args:
        file: A table, an .npz file, a folder of images, or an index file that lists images and
            their labels. Give a path or an s3:// URL.
        estimator: The estimator class to load the weights into, as file.py:Name. A Keras file needs
            none.
        job: The job's name.
        store: Where the job's checkpoints are kept: a folder, file:// or s3://bucket/prefix.
        round: The round to evaluate: its number, last or best.
        model: A model to evaluate instead of a job's: a stored version as NAME[@VERSION], a model
            file, or STORE/JOB[@ROUND], which is the job's checkpoint store, its name and optionally
            a round.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        threshold: Predict a class when its score is above this value. With two classes, it applies
            to the second class's score. By default the highest score wins, and a single probability
            must be above 0.5.
        json: Print JSON.
    """
    from sedna_like.catalog.references import open_round_or_model
    from sedna_like.data.readers.loading import read
    from sedna_like.metrics.reporting import by_class
    from sedna_like.metrics.statistics import without_class_values
    from sedna_like.models.formats import load_backend
    from sedna_like.models.scoring import labelled, score

    check_threshold(threshold)
    recipe = load_object(estimator) if estimator else None
    stored = open_round_or_model(job=job, store=store, round=round, model=model, models=models)
    title, schema = stored.title, stored.schema
    data = labelled(read(file, reading, schema), schema, file)
    if not len(data):
        raise InputError(f"{file} has no rows. Give a file of labelled rows.")
    classes = schema.classes
    values = score(
        load_backend(stored, recipe, data.x), data, classes, stored.output_kind, threshold
    )
    if json:
        print_json({"model": title, "samples": len(data), "metrics": values, "classes": classes})
        return
    rows = [
        (printable(name), f"{value:.4g}") for name, value in without_class_values(values).items()
    ]
    print_table((title, f"On {len(data):,} rows"), rows)
    header, *cells = by_class(values, classes)
    if cells:
        print_table(header, cells)

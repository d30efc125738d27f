"""The commands under `models`, which list, store, fetch and promote models."""

from typing import Annotated, Any

from cyclopts import App, Parameter

from sedna_like.cli.flags import Pairs, parse_pairs
from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import printable
from sedna_like.settings.peers import DEFAULT_MODELS

Models = Annotated[str, Parameter(help="The model store: a folder, file:// or s3://bucket/prefix.")]

models = App(name="models", help="Keep named, versioned models in a folder or S3.")


@models.command(name="list")
def list_versions(
    name: str | None = None, /, *, models: Models = DEFAULT_MODELS, json: bool = False
) -> None:
    """Print the stored versions of one model, or of every model in the model store.

    Args:
        name: The model's name.
        json: Print JSON, with each version's record.
    """
    from sedna_like.models import ModelStore

    store = ModelStore(models)
    rows: list[dict[str, Any]] = []
    for each in [store.resolve(name).name] if name else store.names():
        aliases = store.aliases(each)
        for version in store.versions(each):
            held = [alias for alias, number in aliases.items() if number == version.number]
            rows.append({**vars(version), "aliases": held})
            del rows[-1]["profile"]
    if json:
        print_json(rows)
        return
    if not rows:
        print(f"There are no models in the store '{models}'. Give another as --models.")
        return
    print_table(
        ("Version", "Aliases", "Format", "Bytes", "Created (UTC)", "Metrics", "Origin"),
        (
            (
                f"{row['name']}@{row['number']}",
                ", ".join(row["aliases"]),
                printable(row["format"]),
                f"{row['size']:,}",
                f"{row['created_at']:%Y-%m-%d %H:%M:%S}",
                _averages(row["metrics"], row["means_of_sites"]),
                _brief(row["origin"]),
            )
            for row in rows
        ),
    )


@models.command
def put(
    name: str,
    file: str,
    /,
    *,
    models: Models = DEFAULT_MODELS,
    metric: Pairs = (),
    alias: str | None = None,
) -> None:
    """Add a model file to the model store, as the next version of the named model.

    Args:
        name: The model's name.
        file: A .keras, .tflite, .onnx or .safetensors file, or a SavedModel's folder. To copy a
            stored version, give MODELS/NAME@VERSION, where MODELS is its model store's location.
        metric: A metric to store with the version, such as accuracy=0.9. May be repeated.
        alias: An alias to point at the new version, such as production.
    """
    from sedna_like.models import ModelStore

    metrics: dict[str, Any] = parse_pairs(metric, "--metric")
    version = ModelStore(models).put(
        name, file, metrics=metrics or None, origin={"file": file}, alias=alias
    )
    print(
        f"Stored {version} in the store '{models}'"
        + (f", which is now {name}@{alias}." if alias else ".")
    )


@models.command
def get(reference: str, output: str, /, *, models: Models = DEFAULT_MODELS) -> None:
    """Download a stored model version, with a metadata file that has its classes and scaling.

    Args:
        reference: The model version: NAME@NUMBER, NAME@ALIAS, or just NAME for the latest version
            that retraining has not rejected.
        output: The path to write the model to. The metadata goes to the same path plus .json.
    """
    from sedna_like.models import ModelStore
    from sedna_like.models.files import describe_written

    print(describe_written(ModelStore(models).download(reference, output), output))


@models.command
def promote(
    reference: str, /, *, alias: str = "production", models: Models = DEFAULT_MODELS
) -> None:
    """Point an alias, such as production, at a model version.

    Servers and devices that serve the alias then switch to that version.

    Args:
        reference: The model version: NAME@NUMBER, NAME@ALIAS, or just NAME for the latest version
            that retraining has not rejected.
        alias: The alias to move.
    """
    from sedna_like.models import ModelStore

    version = ModelStore(models).promote(reference, alias=alias)
    print(f"{version.name}@{alias} is now version {version.number}.")


@models.command
def rollback(name: str, /, *, alias: str = "production", models: Models = DEFAULT_MODELS) -> None:
    """Point a model's alias, such as production, back at the version that it named before.

    Each further run goes back one more step in the alias's history.

    Args:
        name: The model's name.
        alias: The alias to move.
    """
    from sedna_like.models import ModelStore

    version = ModelStore(models).rollback(name, alias=alias)
    print(f"{name}@{alias} is now version {version.number}.")


def _averages(metrics: dict[str, float], means_of_sites: tuple[str, ...]) -> str:
    """Format a model version's metrics as one table cell, without the per-class values."""
    from sedna_like.metrics.statistics import listed_values

    return printable(", ".join(listed_values(metrics, means_of_sites)))


def _brief(origin: dict[str, Any]) -> str:
    """Format a record of where a model version came from as one cell of the `models list` table.

    Hashes, ids and nested data are left out.
    """
    shown = (
        f"{key} {value}"
        for key, value in origin.items()
        if key not in ("format_version", "job_id", "move", "rows")
        and not isinstance(value, dict | list)
    )
    return printable(", ".join(shown), 80)

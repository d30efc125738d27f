"""The schema that a model's weights were trained on, which goes wherever they go."""

from pathlib import Path

from sedna_like.backend.model_files import is_round, local_path
from sedna_like.data import Schema
from sedna_like.data.schema.agreement import inherited
from sedna_like.data.schema.declaration import read_declaration
from sedna_like.data.schema.description import Description
from sedna_like.data.schema.encoding import differing_parts, stored_schema
from sedna_like.errors import InputError
from sedna_like.models.files import FileRecord
from sedna_like.models.formats import FOLDER_FORMATS
from sedna_like.models.records import ModelVersion
from sedna_like.models.store import ModelStore
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.storage.locations import split_location
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.versioned import decode


def stored_model(location: str | Path) -> tuple[ModelStore, ModelVersion] | None:
    """Find MODELS/NAME[@VERSION] in a model store. Return None for any other location."""
    store, reference = split_location(location)
    name = reference.partition("@")[0]
    path = local_path(str(location))
    if (path and not path.with_name(name or reference).is_dir()) or not store.keys(
        f"{name}/versions"
    ):
        return None
    models = ModelStore(store.url())
    return models, models.resolve(reference)


def schema_of(model: object) -> Schema:
    """Return that of a `Checkpoint`, a job, a stored model or a model's file. It may be empty."""
    if isinstance(model, Checkpoint):
        return stored_schema(model._schema, model.round)
    if not isinstance(model, str | Path):
        return Schema()
    store, name = split_location(model)
    if is_round(str(model)):
        for manifest in RoundStore(store, name.partition("@")[0]).manifests():
            return stored_schema(manifest.schema, manifest.round)
    if stored := stored_model(model):
        return stored[1].schema
    # An estimator's own save(path) may have added .json to the path.
    if not Path(name).suffix or (beside := store.read(f"{name}.json")) is None:
        return Schema()
    record = decode(beside.tobytes(), FileRecord, store.url(f"{name}.json"))
    content = store.read(name) if record.digest and record.format not in FOLDER_FORMATS else None
    if content is not None:
        record.check_describes(model, content.data)
    return record.schema


def given_schema(setting: object) -> Schema:
    """Read an aggregator's `schema`."""
    if isinstance(setting, Schema):
        return setting
    if str(setting).lower().endswith(".toml"):
        return read_declaration(str(setting))
    if (schema := schema_of(setting)) == Schema():
        raise InputError(
            f"schema is {setting!r}, where there is none. Give a .toml file, a job as STORE/JOB, "
            "or a model's file with its record FILE.json beside it."
        )
    return schema


def check_fine_tunes(location: str | Path, job: Schema) -> None:
    """Refuse a starting model to which the job's inputs or classes would mean something else."""
    if job == Schema():
        return
    own = inherited(
        schema_of(location),
        [Description(columns=job.columns, labels=job.classes)],
        standardize=bool(job.mean),
        keeps_classes=False,
    )
    is_newly_scaled = own.columns and job.mean and not own.mean
    if parts := differing_parts(own, job) or (is_newly_scaled and "scaling"):
        raise InputError(
            f"{location} was trained with other {parts} than this job has. Give the aggregator "
            "that model as --schema, and leave out --standardize."
        )

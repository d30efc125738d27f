"""The schema that a model's weights were trained on, which goes wherever they go."""

from pathlib import Path

from sedna_like.catalog.references import open_model
from sedna_like.data import Schema
from sedna_like.data.schema.agreement import inherited
from sedna_like.data.schema.declaration import read_declaration
from sedna_like.data.schema.description import Description
from sedna_like.data.schema.encoding import differing_parts
from sedna_like.errors import InputError
from sedna_like.storage.checkpoints import Checkpoint


def schema_of(model: object) -> Schema:
    return open_model(model).schema if isinstance(model, str | Path | Checkpoint) else Schema()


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

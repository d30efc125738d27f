"""Read a saved model from a file, a job's checkpoint or a model store, without an ML framework.

A model is referred to in one of three forms. STORE is the folder or URL that holds jobs'
checkpoints, and MODELS is that of a model store.

PATH                     a model's file or folder, with its metadata beside it as PATH.json
STORE/JOB[@ROUND]        a job's round: a number, "best", or by default "last"
MODELS/NAME[@VERSION]    a version in a model store: a number, an alias or "latest"
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import safetensors

from sedna_like.catalog import model_files
from sedna_like.catalog.versions import (
    ModelVersion,
    OutputKind,
    Profile,
    Reference,
    VersionStore,
    digest_of,
)
from sedna_like.data.schema.agreement import inherited
from sedna_like.data.schema.description import Description
from sedna_like.data.schema.encoding import Schema, differing_parts, stored_schema
from sedna_like.errors import InputError, SetupError, printable
from sedna_like.settings.checks import check_name
from sedna_like.storage.checkpoints import Checkpoint, Checkpoints, find_round, read_checkpoint
from sedna_like.storage.round_store import RoundStore, parse_tensors
from sedna_like.storage.store import open_store, split_location
from sedna_like.weights.layout import PYTORCH, Array, Layout, framework_difference


@dataclass(frozen=True)
class NamedWeights:
    """A stored model's tensors, with their names and the framework that they are laid out for."""

    arrays: list[Array]
    names: Sequence[str] | None = None
    framework: str | None = None
    """The framework whose tensor layout these weights follow: "pytorch", "" for any other, or None
    if it is not known, as for a bare list of arrays."""
    is_ordered: bool = True
    """Whether `arrays` lists the weights in the order of the model's `get_weights()`. It is false
    if they came from a PyTorch `state_dict`, whose tensors must be matched to the model's by
    name."""

    @property
    def layout(self) -> Layout:
        return Layout.of(self.arrays, framework=self.framework or "", names=self.names)


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A serialised model in memory, with its metadata, which no ML framework has loaded yet.

    It was read from a file, a job's checkpoint or the model store, or is about to be stored.
    """

    format: str | None
    """The model's file format, such as "keras" or "onnx". None for a job's checkpoint, and for a
    file in a format that the model store does not take."""
    content: bytes = field(repr=False)
    """The bytes of the model's file. A model that is a folder is held as a zip archive."""
    schema: Schema
    estimator: str | None = None
    """The name of the estimator class needed to run the model, or None if the file is enough."""
    title: str = "The model"
    """The model's name in error and log messages, such as "Round 3 of watch"."""
    output_kind: OutputKind | None = None
    profile: Profile | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    means_of_sites: tuple[str, ...] = ()
    origin: dict[str, Any] = field(default_factory=dict)
    """A dict that names the file, the job and round, or the model version that this model was read
    from. If the model is exported, the dict is copied into the new `ModelVersion.origin`."""
    has_record: bool = True
    """Whether the model came with its metadata. It is false for a file without FILE.json beside it,
    such as one that another program wrote."""
    version: ModelVersion | None = None
    checkpoint: Checkpoint | None = None

    @classmethod
    def of_version(cls, version: ModelVersion, content: bytes) -> "StoredModel":
        return cls(
            version.format,
            content,
            version.schema,
            estimator=version.estimator,
            title=str(version),
            output_kind=version.output_kind,
            profile=version.profile,
            metrics=version.metrics,
            means_of_sites=version.means_of_sites,
            origin={"model": str(version)} | record_in(version.origin),
            version=version,
        )

    @classmethod
    def of_round(cls, checkpoint: Checkpoint, job: str = "the job") -> "StoredModel":
        schema, kind = stored_schema(checkpoint._schema, checkpoint.round), None
        if (found := checkpoint._analysis) and found.name in model_files.ANALYSIS_FORMATS:
            takes_gaps = found.name == "trees"
            schema = replace(schema, exact_inputs="with_gaps" if takes_gaps else "complete")
            kinds = {"binomial": OutputKind.PROBABILITY, "multinomial": OutputKind.SCORES}
            kind = kinds.get(str(found.notes.get("family")), OutputKind.VALUES)
        return cls(
            format=None,
            content=b"",
            schema=schema,
            output_kind=kind,
            title=f"Round {checkpoint.round} of {job}",
            metrics=checkpoint.eval_metrics,
            means_of_sites=checkpoint.eval_means_of_sites,
            origin={
                "job": job,
                "round": checkpoint.round,
                "job_id": checkpoint._job_id,
                "record": msgspec.to_builtins(checkpoint.record),
            },
            checkpoint=checkpoint,
        )

    @property
    def analysis_format(self) -> str | None:
        """The format of this model if it is the result of a built-in analysis, or else None."""
        if self.checkpoint and (found := self.checkpoint._analysis):
            return model_files.ANALYSIS_FORMATS.get(found.name)
        return self.format if self.format in model_files.ANALYSIS_FORMATS.values() else None

    @property
    def framework(self) -> str | None:
        """The ML framework that the stored weights belong to.

        It is "pytorch", "" for any other framework, such as Keras, or None if it is unknown.
        """
        if self.checkpoint:
            return self.checkpoint._layout.framework if self.checkpoint._layout else None
        if self.format == "safetensors":
            return _framework_of(self.content)
        return "" if self.format == "keras" else None

    def framework_difference(self, framework: str) -> str | None:
        """Return an error message if the stored weights do not belong to the ML `framework`.

        Return None if they do, or if their framework is unknown.
        """
        if self.framework is None:
            return None
        return framework_difference(self.framework, framework, "the estimator's model")

    def weights(self) -> NamedWeights:
        """Return the weights of a job's checkpoint or a .safetensors file. Other formats raise."""
        if self.checkpoint:
            layout = self.checkpoint._layout
            names = [tensor.name for tensor in layout.stored.tensors] if layout else None
            return NamedWeights(self.checkpoint.weights, names, self.framework)
        if self.format != "safetensors":
            raise SetupError(
                f"The weights of {self.title} cannot be read without its estimator, or not at all. "
                "Give the job that it came from or an export of it with --format safetensors, or "
                "have the workers load it with --fine-tune-from."
            )
        return parse_weights(self.content, self.title)

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """Write the model to a temporary folder, and yield the path from which it is loaded."""
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            path = folder / model_files.file_name(self.format)
            if self.format not in model_files.FOLDER_FORMATS:
                path.write_bytes(self.content)
            else:
                model_files.unzip(self.content, folder, self.title)
                # A save() may add a suffix to the path that it is given, as numpy.savez does.
                first, *others = [*folder.iterdir()] or [path]
                path = folder if self.format != "custom" else path if others else first
            yield path


def record_in(origin: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a model's origin that its copies and exports keep.

    That is its job's record, and the seed with which the job built the estimator.
    """
    return {key: origin[key] for key in ("record", "build_seed") if key in origin}


def open_model(
    reference: str | Path | Checkpoint | ModelVersion,
    models: str | Path | None = None,
    *,
    schema: Schema | None = None,
) -> StoredModel:
    """Read a model from a file, a job's checkpoint or a model store, without building it.

    Args:
        reference: A model file's path, a job's checkpoint (a `Checkpoint`, or STORE/JOB[@ROUND]),
            or a version in a model store (MODELS/NAME[@VERSION]). STORE and MODELS are the stores'
            folders or URLs.
        models: The model store to search if `reference` is only NAME[@VERSION].
        schema: For a model file, the schema to use instead of the one in its JSON metadata file.
    """
    if isinstance(reference, Checkpoint):
        return StoredModel.of_round(reference)
    return open_from_store(str(reference), models) or _open_file(str(reference), schema)


def open_from_store(reference: str, models: str | Path | None = None) -> StoredModel | None:
    """Read the model version or job checkpoint that `reference` names.

    Return None if it names neither, in which case it may be a file's path.
    """
    if found := find_version(reference, models):
        store = VersionStore(found[0])
        version = store.resolve(str(found[1]))
        return StoredModel.of_version(version, store.read(version))
    if found := _find(reference, "rounds"):
        place, (job, label) = found
        return _open_round(place, job, int(label) if label.isdecimal() else label)
    return None


def _open_round(store: str | Path, job: str, round: Any) -> StoredModel:
    check_name(job, "job")
    rounds = RoundStore(open_store(store), job)
    wanted = None if round in ("", "last") else round
    manifest = find_round(rounds, None if wanted == "best" else wanted)
    if wanted == "best" or (wanted is None and manifest.settings.get("keep_last")):
        # The weights are read at once, since a running job may prune them before they are used.
        return StoredModel.of_round(Checkpoints(store, job).load(wanted), job)
    return StoredModel.of_round(read_checkpoint(rounds, manifest), job)


def open_round_or_model(
    *, job: str | None, store: str | Path, round: object, model: str | None, models: str | Path
) -> StoredModel:
    """Read the model that a command's options select.

    That is either a job's checkpoint (--job and --round) or any model reference (--model).
    """
    if model is not None and job is None and round in (None, "last"):
        return open_model(model, models)
    if job is not None and model is None:
        return _open_round(store, job, round)
    raise SetupError("Give either --job, with a --round if you like, or --model.")


def find_version(given: object, models: str | Path | None) -> tuple[str, Reference] | None:
    """Parse a reference to a stored model version into (store location, `Reference`).

    Return None if `given` refers to something else, such as a file or a job's checkpoint. A bare
    reference such as "watch@3" is taken to be in the model store `models`, unless that store has no
    model "watch" and a local file or folder of that name exists.
    """
    reference = str(given)
    if models is not None and Path(reference).name == reference:
        is_path = Path(reference.partition("@")[0]).exists()
        if not is_path or _find(model_files.joined(models, reference), "versions"):
            return str(models), Reference.parse(reference)
    if (found := _find(reference, "versions")) is None or not _find(reference, "rounds"):
        return found
    if found[1].label == "" or found[1].label.isdecimal():
        raise SetupError(
            f"{reference} could be a job's round or a stored model, because both have that name "
            "there. Add @best for the round, or @latest or an alias for the model."
        )
    return None if found[1].label == "best" else found


def check_fine_tunes(location: str | Path, job: Schema) -> None:
    """Raise if a model to fine-tune was trained with input columns or scaling unlike the job's.

    `location` is the saved model, and `job` is the job's schema.
    """
    if job == Schema():
        return
    own = inherited(
        open_model(location).schema,
        [Description(columns=job.columns, labels=job.classes)],
        standardize=bool(job.mean),
        keeps_classes=False,
    )
    is_newly_scaled = own.columns and job.mean and not own.mean
    if parts := differing_parts(own, job) or (is_newly_scaled and "scaling"):
        raise SetupError(
            f"{location} was trained with other {parts} than this job has. Give the aggregator "
            "that model as --schema, and leave out --standardize."
        )


def parse_weights(content: bytes, title: str) -> NamedWeights:
    """Parse the bytes of a .safetensors file into model weights.

    The tensors must be named "0", "1" and so on, in the order of `get_weights`, unless the file is
    marked as a PyTorch state_dict. `title` names the file in error messages.
    """
    try:
        tensors = parse_tensors(content)
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(
            f"{title} is not a safetensors file that can be read ({error}). Save or copy it again."
        ) from error
    if _framework_of(content) == PYTORCH:
        return NamedWeights(list(tensors.values()), list(tensors), PYTORCH, is_ordered=False)
    by_position = {int(name): array for name, array in tensors.items() if name.isdecimal()}
    if sorted(by_position) != list(range(len(tensors))):
        raise SetupError(
            f"The order of the tensors in {title} is unknown: they are named "
            f"{printable(', '.join(sorted(tensors)), 100)}. Name them 0, 1, 2 and so on, in the "
            "order of get_weights(). A PyTorch state_dict needs the metadata {'format': 'pt'}."
        )
    return NamedWeights([by_position[position] for position in range(len(tensors))], None, "")


def _framework_of(content: bytes) -> str | None:
    """Return the ML framework that wrote a .safetensors file, judging by the file's header.

    That is "pytorch" if its metadata says so, "" (any other framework) if its tensors are named by
    their indices, and None if it is unknown.
    """
    header = model_files.safetensors_header(content)
    if header.pop("__metadata__", {}).get("format") == "pt":
        return PYTORCH
    return "" if header and all(map(str.isdecimal, header)) else None


def _find(reference: str, part: Literal["versions", "rounds"]) -> tuple[str, Reference] | None:
    """Split a reference such as "models/watch@3" into the store's URL and a `Reference`.

    Return None unless the store has records under that name of the kind `part`: "versions" for a
    stored model, or "rounds" for a job.
    """
    store, rest = split_location(reference)
    name, path = rest.partition("@")[0], model_files.local_path(reference)
    if not name or (path and (path.is_file() or not path.with_name(name).is_dir())):
        return None
    keys = store.keys(f"{name}/{part}")
    return (store.url(), Reference.parse(rest)) if any(k.endswith(".json") for k in keys) else None


def _open_file(location: str, schema: Schema | None) -> StoredModel:
    model_files.check_exists(location)
    record = model_files.record_beside(location)
    format, content = model_files.read_content(location, record.format if record else None)
    if record and record.digest not in (None, digest_of(content)):
        raise SetupError(
            f"{location}.json describes another file than {location}, so its classes and scaling "
            "may be wrong. Put back the file or the record that it came with."
        )
    if not record and schema is None and model_files.NEEDS_RECORD.encode() in content:
        raise SetupError(
            f"{location} has lost its record, {location}.json, which holds its columns, scaling "
            "and classes. Without them it would answer wrongly. Copy the record beside it, or "
            "store the file with ModelStore.put(name, file, schema=...)."
        )
    seed = record.origin.get("build_seed") if record else None
    return StoredModel(
        format,
        content,
        schema or (record.schema if record else Schema()),
        estimator=record.estimator if record else None,
        title=location,
        output_kind=record.output_kind if record else None,
        origin={"file": location} | ({"build_seed": seed} if seed else {}),
        has_record=record is not None,
    )

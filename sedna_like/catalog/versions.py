"""The metadata records of model versions, and read-only access to a model store."""

import re
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

from sedna_like.catalog.aliases import LATEST, Alias, is_alias, last_moves
from sedna_like.data.schema.encoding import Schema
from sedna_like.errors import DamagedError, InputError, SetupError, printable
from sedna_like.settings.checks import check_name
from sedna_like.storage.records import read_record
from sedna_like.storage.round_store import unless_damaged
from sedna_like.storage.store import folders_with, open_store
from sedna_like.weights.layout import MAX_MODEL_BYTES

FORMAT_VERSION = 2
"""The format version of the JSON records that describe stored models. Records of version 1 lack
`output_kind` and `means_of_sites`."""
_VERSION_KEY = re.compile(r"/(?P<number>[0-9]{8})\.json$")


class Reference(NamedTuple):
    """The name of a model or a job, and the label that picks one of its versions or rounds."""

    name: str
    label: str
    """The version or round selector after the @ in NAME@LABEL: a number, an alias, "latest" or
    "best". Empty if there is no @."""

    @classmethod
    def parse(cls, text: object) -> "Reference":
        """Parse text such as "watch" or "watch@production" into a name and the label after the @.

        A `ModelVersion` is accepted too, and gives its name and version number.
        """
        name, at, label = str(text).partition("@")
        check_name(name, "model")
        if at:
            check_name(label, "version or alias")
        return cls(name, label)

    @property
    def is_alias(self) -> bool:
        return is_alias(self.label)

    def __str__(self) -> str:
        return f"{self.name}@{self.label}" if self.label else self.name


class OutputKind(StrEnum):
    """What a model's output for one row means."""

    SCORES = "scores"
    """The model outputs one score per class, and the highest is the predicted class."""
    PROBABILITY = "probability"
    """The model outputs one probability: that of the second of two classes."""
    LOGIT = "logit"
    """The model outputs one logit: that of the second of two classes."""
    CLASS = "class"
    """The model outputs the predicted class itself, as its index or its name."""
    LABELS = "labels"
    """The model outputs several independent probabilities for each row: one per label in
    multi-label classification, or one per pixel in a segmentation mask."""
    VALUES = "values"
    """The model outputs plain numbers that are not known to stand for classes, as in regression."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A baseline for drift detection: statistics of a model's typical inputs and predictions.

    Input statistics are kept per feature. For a table, a feature is one preprocessed column. For an
    image or a time series, it is the mean or the standard deviation of one channel.
    """

    mean: tuple[float, ...]
    """The mean of each input feature on typical data, as a baseline for drift."""
    deviation: tuple[float, ...]
    """The standard deviation of each input feature on typical data, as a baseline for drift."""
    shares: tuple[float, ...]
    """For each class, the fraction of the baseline data's rows that the model predicted as that
    class. Prediction drift is measured against it. Empty if the model is not a classifier."""
    channel_counts: tuple[int, int] | None = None
    """Where either end of a row may hold the channels, the lengths of its last and its first axis.
    The features are then those of the last axis, followed by those of the first."""


@dataclass(frozen=True, kw_only=True)
class ModelVersion:
    """The record of one version of a model, which never changes. `str()` gives NAME@NUMBER."""

    format_version: int = FORMAT_VERSION
    """The version number of the JSON layout in which this metadata record is written."""
    name: str
    """The model's name."""
    number: int
    """The version's number among those of the same model, counting from 1."""
    format: str
    """The model file's format: keras, saved_model, litert, onnx, safetensors, peft, linear,
    xgboost, or custom for one written by the estimator's own `save`."""
    # The pattern keeps an edited record from pointing outside its model.
    file: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]
    """The name of this version's model file in the store, a random hexadecimal string."""
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_MODEL_BYTES)]
    """The size of the model file in bytes."""
    digest: str
    """The XXH3-128 checksum of the model file, which detects damage."""
    created_at: datetime
    """When this model version was stored, in UTC."""
    estimator: str | None
    """The name of the estimator class needed to run the model, or None if the file is enough."""
    schema: Schema
    """The model's input columns and their scaling, and the names of its output classes."""
    metrics: dict[str, float]
    """The model's metrics by name: those given to `ModelStore.put`, those of the round that was
    exported, or those measured during the export."""
    origin: dict[str, Any]
    """Where this model version came from, such as a training job and its round."""
    profile: Profile | None = None
    """Statistics of the model's typical inputs and predictions, from which an edge device measures
    drift."""
    output_kind: OutputKind | None = None
    """What the model's outputs mean: scores, probability, logit, class, labels or values. If None,
    that is inferred from the outputs whenever it is needed."""
    means_of_sites: tuple[str, ...] = ()
    """The names of this model version's metrics that are only approximate, because each is a
    weighted mean of the values that the sites reported. Any other metric that a job reported is
    exact: it was computed from raw totals, such as confusion counts, added up over all sites."""

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"


def digest_of(*parts: bytes | memoryview) -> str:
    """Return the checksum of the file that consists of these `parts`."""
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def check_content(version: ModelVersion, content: bytes) -> None:
    if digest_of(content) != version.digest:
        raise DamagedError(
            f"The file of {version} does not match its digest. Restore it, or use another version."
        )


class VersionStore:
    """Read-only access to a model store: its models' versions, aliases and files.

    The subclass `ModelStore` can also store models, and load them to predict.
    """

    def __init__(self, location: str | Path) -> None:
        self._store = open_store(location)

    def names(self) -> list[str]:
        """List the models' names, sorted."""
        return folders_with(self._store, "versions", _VERSION_KEY)

    def versions(self, name: str) -> list[ModelVersion]:
        """List a model's versions, oldest first. A damaged record is left out, with a warning."""
        check_name(name, "model")
        versions = (unless_damaged(self._version, name, number) for number in self._numbers(name))
        return list(filter(None, versions))

    def aliases(self, name: str) -> dict[str, int]:
        """Return the number of the version at which each of a model's aliases points.

        A damaged alias is left out, with a warning.
        """
        check_name(name, "model")
        aliases = sorted(last_moves(self._store, name))
        found = {alias: unless_damaged(self.resolve, f"{name}@{alias}") for alias in aliases}
        return {alias: version.number for alias, version in found.items() if version}

    def resolve(self, reference: str | ModelVersion) -> ModelVersion:
        """Return the model version that a reference such as NAME@3 or NAME@ALIAS points to now."""
        name, label = Reference.parse(reference)
        if label.isdecimal():
            return self._version(name, int(label))
        if is_alias(label):
            if move := Alias(self._store, name, label).last_move():
                return self._version(name, move.version)
        else:
            for number in reversed(self._numbers(name)):
                version = self._version(name, number)
                if label == LATEST or not _was_rejected(version):
                    return version
        raise self._absent(name, label)

    def read(self, reference: str | ModelVersion) -> bytes:
        """Return the bytes of a version's file. Raises `DamagedError` unless they are intact."""
        version = self.resolve(reference)
        key = f"{version.name}/files/{version.file}"
        stored = self._store.read(key)
        if stored is None:
            raise DamagedError(
                f"The file of {version} is missing from {self._store.url(key)}. "
                "Restore it, or use another version."
            )
        content = stored.tobytes()
        check_content(version, content)
        return content

    def _numbers(self, name: str) -> list[int]:
        matches = map(_VERSION_KEY.search, self._store.keys(f"{name}/versions"))
        return [int(match["number"]) for match in matches if match]

    def _version(self, name: str, number: int) -> ModelVersion:
        key = version_key(name, number)
        if (version := read_record(self._store, key, ModelVersion)) is None:
            raise self._absent(name, str(number))
        if (version.name, version.number) != (name, number):
            shown = printable(str(version), 80)
            raise DamagedError(f"{self._store.url(key)} is damaged: it describes {shown}.")
        return version

    def _absent(self, name: str, label: str) -> InputError:
        numbers = self._numbers(name)
        if not numbers:
            names = printable(", ".join(self.names()), 200) or "none"
            return SetupError(
                f"There is no model '{name}' in {self._store.url()}, whose models are: {names}. "
                "Check the model store and the name."
            )
        aliases = ", ".join(sorted(last_moves(self._store, name))) or "none"
        remedy = "" if label.isdecimal() else " To make an alias, see `sedna-like models promote`."
        return SetupError(
            f"There is no {name}@{label} in {self._store.url()}. The latest version is "
            f"{numbers[-1]}, and the aliases are: {aliases}.{remedy}"
        )


def _was_rejected(version: ModelVersion) -> bool:
    """Return whether a model version came from `retrain`, and was no better than its base model."""
    return "retrained_for" in version.origin and version.origin.get("better") is False


def version_key(name: str, number: int) -> str:
    return f"{name}/versions/{number:08d}.json"
